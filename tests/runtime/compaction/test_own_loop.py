import re

import msgspec
import pytest
from msgspec.structs import replace

from foldline.kernel import ExtractiveSummarizer
from foldline.runtime import (
    AssistantMessage,
    CompactionPolicy,
    HistoryCompactCheckpoint,
    Text,
    ToolSpec,
    Usage,
    apply_history_compact,
    build_history_compact_checkpoint,
    count_tokens,
    estimate_next_request_tokens,
    exceeds_high_water,
    from_chat,
    plan_history_compaction,
    to_chat,
)
from support.history import asks, says, uses
from support.model import broken, words

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"  # The functions start no task, so the event loop makes no difference.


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


SYSTEM = [{"role": "system", "content": "Answer in French."}, {"role": "developer", "content": "Never guess."}]


async def own_loop(window, turns, result_tokens=0, **options):
    """Follows the documented loop, and yields each request."""
    log, checkpoint = from_chat(SYSTEM), None
    for number in range(turns):
        request = asks(f"Request {number}.")
        for step in [request], uses("read", words(result_tokens or 200, number)):
            log += step
            view = apply_history_compact(log, checkpoint).events
            if exceeds_high_water(estimate_next_request_tokens(view), window):
                phase = "pre_turn" if step == [request] else "mid_turn"
                plan = await plan_history_compaction(
                    log, phase=phase, head_anchor=request, previous=checkpoint, **options
                )
                view, checkpoint = plan.events, plan.checkpoint or checkpoint
                checkpoint = msgspec.json.decode(msgspec.json.encode(checkpoint), type=HistoryCompactCheckpoint)
                assert apply_history_compact(log, checkpoint).events == view
            assert request in view and estimate_next_request_tokens(view) < window
            yield view, checkpoint
        log += [says(words(150, number))]


@pytest.mark.parametrize("told", [{}, {"context_window": 4000}], ids=["no window", "window"])
@pytest.mark.parametrize("result_tokens", [0, 6000])
async def test_an_own_loop_keeps_its_system_messages_and_its_ledgers_order_and_fits(told, result_tokens):
    folds = set()
    async for view, checkpoint in own_loop(4000, 40, result_tokens, summarize=ExtractiveSummarizer(), **told):
        assert to_chat(view)[:2] == SYSTEM
        folds.add(checkpoint and checkpoint.coverage.boundary)
    numbered = [(int(seq), int(n)) for seq, n in re.findall(r"#(\d+) Request (\d+)\.", checkpoint.summary)]
    assert len(folds) >= 4 and len(numbered) >= 10
    assert numbered == sorted(numbered) and all(seq == 3 + 4 * number for seq, number in numbered)


async def test_with_a_window_old_results_are_pruned_and_a_failing_summarizer_strands_nothing():
    checkpoints = [
        checkpoint async for _, checkpoint in own_loop(16_000, 70, 1500, summarize=broken, context_window=16_000)
    ]
    assert any(each and each.trimming.pruned_through and not each.coverage.boundary for each in checkpoints)
    assert checkpoints[-1].degraded


async def test_a_call_that_was_never_answered_is_closed_and_does_not_block_a_fold():
    history = [asks("Go"), uses("read")[0], *EARLIER, REQUEST]
    assert "outcome unknown" in to_chat(apply_history_compact(history, None).events)[2]["content"]
    plan = await plan_history_compaction(history, summarize=summarize, phase="pre_turn", head_anchor=REQUEST)
    assert plan.events[1:] == [REQUEST]


def test_a_checkpoint_made_by_hand_keeps_the_system_message_too():
    history = from_chat(SYSTEM) + EARLIER
    view = apply_history_compact(history, build_history_compact_checkpoint(history, "So far.")).events
    assert to_chat(view)[:2] == SYSTEM and len(view) == 3
