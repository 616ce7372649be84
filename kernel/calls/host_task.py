"""Holds an `async with` open in a task of its own, for callers that enter and leave it from different tasks."""

from __future__ import annotations

import asyncio
import contextvars
from contextlib import AbstractAsyncContextManager

import anyio

from foldline.kernel.session.supervisor import as_failure


class HostTask:
    """anyio has no tasks that belong to no task group, so this starts one in the way that each back end has."""

    def __init__(self, manager: AbstractAsyncContextManager[object]) -> None:
        self._manager = manager
        self._entered, self._should_leave, self._left = anyio.Event(), anyio.Event(), anyio.Event()
        self._error: Exception | None = None

    async def enter(self) -> None:
        if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
            self._task: object = asyncio.create_task(self._hold(), name="foldline")
        else:
            import trio

            self._task = trio.lowlevel.spawn_system_task(self._hold, context=contextvars.copy_context())
        try:
            await self._entered.wait()
        except BaseException:
            self._should_leave.set()
            raise
        self._raise_any_error()

    async def leave(self) -> None:
        self._should_leave.set()
        await self._left.wait()
        self._raise_any_error()

    def _raise_any_error(self) -> None:
        if self._error:
            raise self._error

    async def _hold(self) -> None:
        try:
            async with self._manager:
                self._entered.set()
                await self._should_leave.wait()
        except BaseException as error:
            self._error = as_failure(error)
        finally:
            self._entered.set()
            self._left.set()
