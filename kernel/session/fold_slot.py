"""The actor's handling of folds: at most one look by the monitor and one fold are under way, beside any turn.

Watch ──► the monitor looks ── Compact ──► the compactor works ── Propose ──► logged, or superseded
"""

from __future__ import annotations

import logging
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from foldline.kernel import tracing
from foldline.kernel.compaction.breaker import Breaker
from foldline.kernel.compaction.compactor import compact
from foldline.kernel.compaction.monitor import is_fold_due
from foldline.kernel.errors import NotFound, SessionBusy, describe
from foldline.kernel.history.search import catch_up_index
from foldline.kernel.ports import FoldSpec, Proposal
from foldline.kernel.stores.base import Head, StoreError
from foldline.runtime.errors import CorruptLog, FoldlineError
from foldline.runtime.log.checkpoint import ContextCompactionOutcome
from foldline.runtime.log.events import CheckpointRecorded, CompactionFailed, Event, Status, TurnEnded
from foldline.runtime.turn import outcome_of as outcome_of_event
from foldline.runtime.updates import FoldEnded

from .child_ports import CompactorPort, ReadingPort
from .core import Core
from .jobs import STOPPED, FoldJob, enclosing_jobs
from .messages import Compact, Propose, Watch
from .supervisor import Crashed, Stopped, outcome_of

_SUPERSEDED = ContextCompactionOutcome("unchanged", "superseded")
_REASONS: dict[type[Exception], str] = {
    SessionBusy: "session_busy",
    CorruptLog: "corrupt_log",
    StoreError: "store_failed",
}
# Bytes of log that a fold leaves unindexed. A search indexes so much in about a tenth of a second, most sessions are
# never searched, and one large batch costs much less than several small ones.
_INDEX_LAG = 1_000_000
_GROWTH_TO_LOOK_AGAIN = 1.1  # While the breaker is open, the view must grow by this factor between two looks.


