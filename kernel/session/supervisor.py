"""Starts tasks, and keeps whatever goes wrong in one from reaching any other.

The registry has a supervisor for the actors, and each actor has one for its children.
"""

from __future__ import annotations

import contextvars
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio
from anyio.abc import TaskGroup
from msgspec import Struct

from foldline.kernel.user_code import contained, plain_error

T = TypeVar("T")


class Crashed(Struct, frozen=True):
    error: Exception


class Stopped(Struct, frozen=True):
    pass


async def outcome_of(child: Callable[[], Awaitable[T]], scope: anyio.CancelScope) -> T | Crashed | Stopped:
    """Run a child until it returns, raises anything at all, or is stopped by the cancelling of `scope`."""
    try:
        with scope, contained():
            return await child()
    except Exception as error:
        return Crashed(error)
    return Stopped()


def as_failure(error: BaseException) -> Exception:
    """The plain error that stands for a crash. Cancellation and Ctrl-C are no crashes, so they are raised again."""
    if isinstance(error, KeyboardInterrupt | anyio.get_cancelled_exc_class()):
        raise error
    if isinstance(error, BaseExceptionGroup) and error.subgroup((KeyboardInterrupt, anyio.get_cancelled_exc_class())):
        raise error
    return plain_error(error)


class Supervisor:
    """`on_exit` is called after each task has ended, however that was."""

    def __init__(self, group: TaskGroup, on_exit: Callable[[], None] = lambda: None) -> None:
        self._group, self._on_exit = group, on_exit
        self.running = 0

    def start(
        self, context: contextvars.Context, task: Callable[[], Awaitable[None]], on_crash: Callable[[Exception], None]
    ) -> None:
        """Run `task` with a copy of `context`. Nothing that it raises reaches the task group."""
        context.run(self._group.start_soon, self._guard, task, on_crash)
        self.running += 1

    async def _guard(self, task: Callable[[], Awaitable[None]], on_crash: Callable[[Exception], None]) -> None:
        try:
            await task()
        except BaseException as error:
            on_crash(as_failure(error))
        finally:
            self.running -= 1
            self._on_exit()
