"""A kernel's live actors. Idle ones are dropped to save memory, and come back from the store when they are needed."""

from __future__ import annotations

import contextvars
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import anyio

from foldline.kernel.errors import closed
from foldline.kernel.history.reader import LogReader
from foldline.kernel.stores.base import Store

from .actor import Actor
from .core import Host
from .idle import IdleSessions
from .messages import Stop
from .supervisor import Supervisor

DEFAULT_MEMORY_BUDGET = 240_000_000  # With Python itself and the tokenizer, a process then stays under 400 MB.
MAX_IDLE = 2048

_ACTOR_BYTES = 20_000  # Its task, mailbox and empty view.
_STALL_CHECK_SECONDS = 0.5


class Registry:
    def __init__(self, host: Host, store: Store, supervisor: Supervisor, memory_budget: int) -> None:
        self._host, self._store, self._supervisor = host, store, supervisor
        self._context = contextvars.copy_context()
        self._actors: dict[str, Actor] = {}
        self._leases: Counter[Actor] = Counter()
        self._idle = IdleSessions(memory_budget, MAX_IDLE)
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
        self._idle.remove(session_id)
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
            for surplus in self._idle.add(session_id, _ACTOR_BYTES + actor.core.view.memory()):
                if self._actors[surplus].is_idle:
                    self._drop(surplus)

    def drop_if_idle(self, session_id: str) -> None:
        if self._idle.remove(session_id) and self._actors[session_id].is_idle:
            self._drop(session_id)

    def _drop(self, session_id: str) -> None:
        self._idle.remove(session_id)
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
        for actor in actors:
            actor.core.mailbox.close()
        return actors
