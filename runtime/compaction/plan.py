"""The planner: decides what a fold does. The kernel, an attached loop and `plan_history_compaction` all ask it.

It takes the cheapest step that is enough:

    Skip        there is nothing to fold, or too little to gain
    Prune       markers in place of old results reach the low mark, so no model is needed
    Summarize   a checkpoint stands in for a prefix of the log; `draft.py` builds it
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from foldline.runtime.log.checkpoint import HistoryCompactCheckpoint, Trigger
from foldline.runtime.log.events import ResultsPruned
from foldline.runtime.provider import Request
from foldline.runtime.view.view import View

from .budget import Budget
from .cut import FRAME_TOKENS, Cut, choose_cut, pressure_on
from .policy import CompactionPolicy

_LEAST_GAIN = 16  # Tokens, for a fold that somebody is waiting for.


class Occasion(Struct, frozen=True, gc=False):
    """Why a fold is being planned."""

    trigger: Trigger
    urgent: bool = False  # A request is waiting for it.
    focus: str | None = None
    last: int | None = None  # The last event that it may cover.


class Skip(Struct, frozen=True, gc=False):
    reason: Literal["empty_history", "already_compacted", "no_safe_completed_span", "no_gain"]


class Prune(Struct, frozen=True, gc=False):
    event: ResultsPruned


class Summarize(Struct, frozen=True, kw_only=True):
    """All that a fold takes from the view, so that the session can move on while the summary is written."""

    occasion: Occasion
    cut: Cut
    budget: Budget
    previous: HistoryCompactCheckpoint | None
    request: Request | None  # The covered messages as the provider named `origin` has been seeing them.
    origin: str
    limit: int  # The most that the request may come to afterwards.
    falls_back: bool  # The view cannot be sent, so if no summary can be had, the ledger stands in alone.


Plan = Skip | Prune | Summarize


def plan_fold(view: View, budget: Budget, policy: CompactionPolicy, occasion: Occasion) -> Plan:
    """What to do about `view`. This tokenizes whatever in the view has not been counted."""
    if not view.messages:
        return Skip("empty_history")
    by_hand, refused = occasion.trigger == "manual", occasion.trigger == "refusal"
    load, marks = pressure_on(view, budget)
    unsendable = load > max(budget.usable, marks.high)
    if refused:
        budget = budget.below(load)

    tail = 0 if by_hand and policy.tail_tokens is None else budget.tail
    cut = choose_cut(view, budget, tail, occasion.last)
    if by_hand and tail and not (cut.new_messages and cut.room):
        cut = choose_cut(view, budget, 0, occasion.last)  # The user asked for a fold, so the tail gives way.
    if skip := _reason_to_skip(view, cut, occasion, unsendable):
        return skip

    previous = view.checkpoint
    native_refused = refused and previous is not None and previous.native is not None
    if cut.after_pruning is not None and not (by_hand or native_refused):
        sizes, stubs = (cut.before, cut.after_pruning), view.stubs(cut.boundary)
        return Prune(ResultsPruned(cut.boundary, occasion.trigger, *sizes, arguments=True, stubs=stubs))

    # To replace a checkpoint that is of no use, the request need only fit. Any other fold must make it shrink.
    degraded = previous is not None and previous.degraded
    replaces = native_refused or (degraded and not occasion.urgent)
    cached = replace(view.request(), messages=view.messages[: cut.shown], memo={})
    return Summarize(
        occasion=occasion,
        cut=cut,
        budget=budget,
        previous=previous,
        request=cached if cut.shown and not degraded else None,
        origin=view.origin,
        limit=max(cut.limit, cut.soft) if replaces else cut.limit,
        falls_back=policy.fallback and (unsendable or refused),
    )


def _reason_to_skip(view: View, cut: Cut, occasion: Occasion, unsendable: bool) -> Skip | None:
    previous, by_hand = view.checkpoint, occasion.trigger == "manual"
    if not cut.new_messages:
        # With nothing new, all that can be done is to write the last checkpoint again: shorter, or better.
        if not previous:
            return Skip("no_safe_completed_span")
        can_improve = occasion.focus or unsendable or previous.degraded
        if not (occasion.urgent or (by_hand and can_improve)):
            return Skip("no_safe_completed_span" if view.state.calls else "already_compacted")
    # A fold in the background must save half as much again as its checkpoint may take, or the next would soon follow.
    worthwhile = _LEAST_GAIN if occasion.urgent or by_hand else (cut.room + FRAME_TOKENS) * 3 // 2
    return Skip("no_gain") if cut.after_pruning is None and cut.gain < worthwhile else None
