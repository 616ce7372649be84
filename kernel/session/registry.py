"""A kernel's live actors, and what they share. Idle ones are dropped, oldest first, and come back from the store."""

from __future__ import annotations

import contextvars
import logging
from collections import OrderedDict
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import anyio
from anyio.abc import TaskGroup

from foldline.kernel import tracing
from foldline.kernel.agent import Agent, by_name
from foldline.kernel.errors import closed
from foldline.kernel.stores.base import Store
from foldline.kernel.tools.mcp import Connections

from .actor import Session
from .messages import Setup

if TYPE_CHECKING:
    from foldline.kernel.kernel import RuntimeKernel

MAX_IDLE = 2048
MAX_IDLE_BYTES = 20_000_000  # Of views. With what providers keep encoded beside them, they take three times that.
_KEEP_IDLE = 4  # However large they are.
_CROWD, _STARTS, _PAUSE_SECONDS = 128, 8, 0.004


class Pool:
    def __init__(self, kernel: RuntimeKernel, store: Store, group: TaskGroup) -> None:
        self.kernel = kernel
        self.store = store
        self.closing = self._closed = False
        self.sessions: dict[str, Session] = {}
        self._group = group
        self._context = contextvars.copy_context()
        self._idle: OrderedDict[str, int] = OrderedDict()
        self._idle_bytes = 0
        self._turnstile = anyio.Semaphore(_STARTS, fast_acquire=True)
        self._connections = Connections(group)
        # Weakly, because an application may well make an agent for each request.
        self._closable: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def hold(self, session_id: str) -> Session:
        """The session's actor, which stays alive until `let_go`."""
        if not (session := self.sessions.get(session_id)):
            if self._closed:
                raise closed()
            session = self.sessions[session_id] = Session(self, session_id)
            self._context.run(self._group.start_soon, session.serve)
        session.holds += 1
        self._idle_bytes -= self._idle.pop(session_id, 0)
        return session

    async def pace(self) -> None:
        """In a crowd, let turns start a few at a time, in order.

        The pause stretches when the event loop is saturated, which then finishes the turns that it has begun. To hold
        thousands half done instead costs a quarter of its time in garbage collection.
        """
        if len(self.sessions) - len(self._idle) < _CROWD and self._turnstile.value == _STARTS:
            return await anyio.lowlevel.checkpoint_if_cancelled()
        async with self._turnstile:
            return await anyio.sleep(_PAUSE_SECONDS)

    def let_go(self, session: Session) -> None:
        session.holds -= 1
        if session.holds or self.sessions.get(session.id) is not session:
            return
        size = session.view.bytes + 400 * len(session.view.messages)
        self._idle_bytes += size - self._idle.pop(session.id, 0)
        self._idle[session.id] = size
        while len(self._idle) > MAX_IDLE or (self._idle_bytes > MAX_IDLE_BYTES and len(self._idle) > _KEEP_IDLE):
            oldest, size = self._idle.popitem(last=False)
            self._idle_bytes -= size
            if not self.sessions[oldest].holds:
                self.sessions.pop(oldest).close()

    def drop(self, session: Session) -> None:
        if self.sessions.get(session.id) is session:
            del self.sessions[session.id]
            self._idle_bytes -= self._idle.pop(session.id, 0)

    async def equip(self, agent: Agent, *, with_servers: bool = True) -> Setup:
        self.close_later(agent.provider)
        self.close_later(agent.summarizer)
        tools = agent.local_tools
        if agent.servers and with_servers:
            served = [tool for server in agent.servers for tool in await self._connections.tools(server)]
            tools = by_name([*tools.values(), *served])
        return Setup(agent, await agent.provider.limits(), tools)

    def close_later(self, plugin: object) -> None:
        provider = getattr(plugin, "provider", None) if callable(plugin) else plugin
        if hasattr(provider, "aclose") and id(provider) not in self._closable:
            with suppress(TypeError):  # It has slots, so there is no weak reference to it.
                self._closable[id(provider)] = provider

    def is_repeatable(self, name: str) -> bool:
        """Whether recovery may leave a call open. What the kernel's agent does not know, `resume_turn` decides."""
        tool = self.kernel.agent.local_tools.get(name) if self.kernel.agent else None
        return tool is None or tool.safe_to_repeat

    async def wind_down(self, *, abandon_folds: bool) -> None:
        """Stop every turn, and wait until no actor has work left."""
        self.closing = True
        while busy := [s for s in self.sessions.values() if s.job or s.monitor.resting or s.fold]:
            waits: list[anyio.Event | None] = []
            for session in busy:
                for job in [*session.queue, *filter(None, [session.job])]:
                    session.cancel(job)
                    waits.append(job.done)
                if session.fold and abandon_folds:
                    session.fold.scope.cancel()
                waits += [session.monitor.resting, session.fold.done if session.fold else None]
            for event in filter(None, waits):
                await event.wait()

    async def aclose(self) -> None:
        """Each step is taken even if asyncio's own cancellation, which no shield stops, cuts the one before short."""
        async with AsyncExitStack() as steps:
            steps.push_async_callback(self.store.aclose)
            steps.push_async_callback(self._close_providers)
            steps.push_async_callback(self._connections.aclose)
            steps.push_async_callback(self._close_sessions)
            await self.wind_down(abandon_folds=True)

    async def _close_sessions(self) -> None:
        sessions, self.sessions, self._closed = self.sessions.values(), {}, True
        for session in sessions:
            session.close()
        for session in sessions:
            await session.closed.wait()

    async def _close_providers(self) -> None:
        for provider in list(self._closable.values()):
            try:
                await provider.aclose()
            except Exception as error:
                tracing.log(logging.ERROR, "provider_close_failed", error=type(error).__name__)
