"""Writes the checkpoint for a frozen prefix: natively, with a summarizer, or as a last resort from the ledger alone."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from anyio import to_thread
from msgspec import Struct
from msgspec.structs import replace

from foldline.kernel.history.reader import PAGE
from foldline.kernel.session.messages import Fold
from foldline.kernel.user_code import contained
from foldline.runtime.compaction.budget import Budget
from foldline.runtime.compaction.cut import FRAME_TOKENS, Cut
from foldline.runtime.compaction.planner import author_of, build_history_compact_checkpoint
from foldline.runtime.compaction.summarizer import Span, awaited, summarize_span
from foldline.runtime.errors import SummaryRejected
from foldline.runtime.ledger.extract import extend_ledger
from foldline.runtime.ledger.render import render_ledger
from foldline.runtime.ledger.share import ledger_beside, ledger_share
from foldline.runtime.log.checkpoint import Coverage, HistoryCompactCheckpoint
from foldline.runtime.log.events import Message, ToolResult
from foldline.runtime.log.ledger import Ledger
from foldline.runtime.provider import CompactingProvider, Request, model_name
from foldline.runtime.sizing.size import size_of
from foldline.runtime.sizing.tokens import count_tokens
from foldline.runtime.updates import FoldProgress
from foldline.runtime.view.render import show_checkpoint

from .summarizers import ExtractiveSummarizer

_REBUILD_WINDOWS = 6  # How much a rebuild reads at most.
_REBUILD_CLIP = 2000  # Characters of each result that it reads.


class Frozen(Struct, frozen=True, kw_only=True):
    """All that a fold takes from the view, so that the session can move on."""

    cut: Cut
    budget: Budget
    previous: HistoryCompactCheckpoint | None
    request: Request | None  # The covered messages as the provider named `origin` has been seeing them.
    origin: str
    limit: int  # The most that the request may come to afterwards.
    unsendable: bool
    native_refused: bool

    def size_with(self, checkpoint: HistoryCompactCheckpoint) -> int:
        native = checkpoint.native.tokens if checkpoint.native else 0
        return self.cut.kept + size_of(show_checkpoint(checkpoint)).tokens() + native


class Draft:
    """`events` are the newly covered messages, and `ledger` is rolled forward over them."""

    def __init__(self, fold: Fold, frozen: Frozen, coverage: Coverage, events: list[Message], ledger: Ledger) -> None:
        self.fold, self.frozen, self.events, self.ledger = fold, frozen, events, ledger
        self._build = partial(
            build_history_compact_checkpoint,
            coverage,
            previous=frozen.previous,
            ledger=ledger,
            checkpoint_id=fold.checkpoint_id,
        )

    @classmethod
    async def read(cls, fold: Fold, frozen: Frozen) -> Draft:
        log, previous, boundary = fold.session.log, frozen.previous, frozen.cut.boundary
        coverage = Coverage(boundary, (await log.head_at(boundary)).digest.hex())
        events = await log.read(previous.coverage.boundary + 1 if previous else 1, boundary)
        messages = [event for event in events if isinstance(event, Message)]
        roll = partial(extend_ledger, previous.ledger if previous else None, messages, frozen.cut.room)
        return cls(fold, frozen, coverage, messages, await to_thread.run_sync(roll))

    async def write(self) -> HistoryCompactCheckpoint:
        """Every failure is raised as `SummaryRejected`."""
        deadline = self.fold.policy.deadline
        with anyio.move_on_after(deadline):
            return await self._native() or await self._summarized()
        raise SummaryRejected(f"{deadline:g} s", "deadline")

    def degraded(self) -> HistoryCompactCheckpoint:
        self._report("falling back to the ledger")
        previous, room = self.frozen.previous, self.frozen.cut.room
        summary = previous.summary if previous and count_tokens(previous.summary) <= room * 3 // 4 else ""
        text = render_ledger(self.ledger, room - count_tokens(summary))
        return self._build(summary, ledger_text=text, author=ExtractiveSummarizer.name, degraded=True)

    async def _native(self) -> HistoryCompactCheckpoint | None:
        """The provider's own compaction, or `None` if that is not wanted or does not work."""
        fold, frozen, cut = self.fold, self.frozen, self.frozen.cut
        if not (fold.setup and fold.policy.native) or fold.summarize or fold.trigger == "refusal":
            return None
        provider = fold.setup.agent.provider
        if not (isinstance(provider, CompactingProvider) and provider.name == frozen.origin and frozen.request):
            return None
        if cut.shown_tokens > frozen.budget.usable:
            return None
        self._report("compacting natively")
        with suppress(Exception), anyio.move_on_after(fold.policy.deadline / 2):
            state, usage = await provider.compact(frozen.request, fold.focus)
            fold.spent.append((model_name(provider), usage))
            text = render_ledger(self.ledger, min(ledger_share(None, cut.room), frozen.limit - cut.kept - state.tokens))
            checkpoint = self._build(native=state, ledger_text=text, author=f"native:{provider.name}")
            if frozen.size_with(checkpoint) <= frozen.limit:
                return checkpoint
        self._report("native compaction failed")
        return None

    async def _summarized(self) -> HistoryCompactCheckpoint:
        fold, frozen, cut = self.fold, self.frozen, self.frozen.cut
        summarize = fold.summarize or (fold.setup.agent.summarize if fold.setup else ExtractiveSummarizer())
        share, review = ledger_share(summarize, cut.room), fold.policy.review
        earlier, omitted = await self._unsummarized()
        span = Span(
            events=[*earlier, *self.events],
            token_budget=max(cut.room - share, 1),
            previous_summary=(frozen.previous.summary or None) if frozen.previous else None,
            focus=fold.focus,
            ledger=self.ledger,
            omitted=omitted,
            request=frozen.request,
            request_tokens=cut.shown_tokens,
            origin=frozen.origin,
            context_window=frozen.budget.window,
            report=self._report,
            spent=fold.spent,
        )
        summary = await summarize_span(span, _guarded(summarize), _guarded(review) if review else None)
        if len(summary) > frozen.limit * 32:
            raise SummaryRejected(f"it has {len(summary):,} characters", "summary_too_long")
        text = ledger_beside(summary, self.ledger, share, frozen.limit - cut.kept - FRAME_TOKENS, cut.room)
        checkpoint = self._build(summary, ledger_text=text, author=author_of(summarize))
        if (after := frozen.size_with(checkpoint)) > frozen.limit:
            reason = "no_gain" if after >= cut.before else "summary_too_long"
            raise SummaryRejected(f"it leaves {after:,} tokens", reason)
        return checkpoint

    async def _unsummarized(self) -> tuple[list[Message], int]:
        """The newest messages that the last checkpoint covers and its summary does not, and how many events remain."""
        if not (previous := self.frozen.previous):
            return [], 0
        found: list[Message] = []
        characters = _REBUILD_WINDOWS * self.frozen.budget.usable * 2
        for last in range(previous.coverage.boundary, previous.summarized, -PAGE):
            for event in reversed(await self.fold.session.log.read(max(last - PAGE, previous.summarized) + 1, last)):
                if isinstance(event, ToolResult) and len(event.text) > _REBUILD_CLIP:
                    event = replace(event, clip=_REBUILD_CLIP)
                if isinstance(event, Message):
                    characters -= getattr(event, "clip", 0) or size_of(event).bound
                    if characters < 0:
                        return found[::-1], event.seq - previous.summarized
                    found.append(event)
        return found[::-1], 0

    def _report(self, stage: str) -> None:
        self.fold.session.publish(FoldProgress(stage))


def _guarded(users: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    async def call(*arguments: object) -> Any:
        with contained():
            return await awaited(users(*arguments))

    return call
