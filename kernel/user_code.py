"""Calls the application's own code: tools, hooks and summarizers.

Two things set such code apart from the kernel's. It may raise anything, and must not end more than its own call. And it
is mostly written for asyncio, where a cancellation is one `CancelledError`, after which `finally: await rollback()`
runs to its end. The kernel uses anyio's cancel scopes, in which every later `await` is cancelled too. So on asyncio
each call gets a task of its own, which is cancelled once and then given time to finish.
"""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar, cast

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from . import tracing

T = TypeVar("T")

GRACE_SECONDS = 5.0
"""How long cancelled code has to clean up: enough for a rollback, and well within a container's time to shut down."""

_UNWIND_SECONDS = 0.05  # For a cancelled call to get as far as its cleanup.
_STOP = "Foldline is stopping this call"
_abandoned: set[_UserTask] = set()  # The event loop holds its tasks only weakly.


async def call_user_code(function: Callable[..., Awaitable[T] | T], /, *arguments: object) -> T:
    """Call `function`, which may or may not be async, with a copy of the caller's context variables.

    If the caller is cancelled on asyncio, `function` gets one `CancelledError`, as soon as it is outside any shielded
    scope of its own. It then has `GRACE_SECONDS` to end, after which it is cancelled again and no longer waited for.
    If it ends in time with a result or an error, the caller gets that, and meets the cancellation at its next `await`.
    Code that has been cancelled starts no further call, so a hook cannot retry a tool after a stop.

    On trio, `function` runs in the caller's task under trio's rules, so it must shield its own cleanup.

    Raises:
        Exception: Whatever `function` raised, as `plain_error` gives it.
    """
    await checkpoint_if_cancelled()
    if anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
        with contained():
            return await _result(function, arguments)
    if _is_stopping():
        raise asyncio.CancelledError(_STOP)
    task = _UserTask(function, arguments)
    try:
        await asyncio.sleep(0)  # Most calls end without waiting for anything, and need no more than this.
        if not task.done():
            await task.ended()
    except asyncio.CancelledError:
        await task.stop()
        # A bare `Task.cancel()` from elsewhere is not repeated, so it would be lost if the result took its place.
        will_stop = _is_stopping() or _in_cancelled_scope()
        if not (will_stop and task.has_outcome()):
            raise
    return cast(T, task.outcome())


async def call_in_thread(function: Callable[[], T]) -> T:
    """Call a blocking `function` in a thread. If the caller is cancelled, the thread runs on and its result is dropped.

    Raises:
        Exception: Whatever `function` raised, as `plain_error` gives it.
    """

    def attempt() -> T:
        try:
            return function()
        except BaseException as error:
            _raise_plainly(error)

    # With a limiter of its own, a call that hangs cannot use up the threads of other sessions.
    return await anyio.to_thread.run_sync(attempt, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))


@contextmanager
def contained() -> Iterator[None]:
    """Let nothing but what `plain_error` gives out of the block, except for a real cancellation or Ctrl-C."""
    try:
        yield
    except BaseException as error:
        leaves = _leaves(error)
        if any(isinstance(leaf, KeyboardInterrupt) for leaf in leaves):
            raise
        cancellation = anyio.get_cancelled_exc_class()
        if all(isinstance(leaf, cancellation) for leaf in leaves) and _is_being_cancelled():
            raise
        _raise_plainly(error)


def plain_error(error: BaseException) -> Exception:
    """An `Exception` that stands for `error`, is no group, and can be printed.

    That is `error` itself if it qualifies, or the only member of its group. Otherwise it is a `RuntimeError` that names
    what was raised, such as `SystemExit` or a stray `CancelledError`, and has `error` as its cause.
    """
    leaves = _leaves(error)
    leaves = [leaf for leaf in leaves if isinstance(leaf, Exception)] or leaves
    first = leaves[0]
    # A coroutine cannot pass on a StopIteration.
    is_ordinary = isinstance(first, Exception) and not isinstance(first, StopIteration)
    if len(leaves) == 1 and is_ordinary and _message(first) is not None:
        return cast(Exception, first)
    named = dict.fromkeys(f"{type(leaf).__name__}: {_message(leaf) or ''}".removesuffix(": ") for leaf in leaves)
    plain = RuntimeError(f"it raised {'; '.join(named)}")
    plain.__cause__ = error
    return plain


