"""Compaction for a plain list of events, with no kernel and no store.

These functions build the same `View` as the kernel and ask the same planner. What the kernel would log beside the
history, a prune or a clipped result, goes into the checkpoint's `trimming`, so the caller's list never changes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from foldline.runtime.errors import SummaryRejected
from foldline.runtime.log.chain import GENESIS, digest_of
from foldline.runtime.log.checkpoint import Coverage, HistoryCompactCheckpoint, Trigger, Trimming
from foldline.runtime.log.content import ToolSpec
from foldline.runtime.log.events import (
    AgentConfigured,
    AssistantMessage,
    Event,
    Message,
    ResultsPruned,
    Rewound,
    ToolResult,
    UserMessage,
)
from foldline.runtime.log.normalize import pair_calls
from foldline.runtime.log.rewind import remaining_events
from foldline.runtime.log.state import as_carried
from foldline.runtime.provider import Limits
from foldline.runtime.sizing.size import estimate_next_request_tokens
from foldline.runtime.view.render import clip_length
from foldline.runtime.view.view import View

from .budget import DEFAULT_WINDOW, Budget
from .cut import floor_of
from .draft import Draft, derived_id
from .plan import Occasion, Prune, Skip, Summarize, plan_fold
from .policy import CompactionPolicy
from .summarizer import Summarizer, summarize_span

Phase = Literal["standalone", "pre_turn", "mid_turn"]

_USUAL_TOKEN_BUDGET = 3000  # The checkpoint's room when the window is not given.
_NOTHING_COVERED = Coverage(0, GENESIS.hex())


class Projection(Struct, frozen=True):
    """A history as the model should see it.

    Attributes:
        events: The messages to send.
        reason: Set if the checkpoint does not belong to the history. `events` is then that history, unchanged.
    """

    events: list[Event]
    reason: Literal["coverage_miss", "source_hash_mismatch"] | None = None


class CompactionPlan(Struct, frozen=True):
    """What came of `plan_history_compaction`.

    Attributes:
        decision: `compacted` if the view has become smaller, or else `fail_open`.
        events: The messages to send now.
        tokens_before: The size of the view before.
        tokens_after: The size of `events`.
        checkpoint: The checkpoint to keep, if the decision is `compacted`.
        reason: Why the fold failed, or `pruned`, `clipped` or `degraded` for one that has no new summary.
        detail: More about a failure, in words.
    """

    decision: Literal["compacted", "fail_open"]
    events: list[Event]
    tokens_before: int
    tokens_after: int
    checkpoint: HistoryCompactCheckpoint | None = None
    reason: str | None = None
    detail: str = ""


def apply_history_compact(events: Sequence[Event], checkpoint: HistoryCompactCheckpoint | None) -> Projection:
    """Project a history through a checkpoint.

    The result is the leading system messages, the checkpoint as a message, the messages that it carries, and then the
    tail. A call that was never answered gets an error result. Messages that need no change are the caller's own
    objects.

    Args:
        events: The whole history. The covered part is hashed, to check that the checkpoint belongs to it.
        checkpoint: The latest checkpoint, or `None` if there has been no fold.

    Returns:
        The messages to send.
    """
    if checkpoint and (mismatch := _mismatch(events, checkpoint)):
        return Projection(list(events), mismatch)
    return Projection(_History(events).project(checkpoint))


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
    token_budget: int | None = None,
    checkpoint_id: str | None = None,
    context_window: int | None = None,
    policy: CompactionPolicy | None = None,
    tools: Sequence[ToolSpec] = (),
) -> CompactionPlan:
    """Fold a history. A summarizer's failure is reported in the result, and is not raised.

    Cancellation cancels the summarizer, and changes nothing.

    Args:
        events: The whole history.
        summarize: Writes the summary.
        phase: `standalone` folds all that is safe. `pre_turn` folds only what precedes `head_anchor`. `mid_turn` may
            fold that too, and then repeats it after the checkpoint.
        head_anchor: The current turn's request, or its index.
        reserve_tail_events: How many of the last events are never folded. By default 1, or 0 for `standalone`.
        is_pinned: No fold goes past the first event for which this is true.
        previous: The latest checkpoint. One that does not belong to the history is ignored.
        focus: What the summary should give most room to.
        token_budget: The most that the checkpoint may take. By default it follows the window, or is 3,000.
        checkpoint_id: An id for the new checkpoint.
        context_window: The model's window. With it, a fold in a turn is the kernel's in every way: it keeps a tail,
            prunes if that is enough, and falls back to the ledger if the summarizer fails and the view cannot be sent.
            Without it, the fold covers all that it may.
        policy: The marks, the tail and a review, if not the default ones. Its deadline is not applied.
        tools: The tools that requests offer, since they take room too.

    Returns:
        The messages to send, and the checkpoint to keep.

    Raises:
        ValueError: The phase is unknown.
    """
    if phase not in ("standalone", "pre_turn", "mid_turn"):
        raise ValueError(f"The phase is standalone, pre_turn or mid_turn, not {phase!r}.")
    policy = policy or CompactionPolicy()
    previous = None if previous and _mismatch(events, previous) else previous
    anchor = None if phase == "standalone" else _index_of(head_anchor, events)
    history = _History(events, anchor, tuple(tools))
    standing = history.project(previous)
    before = estimate_next_request_tokens(standing, tools=tools, use_usage=False)
    if phase != "standalone" and anchor is None:
        problem = "head_anchor is not a user message among the events"
        return CompactionPlan("fail_open", standing, before, before, None, "no_safe_completed_span", problem)

    last = _last_foldable(events, phase, anchor, reserve_tail_events, is_pinned)
    trigger: Trigger = "manual" if phase == "standalone" or not context_window else phase
    budget = Budget.of(policy, Limits(context_window or DEFAULT_WINDOW))
    if not context_window:
        token_budget = min(token_budget or _USUAL_TOKEN_BUDGET, before // 2)
    may_cover_all = phase == "standalone" and last == len(events)  # Then no large result has to stay.
    clipped = previous if may_cover_all else history.with_clips(previous, budget if context_window else None, last)
    view = history.view(clipped)

    checkpoint, reason, detail = clipped, None, ""
    match plan := plan_fold(view, budget, policy, Occasion(trigger, trigger != "manual", focus, last)):
        case Skip():
            reason = "no_gain" if plan.reason == "no_gain" else "no_safe_completed_span"
        case Prune():
            checkpoint, reason = history.trimmed(clipped, pruned_through=plan.event.through), "pruned"
        case Summarize():
            plan = replace(plan, cut=replace(plan.cut, room=min(plan.cut.room, token_budget or plan.cut.room)))
            written, reason, detail = await _write(plan, history, summarize, policy, checkpoint_id)
            if written:
                carried = view.state.carried(plan.cut.boundary, with_kept_calls=plan.cut.keeps_calls)
                checkpoint = history.trimmed(replace(written, carried=carried, trimming=clipped and clipped.trimming))
    if checkpoint is previous:
        return CompactionPlan("fail_open", standing, before, before, None, reason, detail)
    projected = history.project(checkpoint)
    after = estimate_next_request_tokens(projected, tools=tools, use_usage=False)
    reason = "clipped" if checkpoint is clipped else reason
    return CompactionPlan("compacted", projected, before, after, checkpoint, reason, detail)


async def _write(
    plan: Summarize, history: _History, summarize: Summarizer, policy: CompactionPolicy, checkpoint_id: str | None
) -> tuple[HistoryCompactCheckpoint | None, str | None, str]:
    """The new checkpoint if there is one, and the plan's reason and detail."""
    previous, boundary = plan.previous, plan.cut.boundary
    folded, summarized = (previous.coverage.boundary, previous.summarized) if previous else (0, 0)
    coverage = Coverage(boundary, digest_of(history.given[:boundary]).hex())
    draft = Draft(plan, coverage, history.messages(folded, boundary), checkpoint_id)
    span = draft.span_for(summarize, history.messages(summarized, folded))
    try:
        # The summarizer is told of no request, since this function does not know what the provider has cached.
        summary = await summarize_span(replace(span, request=None), summarize, policy.review)
        return draft.with_summary(summary, summarize), None, ""
    except SummaryRejected as failure:
        fallback = draft.degraded() if plan.falls_back else None
        return fallback, "degraded" if fallback else failure.reason, str(failure)


