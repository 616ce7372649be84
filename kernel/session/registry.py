"""A kernel's live actors. Idle ones are dropped, oldest first, and come back from the store when they are needed."""

from __future__ import annotations

import contextvars
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import anyio

from foldline.kernel.errors import closed
from foldline.kernel.history.reader import LogReader
from foldline.kernel.stores.base import Store
from foldline.runtime.view.view import View

from .actor import Actor
from .core import Host
from .messages import Stop
from .supervisor import Supervisor

DEFAULT_MEMORY_BUDGET = 200_000_000
MAX_IDLE = 2048

_KEEP_IDLE = 4  # However large they are.
_BYTES_PER_MESSAGE = 400  # Python's objects around each text.
_COPIES = 2  # The view, and the request that its provider keeps encoded.
_STALL_CHECK_SECONDS = 0.5


class Registry:
    def __init__(self, host: Host, store: Store, supervisor: Supervisor, memory_budget: int) -> None:
        self._host, self._store, self._supervisor, self._memory_budget = host, store, supervisor, memory_budget
        self._context = contextvars.copy_context()
        self._actors: dict[str, Actor] = {}
        self._leases: Counter[Actor] = Counter()
        self._idle: OrderedDict[str, int] = OrderedDict()  # The bytes that each holds, oldest first.
        self._idle_bytes = 0
        self._awaited: set[Actor] = set()  # Those that `wind_down` is waiting for.
        self._all_rested = anyio.Event()
        self._is_closed = False

    def find(self, session_id: str) -> Actor | None:
        return self._actors.get(session_id)

    @contextmanager
    def lease(self, session_id: str) -> Iterator[Actor]:
        """The session's actor, which is not dropped during the block."""
        actor = self._actors.get(session_id) or self._start(session_id)
        self._leases[actor] += 1
        self._idle_bytes -= self._idle.pop(session_id, 0)
        try:
            yield actor
        finally:
            self._leases[actor] -= 1
            if not self._leases[actor]:
                del self._leases[actor]
                self._on_rest(actor)

    def _start(self, session_id: str) -> Actor:
        if self._is_closed:
            raise closed()
        actor = self._actors[session_id] = Actor(self._host, LogReader(self._store, session_id), self._on_rest)
        self._supervisor.start(self._context, actor.serve, partial(self._host.report, session_id, "actor"))
        return actor

    def _on_rest(self, actor: Actor) -> None:
        session_id = actor.core.session_id
        if actor in self._awaited and (actor.closed.is_set() or not actor.is_working):
            self._awaited.remove(actor)
            if not self._awaited:
                self._all_rested.set()
        if self._actors.get(session_id) is not actor:
            return
        if actor.closed.is_set():
            self._drop(session_id)
        elif actor.is_idle and actor not in self._leases:
            size = _memory_of(actor.core.view)
            self._idle_bytes += size - self._idle.pop(session_id, 0)
            self._idle[session_id] = size
            self._evict()

    def _evict(self) -> None:
        idle = self._idle
        while len(idle) > MAX_IDLE or (self._idle_bytes > self._memory_budget and len(idle) > _KEEP_IDLE):
            self.drop_if_idle(next(iter(idle)))

    def drop_if_idle(self, session_id: str) -> None:
        if session_id in self._idle:
            self._idle_bytes -= self._idle.pop(session_id)
            if self._actors[session_id].is_idle:
                self._drop(session_id)

    def _drop(self, session_id: str) -> None:
        self._idle_bytes -= self._idle.pop(session_id, 0)
        self._actors.pop(session_id).core.mailbox.close()

    async def wind_down(self, *, abandon_folds: bool) -> None:
        """Stop every turn, and wait until each actor has either no work left or a store that does not answer."""
        self._awaited = {actor for actor in self._actors.values() if actor.is_working}
        self._all_rested = anyio.Event()
        while any(not actor.is_stalled for actor in self._awaited):
            for actor in self._awaited:
                for job in (*actor.turns.unfinished, *(actor.folds.unfinished if abandon_folds else ())):
                    if not job.scope.cancel_called:
                        actor.core.mailbox.tell(Stop(job))
            with anyio.move_on_after(_STALL_CHECK_SECONDS):
                await self._all_rested.wait()

    def close(self) -> list[Actor]:
        """Tell every actor to end, and start no more."""
        actors, self._actors, self._is_closed = list(self._actors.values()), {}, True
        self._idle.clear()
        for actor in actors:
            actor.core.mailbox.close()
        return actors


def _memory_of(view: View) -> int:
    return view.total.bytes * _COPIES + len(view.messages) * _BYTES_PER_MESSAGE
