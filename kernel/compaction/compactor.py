"""The compactor: freezes a prefix of the view, takes the cheapest step that is enough, and proposes the result."""

from __future__ import annotations

import logging
from contextlib import suppress

import anyio
from msgspec.structs import replace

from foldline.kernel import tracing
from foldline.kernel.errors import NotFound, SessionBusy, describe
from foldline.kernel.history.search import catch_up_index
from foldline.kernel.session.messages import Fold, Propose, inside
from foldline.kernel.user_code import contained
from foldline.runtime.compaction.budget import Budget
from foldline.runtime.compaction.cut import FRAME_TOKENS, Cut, choose_cut
from foldline.runtime.errors import CorruptLog, FoldlineError, SummaryRejected
from foldline.runtime.log.checkpoint import ContextCompactionOutcome
from foldline.runtime.log.content import NO_USAGE, Usage, clean
from foldline.runtime.log.events import (
    CheckpointRecorded,
    CompactionFailed,
    Event,
    ResultsPruned,
    Status,
    TurnEnded,
    UsageRecorded,
)
from foldline.runtime.provider import Limits
from foldline.runtime.turn import outcome_of
from foldline.runtime.updates import FoldEnded, FoldProgress, FoldStarted
from foldline.runtime.view.view import View

from .checkpoint_writer import Draft, Frozen
from .monitor import measure

_DEFAULT_WINDOW = 128_000  # For a fold by hand of a session that has never had an agent.


async def run_fold(fold: Fold) -> None:
    """Never raises: the fold holds its outcome, and any error that its caller should see."""
    session = fold.session
    inside.set((*inside.get(), fold))
    try:
        with tracing.span("compact", fold.trigger, {"gen_ai.conversation.id": session.id}) as annotate:
            announced = await _Compaction(fold).run()
            outcome = fold.outcome
            facts = {name: getattr(outcome, name) for name in ("kind", "reason", "tokens_before", "tokens_after")}
            if annotate:
                annotate({f"foldline.fold.{name}": value for name, value in facts.items()})
                annotate({"error.type": outcome.reason if outcome.kind == "failed" else None})
        if announced:
            level = logging.WARNING if outcome.kind == "failed" or outcome.reason == "degraded" else logging.INFO
            tracing.log(level, "fold_ended", session_id=session.id, trigger=fold.trigger, **facts)
            session.publish(FoldEnded(outcome))
    finally:
        session.finish_fold(fold)
    if outcome.kind == "compacted":
        with suppress(FoldlineError):  # A search brings the index up to date itself, and reports what is wrong.
            await catch_up_index(session.log)
    session.pool.let_go(session)


