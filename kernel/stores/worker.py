"""A thread that does a store's blocking work, and serves callers who wait for the same thing in one go.

`anyio.to_thread` would cost more than the commit that it ran, and could not group commits.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import anyio
from anyio.lowlevel import current_token

from .base import StoreError

T = TypeVar("T")
Item = TypeVar("Item")
Handler = Callable[[list[Item]], Sequence[T]]  # Gives one result for each item.

BATCH = 64  # The most jobs that are taken from the queue at once, and so the most that share one commit.


class Unavailable(StoreError):
    """A failure that would meet every caller alike, so there is no use in trying them one at a time."""


def loop_caller() -> Callable[[Callable[[Any], None], Any], None]:
    """A function with which any thread can have `callback(argument)` run on the event loop that is running now."""
    loop: Any = current_token().native_token
    schedule = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon  # asyncio's, or trio's.

    def call_soon(callback: Callable[[Any], None], argument: object) -> None:
        with suppress(RuntimeError):  # The event loop has ended, so nobody is waiting.
            schedule(callback, argument)

    return call_soon


class Job(Generic[T]):
    __slots__ = ("done", "error", "handler", "item", "value")
    value: T

    def __init__(self, handler: Handler[Any, T], item: object) -> None:
        self.handler = handler
        self.item = item
        self.error: StoreError | None = None
        self.done = anyio.Event()

    async def result(self) -> T:
        """Cancellation ends the wait, but not the work."""
        await self.done.wait()
        if self.error:
            raise self.error
        return self.value


class Worker:
    """Belongs to the event loop on which it is made. `explain` turns whatever the work raises into a `StoreError`."""

    def __init__(self, name: str, explain: Callable[[Exception], StoreError]) -> None:
        self._call_soon = loop_caller()
        self._explain = explain
        self._queue: SimpleQueue[Job[Any]] = SimpleQueue()
        self._last: Job[object] | None = None
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def submit(self, handler: Handler[Item, T], item: Item) -> Job[T]:
        """Have `handler` called with this item and the others that wait for it. If it raises, it must do nothing."""
        job = Job(handler, item)
        self._queue.put(job)
        return job

    def call(self, work: Callable[[], T]) -> Job[T]:
        return self.submit(lambda _: [work()], None)

    def stop(self, last: Callable[[], object]) -> Job[object]:
        """End the thread after what has been submitted, and then `last`."""
        self._last = Job(lambda _: [last()], None)
        self._queue.put(self._last)
        return self._last

    def error_for(self, cause: Exception) -> StoreError:
        """The error to give a caller whose work raised `cause`."""
        if isinstance(cause, StoreError):
            return cause
        error = self._explain(cause)
        error.__cause__ = cause
        return error

    def _work(self) -> None:
        while self._serve_waiting():
            pass

    def _serve_waiting(self) -> bool:
        waiting = [self._queue.get()]
        while len(waiting) < BATCH and not self._queue.empty():
            waiting.append(self._queue.get())
        groups: dict[Handler[Any, Any], list[Job[Any]]] = {}
        for job in waiting:
            groups.setdefault(job.handler, []).append(job)
        for jobs in groups.values():
            self._serve(jobs)
            self._call_soon(_wake, jobs)
        return waiting[-1] is not self._last

    def _serve(self, jobs: list[Job[Any]]) -> None:
        try:
            for job, value in zip(jobs, jobs[0].handler([job.item for job in jobs]), strict=True):
                job.value = value
            return
        except Exception as cause:
            error = self.error_for(cause)
        if len(jobs) == 1 or isinstance(error, Unavailable):
            for job in jobs:
                job.error = error
        else:  # Find whose failure it is, and still commit the others in groups.
            self._serve(jobs[: len(jobs) // 2])
            self._serve(jobs[len(jobs) // 2 :])


def _wake(jobs: list[Job[Any]]) -> None:
    for job in jobs:
        job.done.set()
