"""All that a kernel has while it is open, and the order in which that is closed."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial

from anyio.abc import TaskGroup

from foldline.kernel import tracing
from foldline.kernel.errors import ErrorReport, ErrorSource
from foldline.kernel.history.reader import LogReader
from foldline.kernel.ids import check_id
from foldline.kernel.ports import TurnPort, TurnSpec
from foldline.kernel.session.messages import Append, Edit
from foldline.kernel.session.peers import Peers
from foldline.kernel.session.registry import Registry
from foldline.kernel.session.signals import Request
from foldline.kernel.session.supervisor import Supervisor
from foldline.kernel.setup import AnyAgent, Plugins
from foldline.kernel.stores.base import Store
from foldline.kernel.tools.context import CallContext
from foldline.runtime.log.events import Event

MakeContext = Callable[[TurnPort, TurnSpec, str, Callable[[str], None]], CallContext]

# Failures that have no record of their own, unlike those of a turn, a tool or a fold.
_RECORDS: dict[ErrorSource, str] = {
    "monitor": "monitor_failed",
    "index": "index_failed",
    "actor": "actor_failed",
    "signal": "signal_failed",
    "provider": "provider_close_failed",
}


class OpenKernel:
    """It is the `Host` of its actors. `default_agent` is asked each time, since an application may change it."""

    def __init__(
        self,
        store: Store,
        group: TaskGroup,
        *,
        default_agent: Callable[[], AnyAgent | None],
        make_context: MakeContext,
        serve: Callable[[OpenKernel, Request], Awaitable[bool]],
        on_error: Callable[[ErrorReport], object] | None,
        memory_budget: int,
    ) -> None:
        self.store, self.default_agent = store, default_agent
        self._make_context, self._on_error = make_context, on_error
        self.is_closing = False
        self.plugins = Plugins(group)
        supervisor = Supervisor(group)
        self.registry = Registry(self, store, supervisor, memory_budget)
        self.peers = Peers(store, self.registry, supervisor, partial(serve, self), partial(self.report, "", "signal"))

    def log(self, session_id: str, *, strict: bool = False) -> LogReader:
        return LogReader(self.store, check_id(session_id, "session id"), strict=strict)

    async def append(self, session_id: str, edit: Edit) -> list[Event]:
        with self.registry.lease(check_id(session_id, "session id")) as actor:
            return await actor.core.ask_patiently(Append(edit))

    def tool_context(self, port: TurnPort, spec: TurnSpec, call_id: str, report: Callable[[str], None]) -> CallContext:
        return self._make_context(port, spec, call_id, report)

    def is_repeatable(self, tool_name: str) -> bool:
        agent = self.default_agent()
        tools = [each._local_tools.get(tool_name) for each in agent._team.values()] if agent else []
        return not any(tools) or any(tool and tool.safe_to_repeat for tool in tools)

    def report(self, session_id: str, source: ErrorSource, error: Exception) -> None:
        """An error's text may hold a message or a key, so a log record gets only its type and where it was raised."""
        if record := _RECORDS.get(source):
            where = "".join(traceback.format_tb(error.__traceback__))
            tracing.log(logging.ERROR, record, session_id=session_id, error=type(error).__name__, traceback=where)
        try:
            if self._on_error:
                self._on_error(ErrorReport(session_id, source, error))
        except Exception as failure:
            tracing.log(logging.ERROR, "on_error_failed", session_id=session_id, error=type(failure).__name__)

    async def wind_down(self, *, abandon_folds: bool) -> None:
        self.is_closing = True
        await self.registry.wind_down(abandon_folds=abandon_folds)

    async def aclose(self) -> None:
        """Each step is taken even if asyncio's own cancellation, which no shield stops, cuts the one before short."""
        async with AsyncExitStack() as steps:
            steps.push_async_callback(self._close_providers)
            steps.push_async_callback(self.plugins.connections.aclose)
            steps.push_async_callback(self._close_actors_and_store)
            await self.wind_down(abandon_folds=True)

    async def _close_actors_and_store(self) -> None:
        self.peers.close()
        actors = self.registry.close()
        try:
            for actor in actors:
                if not actor.is_stalled:
                    await actor.closed.wait()
        finally:
            await self.store.aclose()  # This is what frees an actor that is stalled.

    async def _close_providers(self) -> None:
        for provider in self.plugins.providers():
            try:
                await provider.aclose()
            except Exception as error:
                self.report("", "provider", error)