class FoldSlot:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.breaker = Breaker()
        self.current: FoldJob | None = None
        self.unfinished: set[FoldJob] = set()  # That one, and any that a fold by hand has displaced.
        self.is_looking = False
        self._next_look: Watch | None = None
        self._futile_below = 0  # Bytes. While the breaker is open, a view smaller than this is not worth a look.

    # The monitor

    def watch(self, watch: Watch) -> None:
        is_futile = self._core.view.total.bytes < self._futile_below and not self.breaker.allows(urgent=False)
        if self.current or is_futile:
            return
        self._next_look = watch  # It will see all that an earlier one would have.
        if not self.is_looking:
            self.is_looking = True
            self._core.start_child(watch.context, "monitor", self._attend_monitor)

    async def _attend_monitor(self) -> None:
        """If this crashes, nothing is lost: the runner measures too, before any request that may not fit."""
        core = self._core
        try:
            while watch := self._next_look:
                self._next_look, job, look = None, watch.job, watch.look
                is_due = await is_fold_due(ReadingPort(core), look, job.reply.text if job else ())
                if is_due and not (job and job.scope.cancel_called):
                    spec = FoldSpec(look.folding, look.trigger)
                    core.mailbox.tell(Compact(FoldJob(log=core.log, spec=spec, context=watch.context)))
        finally:
            self.is_looking = False

    # The compactor

    async def compact(self, job: FoldJob) -> FoldJob:
        """A fold by hand displaces an automatic one. Any other joins the fold that is under way."""
        core, by_hand = self._core, job.spec.trigger == "manual"
        displaces = by_hand and self.current is not None and self.current.spec.trigger != "manual"
        if displaces or not self.current:
            await core.refresh()
            if self.current:
                self.current.scope.cancel()
            self.current = job
            self.unfinished.add(job)
            core.start_child(job.context, "fold", partial(self._attend, job, core.writer.head))
        assert self.current
        self.current.needed_by = min(self.current.needed_by, job.spec.needed_by)
        return self.current

    def finish(self, job: FoldJob) -> None:
        """Wake whoever waits for the fold."""
        if job is self.current:
            self.current = None
        self.unfinished.discard(job)
        job.done.set()

    async def _attend(self, job: FoldJob, head: Head) -> None:
        """Run the compactor, and see that whatever comes of it is logged and told."""
        enclosing_jobs.set((*enclosing_jobs.get(), job))
        core, trigger = self._core, job.spec.trigger
        try:
            with tracing.span("compact", trigger, {"gen_ai.conversation.id": core.session_id}) as annotate:
                result = await outcome_of(partial(compact, CompactorPort(core, job, self.breaker), job.spec), job.scope)
                job.outcome = outcome = replace(await self._settle(job, head, result), turn_id=job.turn_id)
                facts = {name: getattr(outcome, name) for name in ("kind", "reason", "tokens_before", "tokens_after")}
                if annotate:
                    annotate({f"foldline.fold.{name}": value for name, value in facts.items()})
                    annotate({"error.type": outcome.reason if outcome.kind == "failed" else None})
            if job.announced:
                level = logging.WARNING if outcome.kind == "failed" or outcome.reason == "degraded" else logging.INFO
                tracing.log(level, "fold_ended", session_id=core.session_id, trigger=trigger, **facts)
                core.publish(FoldEnded(outcome))
        finally:
            self.finish(job)
        self._futile_below = int(core.view.total.bytes * _GROWTH_TO_LOOK_AGAIN) if outcome.kind == "failed" else 0
        if outcome.kind == "compacted":
            core.start_child(job.context, "index", self._index)

    async def _index(self) -> None:
        """What has just been folded is what the model will search for."""
        with suppress(FoldlineError):  # A search brings the index up to date itself, and reports what is wrong.
            await catch_up_index(self._core.log, _INDEX_LAG)

    async def _settle(self, job: FoldJob, head: Head, result: Proposal | Crashed | Stopped) -> ContextCompactionOutcome:
        match result:
            case Proposal():
                proposal = result
            case Stopped():
                proposal = Proposal(head, outcome=STOPPED)
            case Crashed(error):
                failure = self._failure(job, error)
                if failure.reason != "internal_error":
                    return failure  # The log cannot be read or is gone, so nothing can be written to it either.
                proposal = Proposal(head, [CompactionFailed(failure.reason, job.spec.trigger, failure.detail)])
        try:
            outcome = await self._core.ask_patiently(Propose(job, proposal))
        except Exception as error:
            return self._failure(job, error)
        match [event for event in proposal.events if getattr(event, "reason", "") != "native_failed"]:
            case [CompactionFailed(reason=reason), *_]:
                self.breaker.record(reason)
            case [CheckpointRecorded(checkpoint=checkpoint)] if not checkpoint.degraded:
                self.breaker.record(None)
        return outcome

    def _failure(self, job: FoldJob, error: Exception) -> ContextCompactionOutcome:
        if isinstance(error, NotFound):
            return _SUPERSEDED
        self._core.report("fold", error)
        reason = next((reason for kind, reason in _REASONS.items() if isinstance(error, kind)), "internal_error")
        if reason != "internal_error":
            self.breaker.record(reason)
        job.error = error if isinstance(error, SessionBusy | CorruptLog) else None
        return ContextCompactionOutcome("failed", reason, describe(error))

    async def propose(self, job: FoldJob, proposal: Proposal) -> ContextCompactionOutcome:
        core, planned = self._core, proposal.head
        outcome = outcome_of_event(proposal.events[-1]) if proposal.events else proposal.outcome or STOPPED
        by_hand = job.spec.trigger == "manual" and planned.count > 0
        if not (proposal.events or job.spent or by_hand):
            return outcome
        if (await core.log.head()).count < planned.count:
            return _SUPERSEDED
        await core.take_over()
        if await core.log.head_at(planned.count) != planned:
            # This is no longer the log that the fold was planned for. Unless it was only redacted, it is another's.
            if await core.log.locate_all("redaction", core.view.head, after=planned.count):
                await core.append(job.spent)
            return _SUPERSEDED

        events: list[Event] = [*job.spent]
        if job is not self.current or self._is_out_of_date(proposal):
            outcome = _SUPERSEDED if proposal.events else outcome
        else:
            events += (self._completed(event, job, proposal) for event in proposal.events)
        if by_hand:
            unfailed: Status = "stopped" if outcome.reason == "stopped" else "completed"
            status = "failed" if outcome.kind == "failed" else unfailed
            events.append(TurnEnded(status, outcome.reason or "", replace(outcome, turn_id=job.turn_id)))
        await core.append(events, turn_id=job.turn_id)
        return outcome

    def _is_out_of_date(self, proposal: Proposal) -> bool:
        view = self._core.view
        checkpoints = (event.checkpoint for event in proposal.events if isinstance(event, CheckpointRecorded))
        return view.rewritten_at > proposal.head.count or not all(each.serves(view.origin) for each in checkpoints)

    def _completed(self, event: Event, job: FoldJob, proposal: Proposal) -> Event:
        """What a checkpoint carries is settled only now, since the session has moved on while it was written."""
        if not isinstance(event, CheckpointRecorded):
            return event
        state = self._core.view.state
        carried = state.carried(event.checkpoint.coverage.boundary, with_kept_calls=proposal.keeps_calls)
        usage = sum((each.usage for each in job.spent), state.usage)
        return replace(event, checkpoint=replace(event.checkpoint, carried=carried), session_usage=usage)
