"""How summaries are asked for, and all the ways in which they fail."""

import asyncio
import re

import pytest

from foldline.kernel import ContextBudgetExhausted, ModelSummarizer, SessionBusy, SummaryRejected
from foldline.runtime import (
    AssistantMessage,
    CheckpointRecorded,
    CompactionFailed,
    CompactionPolicy,
    ProviderError,
    Text,
    Thinking,
)
from support.model import SUMMARY, Gate, Model, broken, call, chatter, idle, kernel_for, logged, read, shown, words
from support.promises import extends

pytestmark = pytest.mark.anyio

CUT_OFF = AssistantMessage((Text(SUMMARY),), finish="length")


def in_turn(*replies):
    remaining = iter(replies)
    return lambda request: next(remaining)


async def fold(model, turns=20, **options):
    async with kernel_for(model, **options) as kernel:
        await kernel.import_messages("s", chatter(turns))
        outcome = await kernel.compact_session("s")
        return outcome, await kernel.read_context("s"), await logged(kernel, CompactionFailed)


async def test_the_request_for_a_summary_extends_the_sessions_own():
    async with kernel_for(model := Model(), read, instructions="Be brief.") as kernel:
        await kernel.process_turn("s", words(2000))
        await kernel.compact_session("s")
    assert extends(model.summaries[0], model.asked[0])


async def test_calls_in_a_summary_never_run_and_the_model_is_asked_again_without_tools():
    def erase():
        raise AssertionError

    model = Model(summary=lambda request: call("erase") if request.tools else SUMMARY)
    async with kernel_for(model, erase) as kernel:
        await kernel.process_turn("s", words(2000))
        assert (await kernel.compact_session("s")).kind == "compacted"
        assert len(await kernel.export_messages("s")) == 2


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ("", "empty_summary"),
        ("Sure, here is what happened.", "malformed_summary"),
        ("## Goal\n## Progress\n## Next Steps\n## Critical Context", "malformed_summary"),
        (f"{SUMMARY}\nThe files are:", "malformed_summary"),
        (f"{SUMMARY}\n````\ncode\n```", "malformed_summary"),
        (CUT_OFF, "output_length"),
    ],
)
async def test_a_bad_summary_gets_one_repair(bad, reason):
    outcome, context, _ = await fold(model := Model(summary=in_turn(bad, SUMMARY)))
    assert outcome.kind == "compacted" and context.checkpoint.summary == SUMMARY
    assert "refused because" in shown(model.summaries[1])

    outcome, context, failures = await fold(model := Model(summary=bad))
    assert (outcome.kind, outcome.reason, len(model.summaries)) == ("failed", reason, 2)
    assert context.checkpoint is None and len(context.messages) == 40
    assert [(event.type, event.reason) for event in failures] == [("context_compaction_failed_open", reason)]


async def test_a_summary_in_another_form_is_taken_at_once_and_stored_in_ours():
    written = f"Here it is:\n```markdown\n{SUMMARY.replace('## ', '### ')}\n```\nThat is the form."
    _, context, _ = await fold(model := Model(summary=written))
    assert (context.checkpoint.summary, len(model.summaries)) == (SUMMARY, 1)


async def test_a_summary_that_was_cut_off_is_given_more_room():
    await fold(model := Model(summary=in_turn(CUT_OFF, SUMMARY)))
    assert model.summaries[1].max_output_tokens > model.summaries[0].max_output_tokens


@pytest.mark.parametrize("claims", [None, 50_000])
async def test_all_of_a_span_is_rolled_through_a_summarizer_with_a_small_window(claims):
    small = Model(window=2000, name="small", claims=claims)
    async with kernel_for(Model(), summarizer=ModelSummarizer(small, "Keep the numbers.")) as kernel:
        giant = " ".join(f"item{n}x" for n in range(3000))
        await kernel.import_messages("s", [*chatter(30), {"role": "user", "content": giant}])
        assert (await kernel.compact_session("s")).kind == "compacted"
    pieces = [re.search(r"(?s)<conversation>\n(.*)\n</conversation>", shown(r))[1] for r in small.summaries]
    assert giant in "".join(pieces) and all(message["content"] in "".join(pieces) for message in chatter(30))
    assert "Keep the numbers." in shown(small.summaries[0]) and "Ship." in shown(small.summaries[-1])
    assert len(small.refused) <= (3 if claims else 0)


async def test_the_output_cap_is_held_to_the_models_limit_and_the_room_left():
    outcome, _, _ = await fold(model := Model(window=16_000, max_output_tokens=8000), turns=135)
    assert outcome.kind == "compacted" and not model.refused
    assert all(request.max_output_tokens <= 8000 for request in model.summaries)


async def test_another_summarizer_gets_plain_text_with_no_thinking():
    other = Model(name="other")
    model = Model([[Thinking("secret thoughts", data="{}"), words(2000)]])
    async with kernel_for(model, summarizer=ModelSummarizer(other)) as kernel:
        await kernel.process_turn("s", "Go")
        await kernel.compact_session("s")
    assert "secret" not in repr(other.summaries[0].messages)