class _UserTask(asyncio.Task[None]):
    """One call on asyncio.

    It runs inside two cancel scopes. Cancelling the outer one has anyio choose the moment, so that shields in the
    user's code hold. When anyio then calls `cancel`, the inner one becomes a shield, so that there is no second time.
    """

    def __init__(self, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
        self.was_cancelled = False
        self._outer, self._inner = anyio.CancelScope(), anyio.CancelScope()
        self._value: object = None
        self._error: BaseException | None = asyncio.CancelledError()  # Until it has run.
        super().__init__(self._call(function, arguments))

    async def _call(self, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
        with self._outer, self._inner:
            try:
                self._value, self._error = await _result(function, arguments), None
            except BaseException as error:  # Out of a task, SystemExit would end the event loop.
                self._error = error

    def cancel(self, msg: Any = None) -> bool:
        if isinstance(msg, str) and msg.endswith(_STOP) and self._outer.cancel_called:
            self.was_cancelled = self._inner.shield = True
            msg = _STOP  # Without anyio's own wording, none of the user's cancel scopes takes it for theirs.
            self._hurry_run_process()
        return super().cancel(msg)

    def _hurry_run_process(self) -> None:
        """`anyio.run_process` kills its program only if its own cleanup is cancelled too, so it gets a second error.

        Only one comes out of it, and the user's code sees no difference.
        """
        running: Any = self.get_coro()
        while running and getattr(running, "cr_code", None) is not anyio.run_process.__code__:
            running = getattr(running, "cr_await", None)
        if running:
            self.get_loop().call_later(_UNWIND_SECONDS, lambda: running.cr_frame and self.cancel())

    async def ended(self) -> None:
        """Unlike `await self`, this passes no cancellation on to the task."""
        waiter = self.get_loop().create_future()
        self.add_done_callback(lambda _: None if waiter.done() else waiter.set_result(None))
        await waiter

    async def stop(self) -> None:
        if self.done():
            return
        self._outer.cancel(_STOP)
        try:
            with anyio.move_on_after(GRACE_SECONDS, shield=True):
                await self.ended()
        finally:
            if not self.done():
                tracing.log(logging.WARNING, "cleanup_abandoned", seconds=GRACE_SECONDS)
                self.was_cancelled = self._inner.shield = True
                self.cancel()
                _abandoned.add(self)
                self.add_done_callback(_abandoned.discard)

    def has_outcome(self) -> bool:
        """Whether it ended with a result or an error of its own, and not by giving way to a cancellation."""
        return self.done() and not isinstance(self._error, asyncio.CancelledError)

    def outcome(self) -> object:
        if isinstance(self._error, KeyboardInterrupt):
            raise self._error
        if self._error is not None:
            _raise_plainly(self._error)
        return self._value


async def _result(function: Callable[..., Awaitable[T] | T], arguments: tuple[object, ...]) -> T:
    value = function(*arguments)
    while inspect.isawaitable(value):
        value = await value
    return value


def _in_cancelled_scope() -> bool:
    return anyio.current_effective_deadline() == float("-inf")


def _is_being_cancelled() -> bool:
    """By a cancel scope, by a stop, or by asyncio itself, as under `asyncio.timeout` in a hook."""
    if _in_cancelled_scope() or _is_stopping():
        return True
    task = asyncio.current_task() if anyio.get_cancelled_exc_class() is asyncio.CancelledError else None
    return task is not None and task.cancelling() > 0


def _is_stopping() -> bool:
    """Whether the caller is itself a user's code, such as a hook, that has had its one cancellation."""
    if anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
        return False
    task = asyncio.current_task()
    return isinstance(task, _UserTask) and task.was_cancelled


def _raise_plainly(error: BaseException) -> NoReturn:
    plain = plain_error(error)
    raise plain  # With no `from`, which would replace the cause that it has.


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in _leaves(member)]
    return [error]


def _message(error: BaseException) -> str | None:
    try:
        return str(error)
    except Exception:
        return None
