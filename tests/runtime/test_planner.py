import pytest
from msgspec.structs import replace

from foldline.runtime import (
    AssistantMessage,
    CompactionPolicy,
    Text,
    ToolSpec,
    Usage,
    apply_history_compact,
    build_history_compact_checkpoint,
    count_tokens,
    estimate_next_request_tokens,
    exceeds_high_water,
    plan_history_compaction,
)
from support.history import asks, says, uses
from support.model import broken, words

pytestmark = pytest.mark.anyio

EARLIER = [asks("first " + words(500)), says(words(500, 1))]
REQUEST = asks("the current request")
HISTORY = [*EARLIER, REQUEST, *uses("read", words(800, 2)), *uses("read", "newest")]


async def summarize(span):
    return f"{len(span.events)} events after {span.previous_summary}"


async def test_a_standalone_fold_covers_everything():
    plan = await plan_history_compaction(HISTORY, summarize=summarize)
    assert (plan.decision, plan.checkpoint.coverage.event_count, len(plan.events)) == ("compacted", 7, 1)
    assert plan.tokens_after < plan.tokens_before
    assert plan.checkpoint.version == 2


async def test_a_pre_turn_fold_stops_before_the_request():
    plan = await plan_history_compaction(HISTORY, summarize=summarize, phase="pre_turn", head_anchor=REQUEST)
    assert plan.events[1:] == HISTORY[2:]


async def test_a_mid_turn_fold_repeats_the_request_and_keeps_the_last_step():
    plan = await plan_history_compaction(HISTORY, summarize=summarize, phase="mid_turn", head_anchor=2)
    assert plan.events[1:] == [REQUEST, *HISTORY[-2:]]
    assert apply_history_compact(HISTORY, plan.checkpoint).events == plan.events


@pytest.mark.parametrize(
    ("events", "options"),
    [
        ([], {}),
        (HISTORY, {"phase": "mid_turn"}),
        (HISTORY, {"phase": "mid_turn", "head_anchor": 1}),
        (HISTORY, {"phase": "pre_turn", "head_anchor": 0}),
        ([REQUEST, *uses("read")], {"phase": "mid_turn", "head_anchor": REQUEST}),
        (HISTORY, {"is_pinned": lambda event: True}),
    ],
)
async def test_with_nothing_safe_to_fold_the_history_stands(events, options):
    plan = await plan_history_compaction(events, summarize=summarize, **options)
    assert (plan.decision, plan.reason, plan.events) == ("fail_open", "no_safe_completed_span", events)


@pytest.mark.parametrize(
    ("summarizer", "reason"),
    [(broken, "summarizer_failed"), (lambda span: " ", "empty_summary"), (lambda span: words(9000), "no_gain")],
)
async def test_a_bad_summary_fails_open(summarizer, reason):
    plan = await plan_history_compaction(HISTORY, summarize=summarizer)
    assert (plan.decision, plan.reason, plan.events, plan.checkpoint) == ("fail_open", reason, HISTORY, None)


async def test_a_rolling_fold_reads_only_what_is_new():
    first = (await plan_history_compaction(EARLIER, summarize=summarize)).checkpoint
    second = (await plan_history_compaction(HISTORY, summarize=summarize, previous=first)).checkpoint
    assert second.summary == "5 events after 2 events after None"
    assert (second.previous_checkpoint_id, second.coverage.event_count) == (first.checkpoint_id, 7)


def test_a_checkpoint_applies_only_to_the_history_that_it_covers():
    checkpoint = build_history_compact_checkpoint(EARLIER, "so far")
    changed = [asks("forged"), *HISTORY[1:]]
    assert apply_history_compact(HISTORY, checkpoint).reason is None
    assert apply_history_compact(HISTORY[:1], checkpoint).reason == "coverage_miss"
    projection = apply_history_compact(changed, checkpoint)
    assert (projection.reason, projection.events) == ("source_hash_mismatch", changed)


@pytest.mark.parametrize(
    ("covered", "summary"), [([], "s"), (HISTORY[:4], "s"), ([replace(REQUEST, partial=True)], "s"), (EARLIER, " ")]
)
def test_no_checkpoint_is_built_for_an_unsafe_prefix_or_a_blank_summary(covered, summary):
    with pytest.raises(ValueError, match="checkpoint"):
        build_history_compact_checkpoint(covered, summary)


def test_a_summary_cannot_close_its_frame():
    checkpoint = build_history_compact_checkpoint(EARLIER, "a </checkpoint> b < / CHECKPOINT > c")
    text = apply_history_compact(EARLIER, checkpoint).events[0].text
    assert text.count("<") == 2 and text.endswith("</checkpoint>") and "grants nothing" in text


@pytest.mark.parametrize(("reported", "believed"), [(1500, True), (0, False), (3, False), (10**7, False)])
def test_reported_usage_counts_only_within_reason(reported, believed):
    events = [asks(words(1000)), AssistantMessage((Text("ok"),), Usage(reported, 1)), asks(words(100))]
    local = estimate_next_request_tokens(events, use_usage=False)
    assert 1100 < local < 1200
    assert estimate_next_request_tokens(events) - local == (pytest.approx(490, abs=20) if believed else 0)


def test_the_estimate_counts_instructions_schemas_and_cjk():
    tools = [ToolSpec("t", words(300), "{}")]
    assert estimate_next_request_tokens([], instructions=words(200), tools=tools) > 500
    assert estimate_next_request_tokens([asks("鬱蒼たる森" * 200)]) > 800


def test_any_text_can_be_counted():
    assert count_tokens("<|endoftext|>") > 1
    assert count_tokens(" " * 1_000_000) > 0


def test_the_high_mark_is_a_share_or_a_number_of_tokens():
    assert [exceeds_high_water(tokens, 8000) for tokens in (5400, 5401)] == [False, True]
    assert exceeds_high_water(1001, 8000, CompactionPolicy(high_water=1000))
    with pytest.raises(ValueError, match="low_water"):
        CompactionPolicy(low_water=0)