async def test_a_review_can_accept_change_or_reject_a_summary():
    def reject(summary, span):
        raise SummaryRejected(f"it drops some of {len(span.events)} events")

    async def edit(summary, span):
        return summary.replace("Ship", "Sail")

    assert (await fold(Model(), policy=CompactionPolicy(review=lambda *_: None)))[1].checkpoint.summary == SUMMARY
    assert "Sail" in (await fold(Model(), policy=CompactionPolicy(review=edit)))[1].checkpoint.summary
    outcome, context, _ = await fold(Model(), policy=CompactionPolicy(review=reject))
    assert (outcome.reason, outcome.detail, context.checkpoint) == ("rejected", "it drops some of 40 events", None)


async def test_a_summarizer_that_never_answers_meets_the_deadline():
    outcome, _, failures = await fold(Model(), summarizer=Gate(), policy=CompactionPolicy(deadline=0.01))
    assert outcome.reason == failures[0].reason == "deadline"


async def test_stopping_a_turn_that_waits_for_a_fold_leaves_the_session_usable():
    gate = Gate(SUMMARY)
    async with kernel_for(Model(window=4000), summarizer=gate) as kernel:
        await kernel.import_messages("s", chatter(40))
        turn = await kernel.start_turn("s", "Go")
        await gate.reached.wait()
        await kernel.stop("s")
        assert (await kernel.read_turn("s", turn.turn_id)).status == "stopped"
        gate.open()
        assert (await kernel.process_turn("s", "Again")).context_compaction_outcome.reason is None


async def test_a_summarizer_cannot_wait_for_its_own_fold():
    async def selfish(span):
        await kernel.pin("s", "Seen.")
        with pytest.raises(SessionBusy):
            await kernel.compact_session("s")
        return SUMMARY

    async with kernel_for(Model(), summarizer=selfish) as kernel:
        await kernel.import_messages("s", chatter(20))
        assert (await kernel.compact_session("s")).kind == "compacted"
        assert "Seen." in str(await kernel.read_context("s"))


async def test_a_failed_fold_sends_the_view_as_it_is():
    async with kernel_for(model := Model(window=4000), summarizer=broken) as kernel:
        await kernel.import_messages("s", chatter(24))
        turn = await kernel.process_turn("s", "Go")
    assert (turn.status, turn.context_compaction_outcome.reason) == ("completed", "summarizer_failed")
    assert len(model.asked[0].messages) == 49


@pytest.mark.parametrize("bad", [ProviderError("Down.", "capacity"), "", CUT_OFF, f"{SUMMARY} {words(9000)}"])
async def test_a_summarizer_that_keeps_failing_is_left_alone_and_the_turn_still_ends(bad):
    model = Model([[words(300), call("read", tokens=50)]] * 60, 4000, summary=bad)
    async with kernel_for(model, read) as kernel:
        assert (await kernel.process_turn("s", "Go")).status == "completed"
        assert len(await logged(kernel, CompactionFailed)) == 3
        assert (await kernel.read_context("s")).checkpoint.degraded
    assert not model.refused and "have no summary" in model.last


async def test_a_degraded_checkpoint_is_rebuilt_from_the_last_good_one():
    spans = []

    async def flaky(span):
        spans.append(span)
        return await broken(span) if down else f"Summary {len(spans)}."

    async with kernel_for(Model(lambda request: words(200), 4000), summarizer=flaky) as kernel:
        for down, turns in ((False, 12), (True, 20), (False, 25)):  # noqa: B007
            for _ in range(turns):
                await kernel.process_turn("s", "More")
                await idle(kernel)
        folds = [event.checkpoint for event in await logged(kernel, CheckpointRecorded)]
    first = next(at for at, checkpoint in enumerate(folds) if checkpoint.degraded)
    good, rebuilt = folds[first - 1], next(checkpoint for checkpoint in folds[first:] if not checkpoint.degraded)
    span = spans[int(re.search(r"\d+", rebuilt.summary)[0]) - 1]
    assert span.previous_summary == good.summary == folds[first].summary
    assert span.events[0].seq - good.coverage.boundary <= 3 and not span.omitted


async def test_without_the_fallback_a_view_that_cannot_be_sent_exhausts_the_budget():
    async with kernel_for(Model(window=4000), summarizer=broken, policy=CompactionPolicy(fallback=False)) as kernel:
        await kernel.import_messages("s", chatter(60))
        with pytest.raises(ContextBudgetExhausted) as failure:
            await kernel.process_turn("s", "Go")
        outcome = (await kernel.read_turn("s", failure.value.turn.turn_id)).context_compaction_outcome
        assert (outcome.kind, outcome.reason) == ("failed", "context_budget_exhausted")
        assert await logged(kernel, CompactionFailed) and not await logged(kernel, CheckpointRecorded)


async def test_whatever_a_review_raises_is_a_failed_summary():
    def review(summary, span):
        raise asyncio.CancelledError

    assert (await fold(Model(), policy=CompactionPolicy(review=review)))[0].reason == "summarizer_failed"


async def test_a_turn_waits_only_once_for_a_summarizer_that_fails():
    async def fails_then_hangs(span):
        return await (gate() if model.asked else broken(span))

    gate, model = Gate(SUMMARY), Model([call("read", tokens=1)] * 3)
    policy = CompactionPolicy(high_water=1000)
    async with kernel_for(model, read, summarizer=fails_then_hangs, policy=policy) as kernel:
        await kernel.import_messages("s", chatter(30))
        assert (await kernel.process_turn("s", "Go")).status == "completed"
        gate.open()
