"""Compaction as pure steps over a list of events: plan a fold, build its checkpoint, project a history through it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct

from foldline.runtime.errors import SummaryRejected
from foldline.runtime.ledger.extract import extend_ledger
from foldline.runtime.ledger.share import ledger_beside, ledger_share
from foldline.runtime.log.chain import digest_of
from foldline.runtime.log.checkpoint import Coverage, HistoryCompactCheckpoint, NativeState
from foldline.runtime.log.content import clean
from foldline.runtime.log.events import Event, Message, UserMessage
from foldline.runtime.log.ledger import Ledger
from foldline.runtime.sizing.size import estimate_next_request_tokens
from foldline.runtime.view.render import show_checkpoint

from .cut import FRAME_TOKENS
from .prefix import select_safe_compaction_prefix
from .summarizer import Span, Summarizer, summarize_span

Phase = Literal["standalone", "pre_turn", "mid_turn"]


class Projection(Struct, frozen=True):
    """If the checkpoint does not belong to the history, `events` is that history unchanged and `reason` says why."""

    events: list[Event]
    reason: Literal["coverage_miss", "source_hash_mismatch"] | None = None


class CompactionPlan(Struct, frozen=True):
    """`events` is what to send: the projection, or after `fail_open` the history as it stood."""

    decision: Literal["compacted", "fail_open"]
    events: list[Event]
    tokens_before: int
    tokens_after: int
    checkpoint: HistoryCompactCheckpoint | None = None
    reason: str | None = None
    detail: str = ""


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
    """A checkpoint for `covered`, which starts at a history's first event. `carried` counts events from 1.

    Raises `ValueError` if the events are no safe prefix, or if there is nothing to stand in for them.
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
    identity = repr((covered.source_digest, previous_id, summary, native, ledger_text))
    return HistoryCompactCheckpoint(
        checkpoint_id=checkpoint_id or f"cp_{hashlib.sha256(identity.encode()).hexdigest()[:20]}",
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


def apply_history_compact(events: Sequence[Event], checkpoint: HistoryCompactCheckpoint | None) -> Projection:
    """The checkpoint as a message, the messages that it carries, then the tail. The digest is recomputed."""
    if checkpoint is None:
        return Projection(list(events))
    boundary = checkpoint.coverage.boundary
    if not 0 < boundary <= len(events):
        return Projection(list(events), "coverage_miss")
    if digest_of(events[:boundary]).hex() != checkpoint.source_digest:
        return Projection(list(events), "source_hash_mismatch")
    carried = [event for seq in checkpoint.carried if isinstance(event := events[seq - 1], Message)]
    return Projection([show_checkpoint(checkpoint), *carried, *events[boundary:]])


def author_of(summarize: object) -> str:
    return str(getattr(summarize, "name", None) or getattr(summarize, "__name__", type(summarize).__name__))


async def plan_history_compaction(
    events: Sequence[Event],
    *,
    summarize: Summarizer,
    phase: Phase = "standalone",
    head_anchor: Event | int | None = None,
    reserve_tail_events: int | None = None,
    is_pinned: Callable[[Event], bool] | None = None,
    previous: HistoryCompactCheckpoint | None = None,
    focus: str | None = None,
    token_budget: int = 3000,
    checkpoint_id: str | None = None,
) -> CompactionPlan:
    """Fold as much of a whole history as is safe, rolling `previous` forward. A summarizer's failure is not raised.

    `head_anchor` is the current turn's request, or its index. `pre_turn` folds only what precedes it. `mid_turn` folds
    it too and repeats it after the checkpoint. Both keep the last event, unless `reserve_tail_events` says otherwise.
    """
    if phase not in ("standalone", "pre_turn", "mid_turn"):
        raise ValueError(f"The phase is standalone, pre_turn or mid_turn, not {phase!r}.")
    standing = apply_history_compact(events, previous)
    previous = None if standing.reason else previous
    before = estimate_next_request_tokens(standing.events, use_usage=False)

    def fail_open(reason: str, detail: str = "") -> CompactionPlan:
        return CompactionPlan("fail_open", standing.events, before, before, None, reason, detail)

    anchor = _index_of(head_anchor, events)
    reserve = int(phase != "standalone") if reserve_tail_events is None else reserve_tail_events
    if phase != "standalone" and anchor is None:
        return fail_open("no_safe_completed_span", "head_anchor is not a user message among the events")
    if phase == "pre_turn":
        reserve = max(reserve, len(events) - (anchor or 0))
    count = select_safe_compaction_prefix(events, reserve_tail_events=reserve, is_pinned=is_pinned) or 0
    carried = [anchor + 1] if phase == "mid_turn" and anchor is not None else []
    folded = previous.coverage.boundary if previous else 0
    if count <= folded or (carried and count < max(carried[0], 2)):
        return fail_open("no_safe_completed_span")

    ledger = extend_ledger(previous.ledger if previous else None, events[folded:count], token_budget)
    spare = before - estimate_next_request_tokens(
        [*(events[seq - 1] for seq in carried), *events[count:]], use_usage=False
    )
    room = min(token_budget, spare // 2)
    share = ledger_share(summarize, room)
    span = Span(
        events=[
            event for event in events[previous.summarized if previous else 0 : count] if isinstance(event, Message)
        ],
        token_budget=room - share,
        previous_summary=previous.summary or None if previous else None,
        focus=focus,
        ledger=ledger,
    )
    try:
        summary = await summarize_span(span, summarize)
    except SummaryRejected as failure:
        return fail_open(failure.reason, str(failure))
    checkpoint = build_history_compact_checkpoint(
        events[:count],
        summary,
        previous=previous,
        carried=carried,
        ledger=ledger,
        ledger_text=ledger_beside(summary, ledger, share, spare - FRAME_TOKENS, room),
        author=author_of(summarize),
        checkpoint_id=checkpoint_id,
    )
    projected = apply_history_compact(events, checkpoint).events
    after = estimate_next_request_tokens(projected, use_usage=False)
    return CompactionPlan("compacted", projected, before, after, checkpoint) if after < before else fail_open("no_gain")


def _index_of(anchor: Event | int | None, events: Sequence[Event]) -> int | None:
    if not isinstance(anchor, int):
        places = range(len(events) - 1, -1, -1)
        anchor = next(
            (at for at in places if events[at] is anchor), next((at for at in places if events[at] == anchor), -1)
        )
    return anchor if 0 <= anchor < len(events) and isinstance(events[anchor], UserMessage) else None
