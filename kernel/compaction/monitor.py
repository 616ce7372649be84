"""The overflow monitor: counts beside the turn, never in its way, and asks for a fold at the soft mark."""

from __future__ import annotations

import contextvars
import logging
from typing import TYPE_CHECKING

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from msgspec import Struct

from foldline.kernel import tracing
from foldline.kernel.session.messages import Compact, Fold, Job, Setup
from foldline.kernel.turn.admission import count
from foldline.runtime.compaction.budget import Budget, Marks
from foldline.runtime.log.checkpoint import Trigger
from foldline.runtime.sizing.size import Size

if TYPE_CHECKING:
    from foldline.kernel.session.actor import Session


async def measure(session: Session, budget: Budget) -> tuple[int, Marks]:
    """The next request's load, and the marks that it is held to. On return the view has been counted."""
    while True:
        view = session.view
        await count(view.uncounted())
        if view is session.view:
            floor = sum(budget.load(size.tokens(), size.bytes) for size in view.floor())
            return budget.load(view.tokens(), view.bytes), budget.marks_above(floor)


class _Look(Struct, frozen=True):
    job: Job
    setup: Setup
    trigger: Trigger
    context: contextvars.Context


class Monitor:
    """Its task starts when the session first comes near the mark, which most turns never do."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._looks: MemoryObjectSendStream[_Look] | None = None
        self._pending = 0
        self.resting: anyio.Event | None = None  # There while it has something to look at.

    def watch(self, job: Job, setup: Setup, trigger: Trigger, *, streaming: bool = False) -> None:
        """Have the monitor take a look, unless the session is plainly under the mark. It never waits."""
        session = self._session
        if session.fold or not setup.agent.policy.automatic:
            return
        view, budget = session.view, setup.budget(session.view)
        if not streaming and budget.load(view.bound(), view.bytes) <= budget.marks.soft:
            return
        if self._looks is None:
            self._looks, looks = anyio.create_memory_object_stream[_Look](1)
            session.spawn(contextvars.Context(), self._serve, looks)
        try:
            self._looks.send_nowait(_Look(job, setup, trigger, contextvars.copy_context()))
        except anyio.WouldBlock:
            return  # A look is due already, and it will see all that this one would.
        self._pending += 1
        session.holds += 1
        self.resting = self.resting or anyio.Event()

    def close(self) -> None:
        if self._looks:
            self._looks.close()
        if self.resting:
            self.resting.set()
            self.resting = None

    async def _serve(self, looks: MemoryObjectReceiveStream[_Look]) -> None:
        with looks:
            async for look in looks:
                try:
                    await self._look(look)
                except Exception as error:  # The runner measures too before any request that may not fit.
                    tracing.log(
                        logging.ERROR, "monitor_failed", session_id=self._session.id, error=type(error).__name__
                    )
                del look
                self._pending -= 1
                if self.resting and not self._pending:
                    self.resting.set()
                    self.resting = None
                self._session.pool.let_go(self._session)

    async def _look(self, look: _Look) -> None:
        session, reply = self._session, Size.of(["".join(look.job.text)])
        await count([reply])
        load, marks = await measure(session, look.setup.budget(session.view))
        if load + (reply.tokens() if look.job.text else 0) > marks.soft and not look.job.scope.cancel_called:
            await session.ask(Compact(Fold(session, look.trigger, look.setup, context=look.context)))