class _History:
    """The caller's events, numbered and paired as those of a log are. `anchor` is the index of the current request."""

    def __init__(self, given: Sequence[Event], anchor: int | None = None, tools: tuple[ToolSpec, ...] = ()) -> None:
        self.given, self.tools = given, tools
        numbered = [_numbered(event, seq, is_anchor=seq - 1 == anchor) for seq, event in enumerate(given, 1)]
        remaining = [event for event in remaining_events(numbered) if not isinstance(event, Rewound)]
        self.events = list(pair_calls(remaining, leave_last_open=True))

    def messages(self, after: int, last: int) -> list[Message]:
        return [event for event in self.events if after < event.seq <= last and isinstance(event, Message)]

    def view(self, checkpoint: HistoryCompactCheckpoint | None) -> View:
        covers = checkpoint if checkpoint and checkpoint.coverage.boundary else None
        view = View(covers, keep_call_ids=True)
        if self.tools:
            view.apply(AgentConfigured("", "", "", self.tools, 0, (0, 0, 0)))
        for event in self._shown_events(checkpoint):
            view.apply(event)
        view.head = len(self.given)
        return view

    def _shown_events(self, checkpoint: HistoryCompactCheckpoint | None) -> Iterator[Event]:
        if not checkpoint:
            yield from self.events
            return
        boundary, trimming = checkpoint.coverage.boundary, checkpoint.trimming
        carried = {*checkpoint.carried, *range(1, min(_leading_system_messages(self.given), boundary) + 1)}
        clips = dict(trimming.clips) if trimming else {}
        tail = [event for event in self.events if event.seq > boundary]
        for event in [*as_carried([event for event in self.events if event.seq in carried]), *tail]:
            if trimming and event.seq > trimming.planned_at:
                yield _reset_for(trimming)
                trimming = None
            yield replace(event, clip=clips[event.seq]) if event.seq in clips else event
        if trimming:
            yield _reset_for(trimming)

    def project(self, checkpoint: HistoryCompactCheckpoint | None) -> list[Event]:
        view = self.view(checkpoint)
        system = [message.seq for message in view.state.system]
        shown = (self._as_given(message) for message in view.messages if message.seq not in system)
        return [*(self.given[seq - 1] for seq in system), *shown]

    def _as_given(self, shown: Message) -> Event:
        """The caller's own object, unless the view has had to change what it says."""
        if not shown.seq:
            return shown
        given = self.given[shown.seq - 1]
        if isinstance(given, Message) and type(given) is type(shown):
            same_call = getattr(given, "call_id", "") == getattr(shown, "call_id", "")
            if (given.parts == shown.parts and same_call) or getattr(given, "kind", "") == "system":
                return given
        return replace(shown, seq=given.seq, turn_id=given.turn_id)

    def trimmed(
        self, checkpoint: HistoryCompactCheckpoint | None, pruned_through: int = 0, clips: dict[int, int] | None = None
    ) -> HistoryCompactCheckpoint:
        """`checkpoint` with more trimming. With no checkpoint yet, one that covers nothing holds the trimming."""
        checkpoint = checkpoint or HistoryCompactCheckpoint(derived_id(len(self.given)), _NOTHING_COVERED, "")
        earlier = checkpoint.trimming or Trimming(0)
        still_shown = tuple(
            (seq, length)
            for seq, length in (dict(earlier.clips) | (clips or {})).items()
            if seq > checkpoint.coverage.boundary or seq in checkpoint.carried
        )
        trimming = Trimming(len(self.given), max(earlier.pruned_through, pruned_through), still_shown)
        return replace(checkpoint, trimming=trimming)

    def with_clips(
        self, checkpoint: HistoryCompactCheckpoint | None, budget: Budget | None, last: int
    ) -> HistoryCompactCheckpoint | None:
        """`checkpoint`, changed so that no result shows more than its share of the window."""
        view = self.view(checkpoint)
        calls_at: dict[int, int] = {}  # For each result, how many calls its reply made.
        calls = 1
        for message in view.messages:
            if isinstance(message, AssistantMessage):
                calls = len(message.calls)
            elif isinstance(message, ToolResult):
                calls_at[message.seq] = calls
        tokens_at = {message.seq: size.tokens() for message, size in zip(view.messages, view.sizes, strict=True)}
        least = 0
        if not budget:
            # All that is known of the window is that it held the request before the newest results.
            newest = [seq for seq in calls_at if seq > view.state.replied]
            if not newest or max(newest) <= last:
                return checkpoint
            held = max(view.total.tokens() - sum(tokens_at[seq] for seq in newest), _USUAL_TOKEN_BUDGET)
            budget, least = Budget.of(CompactionPolicy(), Limits(held)), held // 2 // len(newest)
            calls_at = {seq: calls_at[seq] for seq in newest}
        floor = floor_of(view, budget)
        clips = {}
        for seq, calls in calls_at.items():
            result, share = self.given[seq - 1], max(budget.result_share(floor, calls), least)
            # A result that is clipped already has its share, plus the tokens around any message.
            is_new = not (checkpoint and checkpoint.trimming and seq in dict(checkpoint.trimming.clips))
            if isinstance(result, ToolResult) and tokens_at[seq] > (share if is_new else share * 2):
                clips[seq] = clip_length(result.text, share)
        clips = {seq: length for seq, length in clips.items() if length}
        return self.trimmed(checkpoint, clips=clips) if clips else checkpoint


