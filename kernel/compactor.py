"""The compactor: freezes a prefix of the view, takes the cheapest step that is enough, and proposes the result."""

from __future__ import annotations

import logging
from contextlib import suppress

import anyio
from anyio import to_thread
from msgspec.structs import replace

from ..runtime.budget import Budget
from ..runtime.checkpoint import ContextCompactionOutcome, Coverage, HistoryCompactCheckpoint, NativeState
from ..runtime.content import Usage, clean
from ..runtime.cut import FRAME_TOKENS, Cut, choose_cut
from ..runtime.display import show_checkpoint
from ..runtime.errors import CorruptLog, FoldlineError, SummaryRejected
from ..runtime.events import (
    CheckpointRecorded,
    CompactionFailed,
    Event,
    Message,
    ResultsPruned,
    ToolResult,
    TurnEnded,
    UsageRecorded,
)
from ..runtime.extract import extend_ledger
from ..runtime.ledger import Ledger, render_ledger
from ..runtime.planner import author_of, build_history_compact_checkpoint, ledger_beside, ledger_share
from ..runtime.policy import CompactionPolicy
from ..runtime.provider import CompactingProvider, Limits, model_name
from ..runtime.size import size_of
from ..runtime.span import Span, settled, summarize_span
from ..runtime.tokens import count_tokens
from ..runtime.turn import outcome_of
from ..runtime.updates import FoldEnded, FoldProgress, FoldStarted
from . import tracing
from .errors import SessionBusy, contained, describe
from .log import PAGE
from .monitor import measure
from .search import catch_up_index
from .summarizers import ExtractiveSummarizer
from .work import Fold, Propose, inside

_REBUILD_WINDOWS = 6  # How much a rebuild reads at most.
_REBUILD_CLIP = 2000  # Characters of each result that it reads.


async def run_fold(fold: Fold) -> None:
    """Never raises: the fold holds its outcome, and any error that its caller should see."""
    session, work = fold.session, _Compaction(fold)
    inside.set((*inside.get(), fold))
    try:
        with tracing.span("compact", fold.trigger, {"gen_ai.conversation.id": session.id}) as annotate:
            await work.run()
            outcome = fold.outcome
            facts = {name: getattr(outcome, name) for name in ("kind", "reason", "tokens_before", "tokens_after")}
            if annotate:
                annotate({f"foldline.fold.{name}": value for name, value in facts.items()})
                annotate({"error.type": outcome.reason if outcome.kind == "failed" else None})
        if work.announced:
            level = logging.WARNING if outcome.kind == "failed" or outcome.reason == "degraded" else logging.INFO
            tracing.log(level, "fold_ended", session_id=session.id, trigger=fold.trigger, **facts)
            session.publish(FoldEnded(outcome))
    finally:
        if session.fold is fold:
            session.fold = None
        fold.done.set()
        for feed in session.feeds:
            feed.wake()
    del work
    if outcome.kind == "compacted":
        with suppress(FoldlineError):  # A search brings the index up to date itself, and reports what is wrong.
            await catch_up_index(session.log)
    session.pool.let_go(session)


