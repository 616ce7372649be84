"""The planner, from a view to a decision."""

import pytest
from msgspec.structs import replace

from foldline.runtime import CompactionPolicy, Limits, build_history_compact_checkpoint
from foldline.runtime.compaction.budget import Budget
from foldline.runtime.compaction.plan import Occasion, Prune, Skip, Summarize, plan_fold
from foldline.runtime.view.view import View
from support.history import asks, numbered, says, uses
from support.model import words

BACKGROUND, URGENT, BY_HAND = Occasion("mid_turn"), Occasion("mid_turn", urgent=True), Occasion("manual")


def talk(turns):
    return [event for turn in range(turns) for event in (asks(words(500, turn)), says(words(500, turn)))]


def reading(files):
    return [asks("Read them."), *(event for seed in range(files) for event in uses("read", words(1000, seed)))]


def plan(events, occasion, checkpoint=None, **settings):
    policy, covered = CompactionPolicy(**settings), checkpoint.coverage.boundary if checkpoint else 0
    view = View(checkpoint, numbered(events)[covered:])
    return plan_fold(view, Budget.of(policy, Limits(16_000)), policy, occasion)


@pytest.mark.parametrize(
    ("events", "occasion", "reason"),
    [
        ([], BY_HAND, "empty_history"),
        ([asks("Hi"), says("Hello")], BY_HAND, "no_gain"),
        (talk(1), BACKGROUND, "no_safe_completed_span"),
        (talk(10), replace(BY_HAND, last=0), "no_safe_completed_span"),
    ],
)
def test_what_is_not_worth_folding_is_skipped(events, occasion, reason):
    assert plan(events, occasion) == Skip(reason)


def test_a_checkpoint_with_nothing_after_it_is_written_again_only_for_a_reason():
    checkpoint = build_history_compact_checkpoint(talk(10), words(2000))
    assert plan(talk(10), BY_HAND, checkpoint) == Skip("already_compacted")
    assert isinstance(plan(talk(10), replace(BY_HAND, focus="rivers"), checkpoint), Summarize)


def test_pruning_is_chosen_if_it_reaches_the_low_mark_unless_the_user_asked_for_a_summary():
    decision = plan(reading(10), BACKGROUND)
    assert isinstance(decision, Prune) and decision.event.tokens_after <= 4800 < decision.event.tokens_before
    assert isinstance(plan(reading(10), BY_HAND), Summarize)
    assert isinstance(plan(talk(6) + reading(4), BACKGROUND), Summarize)


@pytest.mark.parametrize(
    ("occasion", "settings", "boundary"),
    [(BACKGROUND, {}, 16), (BY_HAND, {}, 20), (BY_HAND, {"tail_tokens": 1100}, 18), (replace(URGENT, last=7), {}, 7)],
)
def test_the_cut_keeps_the_tail_that_applies(occasion, settings, boundary):
    assert plan(talk(10), occasion, **settings).cut.boundary == boundary


@pytest.mark.parametrize(
    ("turns", "occasion", "settings", "falls_back"),
    [
        (11, URGENT, {}, False),
        (13, URGENT, {}, True),
        (13, URGENT, {"fallback": False}, False),
        (5, Occasion("refusal", urgent=True), {}, True),
    ],
)
def test_the_ledger_may_stand_in_only_for_a_view_that_cannot_be_sent(turns, occasion, settings, falls_back):
    assert plan(talk(turns), occasion, **settings).falls_back == falls_back