def _numbered(event: Event, seq: int, *, is_anchor: bool) -> Event:
    if event.seq == seq and event.at:
        return event  # It comes from a log.
    if isinstance(event, AssistantMessage):
        return replace(event, seq=seq, asked_at=seq - 1)
    return replace(event, seq=seq, turn_id="current" if is_anchor else "")


def _reset_for(trimming: Trimming) -> ResultsPruned:
    return ResultsPruned(trimming.pruned_through, "manual", 0, 0, arguments=True, seq=trimming.planned_at)


def _leading_system_messages(events: Sequence[Event]) -> int:
    others = (at for at, event in enumerate(events) if not (isinstance(event, UserMessage) and event.kind == "system"))
    return next(others, len(events))


def _mismatch(
    events: Sequence[Event], checkpoint: HistoryCompactCheckpoint
) -> Literal["coverage_miss", "source_hash_mismatch"] | None:
    boundary = checkpoint.coverage.boundary
    if not (0 if checkpoint.trimming else 1) <= boundary <= len(events):
        return "coverage_miss"
    clips = checkpoint.trimming.clips if checkpoint.trimming else ()
    if not all(seq <= len(events) and isinstance(events[seq - 1], ToolResult) for seq, _ in clips):
        return "coverage_miss"
    return "source_hash_mismatch" if digest_of(events[:boundary]).hex() != checkpoint.source_digest else None


def _last_foldable(
    events: Sequence[Event],
    phase: Phase,
    anchor: int | None,
    reserve: int | None,
    is_pinned: Callable[[Event], bool] | None,
) -> int:
    reserve = int(phase != "standalone") if reserve is None else max(reserve, 0)
    last = max(len(events) - reserve, 0)
    if phase == "pre_turn" and anchor is not None:
        last = min(last, anchor)
    for at, event in enumerate(events[:last]):
        if (isinstance(event, Message) and event.partial) or (is_pinned and is_pinned(event)):
            return at
    return last


def _index_of(anchor: Event | int | None, events: Sequence[Event]) -> int | None:
    if not isinstance(anchor, int):
        places = range(len(events) - 1, -1, -1)
        same = (at for at in places if events[at] is anchor)
        equal = (at for at in places if events[at] == anchor)
        anchor = next(same, next(equal, -1))
    return anchor if 0 <= anchor < len(events) and isinstance(events[anchor], UserMessage) else None