class _Compaction:
    def __init__(self, fold: Fold) -> None:
        self.fold, self.session = fold, fold.session
        self.manual = fold.trigger == "manual"
        self.began = anyio.current_time()
        self.announced = self.succeeded = False
        self.failure: str | None = None
        self.events: list[CheckpointRecorded | ResultsPruned | CompactionFailed] = []
        self.head, self.folded_at = self.session.journal.head, self.session.view.folded_at  # What the events assume.

    async def run(self) -> bool:
        """Says whether readers have been told that a fold began."""
        fold = self.fold
        try:
            with fold.scope, contained():
                await self._prepare()
            await self._propose()
        except NotFound:
            fold.outcome = ContextCompactionOutcome("unchanged", "superseded", turn_id=fold.turn_id)
        except Exception as error:
            self.failure = "session_busy" if isinstance(error, SessionBusy) else "store_failed"
            fold.outcome = ContextCompactionOutcome("failed", self.failure, describe(error), turn_id=fold.turn_id)
            fold.error = error if isinstance(error, SessionBusy | CorruptLog) else None
        if self.failure or self.succeeded:
            self.session.breaker.record(self.failure)
        return self.announced

    async def _prepare(self) -> None:
        """Leave the events to propose in `events`, or else the reason why there are none in the fold's outcome."""
        fold = self.fold
        frozen, pointless = await self._freeze()
        cut = frozen.cut
        if pointless:
            fold.outcome = ContextCompactionOutcome("unchanged", pointless)
            return
        if cut.after_pruning is not None and not self.manual and not frozen.native_refused:
            self._announce(cut, "pruning")
            self.events = [ResultsPruned(cut.boundary, fold.trigger, cut.before, cut.after_pruning)]
            return
        must_shrink = fold.policy.fallback and (frozen.unsendable or fold.trigger == "refusal")
        may_summarize = self.manual or self.session.breaker.allows(fold.urgent)
        if not (may_summarize or must_shrink):
            fold.outcome = ContextCompactionOutcome("failed", "breaker_open")
            return

        self._announce(cut, "reading")
        draft, checkpoint = await Draft.read(fold, frozen), None
        if may_summarize:
            try:
                checkpoint, self.succeeded = await draft.write(), True
            except SummaryRejected as failure:
                if failure.reason != "no_gain" or must_shrink or not self.manual:
                    self.failure = failure.reason
                    self.events.append(CompactionFailed(failure.reason, fold.trigger, clean(str(failure)[:1000])))
        if not checkpoint and must_shrink:
            checkpoint = draft.degraded()
        if checkpoint and (after := frozen.size_with(checkpoint)) <= frozen.limit:
            milliseconds = int((anyio.current_time() - self.began) * 1000)
            self.events.append(CheckpointRecorded(checkpoint, fold.trigger, cut.before, after, milliseconds))
        elif not self.events:
            fold.outcome = ContextCompactionOutcome("unchanged", "no_gain")

    async def _freeze(self) -> tuple[Frozen, str | None]:
        """What to fold, and any reason why that is not worth doing."""
        session, fold, logged = self.session, self.fold, self.session.view.state.agent
        if fold.setup:
            budget = fold.setup.budget(session.view)
        else:
            budget = Budget.of(fold.policy, Limits(logged.context_window if logged else _DEFAULT_WINDOW))
        load, marks = await measure(session, budget)
        view, previous = session.view, session.view.checkpoint
        unsendable = load > max(budget.usable, marks.high)
        budget = budget.below(load) if fold.trigger == "refusal" else budget
        cut = choose_cut(view, budget, 0 if self.manual and fold.policy.tail_tokens is None else budget.tail)
        if self.manual and not (cut.new_messages and cut.room):
            cut = choose_cut(view, budget, 0)

        degraded = bool(previous and previous.degraded)
        native_refused = fold.trigger == "refusal" and bool(previous and previous.native)
        rebuilds = native_refused or (degraded and not fold.urgent)  # Then the request need only fit, not shrink.
        request = replace(view.request(), messages=view.messages[: cut.shown], memo={})
        frozen = Frozen(
            cut=cut,
            budget=budget,
            previous=previous,
            request=request if cut.shown and not degraded else None,
            origin=view.origin,
            limit=max(cut.limit, cut.soft) if rebuilds else cut.limit,
            unsendable=unsendable,
            native_refused=native_refused,
        )
        pointless, self.folded_at = self._pointless(view, frozen), view.folded_at
        self.head = await session.log.head_at(view.head)
        return frozen, pointless

    def _pointless(self, view: View, frozen: Frozen) -> str | None:
        if not view.messages:
            return "empty_history"
        previous, fold, cut = frozen.previous, self.fold, frozen.cut
        if not cut.new_messages:
            wanted = fold.focus or frozen.unsendable or (previous and previous.degraded)
            if not (previous and (fold.urgent or (self.manual and wanted))):
                return "already_compacted" if previous and not view.state.calls else "no_safe_completed_span"
        worth = 16 if fold.urgent or self.manual else (cut.room + FRAME_TOKENS) * 3 // 2
        return "no_gain" if cut.after_pruning is None and cut.gain < worth else None

    async def _propose(self) -> None:
        fold = self.fold
        outcome = outcome_of(self.events[-1]) if self.events else fold.outcome
        fold.outcome = outcome = replace(outcome, turn_id=fold.turn_id)
        totals: dict[str, Usage] = {}
        for model, usage in fold.spent:
            apart = Usage(summarizer_input_tokens=usage.input_tokens, summarizer_output_tokens=usage.output_tokens)
            totals[model] = totals.get(model, NO_USAGE) + apart
        events: list[Event] = [UsageRecorded("summarizer", usage, model) for model, usage in totals.items()]
        events += self.events
        if self.manual and self.head.count:
            unfailed: Status = "stopped" if outcome.reason == "stopped" else "completed"
            events.append(TurnEnded("failed" if outcome.kind == "failed" else unfailed, outcome.reason or "", outcome))
        if events and await self.session.ask(Propose(fold, events, self.head, self.folded_at)) is None:
            fold.outcome = ContextCompactionOutcome("unchanged", "superseded", turn_id=fold.turn_id)

    def _announce(self, cut: Cut, stage: str) -> None:
        self.announced = True
        self.session.publish(FoldStarted(self.fold.trigger, cut.before))
        self.session.publish(FoldProgress(stage))
