"""Builds a planned fold's checkpoint: around a summary, around a provider's own state, or from the ledger alone."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from functools import partial

from foldline.runtime.errors import SummaryRejected
from foldline.runtime.ledger.extract import extend_ledger
from foldline.runtime.ledger.render import render_ledger
from foldline.runtime.ledger.share import ledger_beside, ledger_share
from foldline.runtime.log.chain import digest_of
from foldline.runtime.log.checkpoint import Coverage, HistoryCompactCheckpoint, NativeState
from foldline.runtime.log.content import clean
from foldline.runtime.log.events import Event, Message
from foldline.runtime.log.ledger import Ledger
from foldline.runtime.sizing.size import size_of
from foldline.runtime.sizing.tokens import count_tokens
from foldline.runtime.view.render import show_checkpoint

from .cut import FRAME_TOKENS
from .plan import Summarize
from .prefix import select_safe_compaction_prefix
from .summarizer import Span

LEDGER_AUTHOR = "extractive"  # The author of a checkpoint that no model wrote.

_MOST_CHARACTERS_PER_TOKEN = 32  # A summary that is too long even at this rate is not worth tokenizing.


class Draft:
    """A checkpoint that lacks only its summary. Making one rolls the ledger forward, which can take a while.

    `messages` are those that the fold covers and the previous checkpoint does not.
    """

    def __init__(
        self, plan: Summarize, coverage: Coverage, messages: Sequence[Message], checkpoint_id: str | None = None
    ) -> None:
        self.plan, self.messages = plan, messages
        self.ledger = extend_ledger(plan.previous.ledger if plan.previous else None, messages, plan.cut.room)
        self._build = partial(
            build_history_compact_checkpoint,
            coverage,
            previous=plan.previous,
            ledger=self.ledger,
            checkpoint_id=checkpoint_id,
        )

    def span_for(self, summarize: object, earlier: Sequence[Message] = (), omitted: int = 0) -> Span:
        """What `summarize` is given. `earlier` are messages that the previous checkpoint covers with no summary."""
        plan, cut = self.plan, self.plan.cut
        return Span(
            events=[*earlier, *self.messages],
            token_budget=max(cut.room - ledger_share(summarize, cut.room), 1),
            previous_summary=(plan.previous.summary or None) if plan.previous else None,
            focus=plan.occasion.focus,
            ledger=self.ledger,
            omitted=omitted,
            request=plan.request,
            request_tokens=cut.shown_tokens,
            origin=plan.origin,
            context_window=plan.budget.window,
        )

    def with_summary(self, summary: str, summarize: object) -> HistoryCompactCheckpoint:
        """Raises `SummaryRejected` if the request would not shrink enough."""
        plan, cut = self.plan, self.plan.cut
        if len(summary) > plan.limit * _MOST_CHARACTERS_PER_TOKEN:
            raise SummaryRejected(f"it has {len(summary):,} characters", "summary_too_long")
        spare = plan.limit - cut.kept - FRAME_TOKENS
        text = ledger_beside(summary, self.ledger, ledger_share(summarize, cut.room), spare, cut.room)
        return self._if_it_fits(self._build(summary, ledger_text=text, author=author_of(summarize)))

    def with_native(self, state: NativeState) -> HistoryCompactCheckpoint:
        """Raises `SummaryRejected` if the request would not shrink enough."""
        plan, cut = self.plan, self.plan.cut
        spare = plan.limit - cut.kept - FRAME_TOKENS - state.tokens
        text = render_ledger(self.ledger, min(ledger_share(None, cut.room), spare))
        return self._if_it_fits(self._build(native=state, ledger_text=text, author=f"native:{plan.origin}"))

    def degraded(self) -> HistoryCompactCheckpoint | None:
        """The last resort: the ledger, beside the previous summary if that leaves it a quarter of the room."""
        previous, room = self.plan.previous, self.plan.cut.room
        summary = previous.summary if previous and count_tokens(previous.summary) <= room * 3 // 4 else ""
        text = render_ledger(self.ledger, room - count_tokens(summary))
        checkpoint = self._build(summary, ledger_text=text, author=LEDGER_AUTHOR, degraded=True)
        return checkpoint if self.tokens_after(checkpoint) <= self.plan.limit else None

    def tokens_after(self, checkpoint: HistoryCompactCheckpoint) -> int:
        """The size of the request that shows `checkpoint`."""
        native = checkpoint.native.tokens if checkpoint.native else 0
        return self.plan.cut.kept + size_of(show_checkpoint(checkpoint)).tokens() + native

    def _if_it_fits(self, checkpoint: HistoryCompactCheckpoint) -> HistoryCompactCheckpoint:
        if (after := self.tokens_after(checkpoint)) > self.plan.limit:
            reason = "no_gain" if after >= self.plan.cut.before else "summary_too_long"
            raise SummaryRejected(f"it leaves {after:,} tokens", reason)
        return checkpoint


def author_of(summarize: object) -> str:
    return str(getattr(summarize, "name", None) or getattr(summarize, "__name__", type(summarize).__name__))


def build_history_compact_checkpoint(
    covered: Sequence[Event] | Coverage,
    summary: str = "",
    *,
    native: NativeState | None = None,
    previous: HistoryCompactCheckpoint | None = None,
    carried: Sequence[int] = (),
    ledger: Ledger | None = None,
    ledger_text: str = "",
    degraded: bool = False,
    author: str = "",
    checkpoint_id: str | None = None,
) -> HistoryCompactCheckpoint:
    """Make a checkpoint around a summary that you already have.

    Args:
        covered: The events that it stands in for, from the history's first, or their `Coverage`.
        summary: What the model is shown in their place.
        native: A provider's own compaction, in place of a summary.
        previous: The checkpoint that this one rolls forward.
        carried: The places, counting from 1, of covered messages that are still shown after it.
        ledger: The ledger of all the covered events.
        ledger_text: The part of the ledger that is shown.
        degraded: The summary is missing, or is an older one.
        author: Who wrote the summary.
        checkpoint_id: Its id. By default one is derived from its content.

    Returns:
        The checkpoint, with its coverage, digest and lineage.

    Raises:
        ValueError: The events are no safe prefix, or there is nothing to stand in for them.
    """
    if not isinstance(covered, Coverage):
        if select_safe_compaction_prefix(covered) != len(covered):
            raise ValueError("A checkpoint must cover at least one event, no partial one, and no call that is open.")
        covered = Coverage(len(covered), digest_of(covered).hex())
    if not (summary.strip() or native or degraded) or (summary and native):
        raise ValueError("A checkpoint needs either a summary or a provider's native state.")
    if not all(0 < seq <= covered.boundary for seq in carried):
        raise ValueError(f"A checkpoint can carry only events from 1 to {covered.boundary}.")
    previous_id = previous.checkpoint_id if previous else None
    return HistoryCompactCheckpoint(
        checkpoint_id=checkpoint_id or derived_id(covered.source_digest, previous_id, summary, native, ledger_text),
        coverage=covered,
        author=author,
        summary=clean(summary),
        native=native,
        ledger_text=ledger_text,
        ledger=ledger,
        previous_checkpoint_id=previous_id,
        carried=tuple(carried),
        degraded=degraded,
        stale_boundary=previous.summarized if degraded and previous and summary else 0,
    )


def derived_id(*content: object) -> str:
    return f"cp_{hashlib.sha256(repr(content).encode(errors='replace')).hexdigest()[:20]}"
