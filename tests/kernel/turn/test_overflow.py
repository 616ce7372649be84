"""What happens when the estimate was wrong and the provider says so, or does not."""

import pytest

from foldline.kernel import Agent, ContextBudgetExhausted, ExtractiveSummarizer, TurnFailed
from foldline.runtime import (
    AssistantMessage,
    CheckpointRecorded,
    CompactionPolicy,
    LimitLearned,
    Media,
    ProviderError,
    Text,
    TextDelta,
    TextReset,
    Thinking,
    ToolResult,
    Usage,
    count_tokens,
)
from support.model import Model, broken, call, chatter, idle, kernel_for, logged, read, shown, words

pytestmark = pytest.mark.anyio


def size(request):
    return count_tokens(shown(request))


@pytest.mark.parametrize("summarizer", [None, broken])
async def test_a_refusal_folds_and_its_limit_is_remembered_after_a_restart(summarizer, tmp_path):
    model = Model(lambda request: words(100), 4000, claims=100_000)
    for turns in (1, 40):
        async with kernel_for(model, store=tmp_path / "db", summarizer=summarizer) as kernel:
            await kernel.import_messages("s", chatter(60))
            for _ in range(turns):
                await kernel.process_turn("s", words(100))
            assert (await logged(kernel, CheckpointRecorded))[0].trigger == "refusal"
            assert (await kernel.read_context("s")).context_window == 4000
    assert len(model.refused) == 1


@pytest.mark.parametrize(
    "refusal",
    [
        ProviderError("Too long.", "context"),
        ProviderError("Request too large.", "exceeds_rate_allowance", window=3000),
        ProviderError("Too large.", "bytes", status=413),
    ],
)
async def test_a_refusal_shrinks_the_request_whatever_the_estimate_said(refusal):
    model = Model(lambda request: refusal if size(request) > 2500 else words(50))
    async with kernel_for(model, summarizer=ExtractiveSummarizer()) as kernel:
        await kernel.import_messages("s", chatter(100))
        for _ in range(30):
            assert (await kernel.process_turn("s", words(100))).status == "completed"
    assert 1 <= len(model.refused) <= 6


async def test_an_unexplained_refusal_near_the_limit_gets_one_shrink_and_lowers_the_ceiling():
    model = Model(lambda r: ProviderError("Bad request.", status=400) if size(r) > 9000 else "OK", 16_000)
    async with kernel_for(model, summarizer=ExtractiveSummarizer()) as kernel:
        await kernel.import_messages("s", chatter(85))
        await kernel.process_turn("s", "Go")
        await idle(kernel)
        assert (await kernel.read_context("s")).tokens < 9000 and len(model.asked) == 2
        assert 9000 < (await logged(kernel, LimitLearned))[0].ceiling < 11_000


@pytest.mark.parametrize("kind", ["rate_limit", "capacity", "bad_request"])
async def test_other_errors_fold_nothing(kind):
    async with kernel_for(Model([ProviderError("Too many tokens per minute.", kind, status=400)])) as kernel:
        await kernel.import_messages("s", chatter(30))
        with pytest.raises(TurnFailed):
            await kernel.process_turn("s", "Go")
        assert not await logged(kernel, CheckpointRecorded | LimitLearned)


async def test_a_provider_that_refuses_everything_ends_in_one_clear_error_and_strands_nothing():
    async with kernel_for(model := Model(lambda request: ProviderError("Too long.", "context"))) as kernel:
        await kernel.import_messages("s", chatter(30))
        with pytest.raises(ContextBudgetExhausted, match="Too long"):
            await kernel.process_turn("s", "Go")
        assert len(model.asked) <= 9
        model.script = lambda request: "Back."
        assert (await kernel.process_turn("s", words(20_000))).text == "Back."


async def test_a_reply_that_the_window_cut_off_is_voided_and_asked_for_again():
    model = Model([AssistantMessage((Text("Half a"),), finish="window"), "Whole."], 8000)
    async with kernel_for(model) as kernel:
        await kernel.import_messages("s", chatter(30))
        async with kernel.stream_turn("s", "Go") as stream:
            deltas = [update async for update in stream if isinstance(update, TextDelta | TextReset)]
        assert deltas == [TextDelta("Half"), TextDelta(" a"), TextReset(), TextDelta("Whole.")]
        assert "Half a" not in str(await kernel.export_messages("s"))
    assert size(model.asked[1]) < size(model.asked[0])


async def test_a_reply_that_only_met_its_output_cap_stands():
    async with kernel_for(model := Model([AssistantMessage((Text("Long"),), finish="length")])) as kernel:
        turn = await kernel.process_turn("s", "Go")
    assert (turn.text, turn.finish, len(model.requests)) == ("Long", "length", 1)