class _Compaction:
    """Everything after `_freeze` works on what it took, while the session moves on."""

    def __init__(self, fold: Fold) -> None:
        self.fold, self.session, self.log = fold, fold.session, fold.session.log
        agent = fold.setup and fold.setup.agent
        self.policy = agent.policy if agent else CompactionPolicy()
        self.summarize = fold.summarize or (agent.summarize if agent else ExtractiveSummarizer())
        self.manual = fold.trigger == "manual"
        self.began = anyio.current_time()
        self.announced = self.succeeded = False
        self.failure: str | None = None
        self.events: list[Event] = []
        self.spent: list[tuple[str, Usage]] = []
        self.head, self.folded_at = self.session.journal.head, self.session.view.folded_at

    async def run(self) -> None:
        fold = self.fold
        try:
            with fold.scope, contained():
                await self._prepare()
            await self._propose()
        except Exception as error:
            reason = "session_busy" if isinstance(error, SessionBusy) else "store_failed"
            fold.outcome = ContextCompactionOutcome("failed", reason, describe(error), turn_id=fold.turn_id)
            fold.error = error if isinstance(error, SessionBusy | CorruptLog) else None
            self.failure = reason
        if self.failure or self.succeeded:
            self.session.breaker.record(self.failure)

    async def _prepare(self) -> None:
        """Leave the events to propose in `events`, or else the reason why there are none in the fold's outcome."""
        cut = await self._freeze()
        breaker, fold = self.session.breaker, self.fold
        if reason := self._pointless(cut):
            fold.outcome = ContextCompactionOutcome("unchanged", reason)
            return
        if cut.after_pruning is not None and not self.manual and not self.stuck:
            self._announce(cut, "pruning")
            self.events = [ResultsPruned(cut.boundary, fold.trigger, cut.before, cut.after_pruning)]
            return
        must_shrink = self.policy.fallback and (self.unsendable or fold.trigger == "refusal")
        may_summarize = self.manual or breaker.allows(fold.urgent)
        if not (may_summarize or must_shrink):
            fold.outcome = ContextCompactionOutcome("failed", "breaker_open")
            return

        self._announce(cut, "reading")
        events, ledger = await self._read(cut)
        checkpoint = None
        if may_summarize:
            try:
                checkpoint = await self._write(cut, events, ledger)
                self.succeeded = True
            except SummaryRejected as failure:
                if failure.reason == "no_gain" and self.manual and not must_shrink:
                    fold.outcome = ContextCompactionOutcome("unchanged", "no_gain")
                    return
                self.failure = failure.reason
                self.events.append(CompactionFailed(failure.reason, fold.trigger, clean(str(failure)[:1000])))
        if not checkpoint and must_shrink:
            self._report("falling back to the ledger")
            checkpoint = self._degraded(cut, ledger)
        if checkpoint and (after := self._size(cut, checkpoint)) <= self._limit(cut):
            milliseconds = int((anyio.current_time() - self.began) * 1000)
            self.events.append(CheckpointRecorded(checkpoint, fold.trigger, cut.before, after, milliseconds))
        elif not self.events:
            fold.outcome = ContextCompactionOutcome("unchanged", "no_gain")

    async def _propose(self) -> None:
        fold = self.fold
        if self.events and isinstance(last := self.events[-1], CheckpointRecorded | ResultsPruned | CompactionFailed):
            fold.outcome = outcome_of(last)
        fold.outcome = outcome = replace(fold.outcome, turn_id=fold.turn_id)
        totals: dict[str, Usage] = {}
        for model, usage in self.spent:
            apart = Usage(summarizer_input_tokens=usage.input_tokens, summarizer_output_tokens=usage.output_tokens)
            totals[model] = totals.get(model, Usage()) + apart
        events = [*(UsageRecorded("summarizer", usage, model) for model, usage in totals.items()), *self.events]
        if self.manual and self.head.count:
            stopped = outcome.reason == "stopped"
            status = "failed" if outcome.kind == "failed" else "stopped" if stopped else "completed"
            events.append(TurnEnded(status, outcome.reason or "", outcome))  # type: ignore[arg-type]
        if events and await self.session.ask(Propose(fold, events, self.head, self.folded_at)) is None:
            fold.outcome = ContextCompactionOutcome("unchanged", "superseded", turn_id=fold.turn_id)

    async def _freeze(self) -> Cut:
        session, fold = self.session, self.fold
        if fold.setup:
            budget = fold.setup.budget(session.view)
        else:
            logged = session.view.state.agent
            budget = Budget.of(self.policy, Limits(logged.context_window if logged else 128_000))
        load, marks = await measure(session, budget)
        view = session.view
        self.unsendable = load > max(budget.usable, marks.high)
        self.previous, self.origin, self.window = view.checkpoint, view.origin, budget.window
        self.stuck = fold.trigger == "refusal" and bool(view.checkpoint and view.checkpoint.native)
        self.empty = not view.messages
        self.has_open_calls = bool(view.state.calls)
        if fold.trigger == "refusal":
            budget = budget.below(load)
        cut = choose_cut(view, budget, 0 if self.manual and self.policy.tail_tokens is None else budget.tail)
        if self.manual and not (cut.new_messages and cut.room):
            cut = choose_cut(view, budget, 0)
        self.request = replace(view.request(), messages=view.messages[: cut.shown], memo={}) if cut.shown else None
        self.usable, self.folded_at, last = budget.usable, view.folded_at, view.head
        self.head = await self.log.head_at(last)
        return cut

    def _pointless(self, cut: Cut) -> str | None:
        if self.empty:
            return "empty_history"
        previous, fold = self.previous, self.fold
        if not cut.new_messages:
            again = fold.urgent or (self.manual and (fold.focus or self.unsendable or (previous and previous.degraded)))
            if not (previous and again):
                return "already_compacted" if previous and not self.has_open_calls else "no_safe_completed_span"
        worth = 16 if fold.urgent or self.manual else (cut.room + FRAME_TOKENS) * 3 // 2
        if cut.after_pruning is None and cut.gain < worth:
            return "no_gain"
        return None

    async def _read(self, cut: Cut) -> tuple[list[Message], Ledger]:
        previous = self.previous
        self.coverage = Coverage(cut.boundary, (await self.log.head_at(cut.boundary)).digest.hex())
        events = await self.log.read(previous.coverage.boundary + 1 if previous else 1, cut.boundary)
        messages = [event for event in events if isinstance(event, Message)]
        ledger = await to_thread.run_sync(extend_ledger, previous.ledger if previous else None, messages, cut.room)
        return messages, ledger

    async def _write(self, cut: Cut, events: list[Message], ledger: Ledger) -> HistoryCompactCheckpoint:
        with anyio.move_on_after(self.policy.deadline):
            if checkpoint := await self._native(cut, ledger):
                return checkpoint
            share = ledger_share(self.summarize, cut.room)
            span = await self._span(cut, events, ledger, share)
            summary = await summarize_span(span, self._summarize, self.policy.review)
            if len(summary) > self._limit(cut) * 32:
                raise SummaryRejected(f"it has {len(summary):,} characters", "summary_too_long")
            text = ledger_beside(summary, ledger, share, self._limit(cut) - cut.kept - FRAME_TOKENS)
            checkpoint = self._checkpoint(summary, ledger, text, author_of(self.summarize))
            if (after := self._size(cut, checkpoint)) > self._limit(cut):
                raise SummaryRejected(
                    f"it leaves {after:,} tokens", "no_gain" if after >= cut.before else "summary_too_long"
                )
            return checkpoint
        raise SummaryRejected(f"{self.policy.deadline:g} s", "deadline")

    async def _summarize(self, span: Span) -> str:
        with contained():
            return await settled(self.summarize(span))

    async def _native(self, cut: Cut, ledger: Ledger) -> HistoryCompactCheckpoint | None:
        """The provider's own compaction, or `None` if that is not wanted or does not work."""
        fold, provider = self.fold, self.fold.setup.agent.provider if self.fold.setup else None
        wanted = (
            self.policy.native and not fold.summarize and fold.trigger != "refusal" and cut.shown_tokens <= self.usable
        )
        if not (wanted and provider and provider.name == self.origin and self.request):
            return None
        if not isinstance(provider, CompactingProvider) or (self.previous and self.previous.degraded):
            return None
        self._report("compacting natively")
        with suppress(Exception), anyio.move_on_after(self.policy.deadline / 2):
            state, usage = await provider.compact(self.request, fold.focus)
            self.spent.append((model_name(provider), usage))
            text = render_ledger(ledger, min(ledger_share(None, cut.room), self._limit(cut) - cut.kept - state.tokens))
            checkpoint = self._checkpoint("", ledger, text, f"native:{provider.name}", native=state)
            if self._size(cut, checkpoint) <= self._limit(cut):
                return checkpoint
        self._report("native compaction failed")
        return None

    async def _span(self, cut: Cut, events: list[Message], ledger: Ledger, share: int) -> Span:
        previous, omitted = self.previous, 0
        if previous and previous.summarized < previous.coverage.boundary:
            earlier, omitted = await self._unsummarized(previous)
            events = [*earlier, *events]
        return Span(
            events=events,
            token_budget=max(cut.room - share, 1),
            previous_summary=(previous.summary or None) if previous else None,
            focus=self.fold.focus,
            ledger=ledger,
            omitted=omitted,
            request=None if previous and previous.degraded else self.request,
            request_tokens=cut.shown_tokens,
            origin=self.origin,
            context_window=self.window,
            report=self._report,
            spent=self.spent,
        )

    async def _unsummarized(self, previous: HistoryCompactCheckpoint) -> tuple[list[Message], int]:
        """The newest of the messages that `previous` covers and its summary does not, and how many events are left."""
        found: list[Message] = []
        characters = _REBUILD_WINDOWS * self.usable * 2
        for last in range(previous.coverage.boundary, previous.summarized, -PAGE):
            for event in reversed(await self.log.read(max(last - PAGE, previous.summarized) + 1, last)):
                if isinstance(event, ToolResult) and len(event.text) > _REBUILD_CLIP:
                    event = replace(event, clip=_REBUILD_CLIP)
                if isinstance(event, Message):
                    characters -= getattr(event, "clip", 0) or size_of(event).bound
                    if characters < 0:
                        return found[::-1], event.seq - previous.summarized
                    found.append(event)
        return found[::-1], 0

    def _degraded(self, cut: Cut, ledger: Ledger) -> HistoryCompactCheckpoint:
        summary = self.previous.summary if self.previous else ""
        summary = summary if count_tokens(summary) <= cut.room * 3 // 4 else ""
        text = render_ledger(ledger, cut.room - count_tokens(summary))
        return self._checkpoint(summary, ledger, text, ExtractiveSummarizer.name, degraded=True)

    def _checkpoint(
        self,
        summary: str,
        ledger: Ledger,
        text: str,
        author: str,
        native: NativeState | None = None,
        degraded: bool = False,
    ) -> HistoryCompactCheckpoint:
        return build_history_compact_checkpoint(
            self.coverage,
            summary,
            native=native,
            previous=self.previous,
            ledger=ledger,
            ledger_text=text,
            degraded=degraded,
            author=author,
            checkpoint_id=self.fold.checkpoint_id,
        )

    def _size(self, cut: Cut, checkpoint: HistoryCompactCheckpoint) -> int:
        return (
            cut.kept
            + size_of(show_checkpoint(checkpoint)).tokens()
            + (checkpoint.native.tokens if checkpoint.native else 0)
        )

    def _limit(self, cut: Cut) -> int:
        """A fold must shrink the request. One that replaces a degraded or refused checkpoint need only fit."""
        rebuilds = self.stuck or (self.previous and self.previous.degraded and not self.fold.urgent)
        return max(cut.limit, cut.soft) if rebuilds else cut.limit

    def _announce(self, cut: Cut, stage: str) -> None:
        self.announced = True
        self.session.publish(FoldStarted(self.fold.trigger, cut.before))
        self._report(stage)

    def _report(self, stage: str) -> None:
        self.session.publish(FoldProgress(stage))