@pytest.mark.parametrize("usage", [lambda n: 0, lambda n: 7, lambda n: n // 10, lambda n: n * 1000, lambda n: -n])
@pytest.mark.parametrize("text", [words(150), "鬱蒼たる森の奥で龘" * 20], ids=["english", "cjk"])
async def test_wrong_or_missing_usage_causes_neither_a_refusal_nor_a_storm_of_folds(usage, text):
    model = Model(lambda request: AssistantMessage((Text(text),), Usage(usage(size(request)), 1)), 8000)
    async with kernel_for(model) as kernel:
        for _ in range(40):
            await kernel.process_turn("s", text)
        assert 2 <= len(await logged(kernel, CheckpointRecorded)) <= 10
    assert not model.refused


async def test_a_denser_tokenizer_is_learned_from_reported_usage():
    def dense(request):
        if (tokens := size(request) * 3 // 2) > 8000:
            return ProviderError("Too long.", "context")
        return AssistantMessage((Text(words(100)),), Usage(tokens, 150))

    async with kernel_for(model := Model(dense, 8000)) as kernel:
        for _ in range(60):
            await kernel.process_turn("s", words(100))
    assert not model.refused and model.summaries


@pytest.mark.parametrize("limit", [4096, 3900])
async def test_a_server_that_truncates_silently_is_found_out(limit):
    model = Model(lambda request: AssistantMessage((Text(words(100)),), Usage(min(size(request), limit), 100)))
    async with kernel_for(model, summarizer=ExtractiveSummarizer()) as kernel:
        for _ in range(60):
            await kernel.process_turn("s", words(200))
        assert (await kernel.read_context("s")).context_window == limit
        assert sum(size(request) > limit for request in model.asked) <= 3
        for _ in range(2):
            with pytest.raises(ContextBudgetExhausted, match="room for"):
                await kernel.process_turn("s", words(9000))
        assert (await kernel.process_turn("s", "Short")).status == "completed"
    assert sum(size(request) > 9000 for request in model.asked) == (limit != 4096)


async def test_a_switch_to_a_much_smaller_model_folds_first():
    large, small = Model([call("read", tokens=9000), words(9000)], summary=None), Model(window=2000, name="small")
    async with kernel_for(large, read) as kernel:
        await kernel.import_messages("s", chatter(100))
        await kernel.compact_session("s", summarize=lambda span: words(4000))
        await kernel.process_turn("s", "Go")
        assert (await kernel.process_turn("s", "Go on", agent=Agent(small, tools=[read]))).status == "completed"
    assert not small.refused


async def test_images_are_budgeted_in_bytes():
    def weight(request):
        return sum(len(p.data) for m in request.messages for p in m.parts if isinstance(p, Media))

    model = Model(lambda r: ProviderError("Too large.", "bytes", status=413) if weight(r) > 5e6 else "Seen.", 10**6)
    async with kernel_for(model) as kernel:
        for n in range(40):
            await kernel.process_turn("s", ["Look", Media("image/png", bytes([n]) * 1_000_000)])
            assert weight(model.asked[-1]) >= 1_000_000
    assert 1 <= len(model.refused) <= 3


async def test_thinking_goes_only_to_its_origin_and_only_under_its_own_prefix():
    def thoughts(model):
        return [p.text for m in model.asked[-1].messages for p in m.parts if isinstance(p, Thinking)]

    first, second = Model(lambda r: [Thinking(f"t{len(r.messages)}"), "OK"], name="a"), Model(name="b")
    async with kernel_for(first, policy=CompactionPolicy(tail_tokens=500)) as kernel:
        for prompt in (words(3000), "two", "three"):
            await kernel.process_turn("s", prompt)
        assert thoughts(first) == ["t1", "t3"]
        await kernel.compact_session("s")
        await kernel.process_turn("s", "four")
        assert thoughts(first) == [] and "three" in first.last
        await kernel.process_turn("s", "five", agent=Agent(second))
        assert thoughts(second) == []


async def test_refused_thinking_is_dropped_for_good():
    def picky(request):
        stale = any(isinstance(p, Thinking) and p.text == "old" for m in request.messages for p in m.parts)
        return ProviderError("Invalid signature.", "thinking") if stale else "OK"

    async with kernel_for(model := Model([[Thinking("old"), "OK"]])) as kernel:
        await kernel.process_turn("s", "one")
        model.script = picky
        await kernel.process_turn("s", "two")
        await kernel.process_turn("s", "three")
    assert len(model.asked) == 4


async def test_a_server_that_refuses_tools_gets_no_recall():
    model = Model(lambda request: ProviderError("No tools.", "tools_unsupported") if request.tools else "OK")
    async with kernel_for(model) as kernel:
        await kernel.import_messages("s", chatter(20))
        await kernel.compact_session("s")
        for _ in range(2):
            await kernel.process_turn("s", "Go")
    assert [bool(request.tools) for request in model.asked] == [True, False, False]


async def test_a_refusal_after_a_tool_does_not_run_it_again():
    async with kernel_for(Model([call("read", tokens=5), ProviderError("Too long.", "context")]), read) as kernel:
        await kernel.import_messages("s", chatter(30))
        assert (await kernel.process_turn("s", "Go")).status == "completed"
        assert len(await logged(kernel, ToolResult)) == 1


async def test_a_limit_learned_from_one_model_does_not_outlive_a_switch_and_a_fold():
    small, large = (
        Model(window=2000, claims=16_000),
        Agent(Model(name="large"), policy=CompactionPolicy(tail_tokens=900)),
    )
    async with kernel_for(small) as kernel:
        await kernel.import_messages("s", chatter(40))
        await kernel.process_turn("s", "Go")
        await kernel.process_turn("s", "Switch", agent=large)
        assert (await kernel.compact_session("s", focus="rivers", agent=large)).kind == "compacted"
        assert (await kernel.read_context("s")).context_window == 128_000
