"""When folds happen, and what survives them."""

import anyio
import pytest

from foldline.kernel import Agent, ContextBudgetExhausted, ExtractiveSummarizer, NotFound, RuntimeKernel
from foldline.runtime import (
    CheckpointRecorded,
    CompactionPolicy,
    FoldEnded,
    FoldProgress,
    FoldStarted,
    ResultsPruned,
    TextDelta,
    ToolResult,
    TurnStarted,
    UserMessage,
    apply_history_compact,
)
from support.model import SUMMARY, Gate, Model, call, chatter, idle, kernel_for, logged, read, shown, words
from support.promises import check_requests

pytestmark = pytest.mark.anyio


async def test_a_long_conversation_folds_again_and_again_and_loses_nothing():
    async with kernel_for(model := Model(lambda request: words(150), 4000)) as kernel:
        for turn in range(60):
            await kernel.process_turn("s", f"Question {turn}. {words(100, turn)}")
        await idle(kernel)
        folds = await logged(kernel, CheckpointRecorded)
        assert len(folds) >= 5 and len(await kernel.export_messages("s")) == 120
        assert [f.checkpoint.previous_checkpoint_id for f in folds[1:]] == [
            f.checkpoint.checkpoint_id for f in folds[:-1]
        ]
        assert apply_history_compact(await kernel.read_events("s"), folds[-1].checkpoint).reason is None
        assert (await kernel.verify_session("s")).checkpoints == len(folds)
        await check_requests(kernel, "s", model.asked)
    assert not model.refused


async def test_a_manual_fold_is_a_turn_with_an_outcome():
    async with kernel_for(model := Model()) as kernel:
        assert (await kernel.compact_session("s")).reason == "empty_history"
        assert await kernel.list_sessions() == []
        await kernel.import_messages("s", chatter(20))
        outcome = await kernel.compact_session("s", focus="the rivers", checkpoint_id="mine")
        assert (outcome.kind, outcome.checkpoint_id) == ("compacted", "mine")
        assert outcome.tokens_after == (await kernel.read_context("s")).tokens < outcome.tokens_before
        assert f"{outcome.tokens_before:,}" in str(outcome)
        turn = await kernel.read_turn("s", outcome.turn_id)
        assert (turn.status, turn.context_compaction_outcome) == ("completed", outcome)
        assert turn.usage.summarizer_input_tokens > 2000 and turn.usage.input_tokens == 0
        assert (await kernel.compact_session("s")).reason == "already_compacted"
        assert await logged(kernel, TurnStarted) == model.asked == []
    assert "the rivers" in shown(model.summaries[0]) and len(model.summaries) == 1


async def test_a_fold_that_would_not_shrink_the_request_is_not_made():
    async with kernel_for(Model()) as kernel:
        await kernel.process_turn("s", "Hi")
        assert (await kernel.compact_session("s")).kind == "unchanged"
        assert await logged(kernel, CheckpointRecorded) == []


async def test_instructions_and_pins_survive_folds_and_restarts_verbatim(tmp_path):
    agent = Agent(model := Model(window=4000), "Answer in French.")
    async with RuntimeKernel(agent, store=tmp_path / "db") as kernel:
        await kernel.pin("s", "Never touch prod.")
        dropped = await kernel.pin("s", "Use tabs.")
        await kernel.import_messages("s", chatter(80))
        await kernel.process_turn("s", "Go")
        assert all(rule in model.last for rule in ("French", "rule:\nNever touch prod.", "rule:\nUse tabs."))
        await kernel.unpin("s", dropped)
        with pytest.raises(NotFound, match="no pin"):
            await kernel.unpin("s", dropped)
        await kernel.import_messages("s", chatter(10))
        await kernel.compact_session("s")
        await kernel.fork_session("s", "twin")
        await kernel.process_turn("s", "Again")
    async with RuntimeKernel(agent, store=tmp_path / "db") as kernel:
        await kernel.process_turn("twin", "Again")
    assert shown(model.asked[-1]) == shown(model.asked[-2])
    assert "Never touch prod." in model.last and "Use tabs." not in model.last


async def test_pins_that_would_leave_no_room_are_refused():
    async with kernel_for(Model(window=4000)) as kernel:
        await kernel.pin("s", words(2000))
        with pytest.raises(ContextBudgetExhausted, match="pins"):
            await kernel.pin("s", words(2000))
        assert (await kernel.process_turn("s", "Hi")).status == "completed"


@pytest.mark.parametrize(("window", "tokens", "rounds"), [(128_000, 20_000, 40), (4000, 40, 150), (2000, 900, 30)])
@pytest.mark.parametrize("tail", [None, 0, 1])
async def test_one_long_turn_is_cut_between_steps_and_keeps_its_request(window, tokens, rounds, tail):
    steps = [[call("read", "a", tokens=tokens // 2, seed=1), call("read", "b", tokens=tokens // 2)]] * rounds
    async with kernel_for(model := Model(steps, window), read, policy=CompactionPolicy(tail_tokens=tail)) as kernel:
        turn = await kernel.process_turn("s", "Read it all, exactly as I say.")
        assert (turn.status, turn.context_compaction_outcome.kind) == ("completed", "compacted")
        await check_requests(kernel, "s", model.asked)
    assert not model.refused
    for request in model.asked:
        assert [m.text for m in request.messages if m.seq == 3] == ["Read it all, exactly as I say."]


async def test_no_turn_waits_for_a_fold_that_began_at_the_soft_mark():
    gate = Gate(SUMMARY)
    async with kernel_for(model := Model(window=16_000), summarizer=gate) as kernel:
        await kernel.import_messages("s", chatter(75))
        await kernel.process_turn("s", "During one")
        await gate.reached.wait()
        await kernel.process_turn("s", "During two")
        gate.open()
        await idle(kernel)
        await kernel.process_turn("s", "After")
        low, _, _ = (context := await kernel.read_context("s")).marks
        assert context.tokens <= low
        await check_requests(kernel, "s", model.asked)
    assert ["<checkpoint>" in shown(request) for request in model.asked] == [False, False, True]
    assert [m.text for m in model.asked[-1].messages[-5:]] == ["During one", "OK", "During two", "OK", "After"]
    assert gate.calls == 1


async def test_at_the_high_mark_the_request_waits_and_the_reader_is_told_each_stage():
    async with kernel_for(model := Model(window=4000)) as kernel:
        await kernel.import_messages("s", chatter(25))
        async with kernel.stream_turn("s", "Go") as stream:
            updates = [update async for update in stream]
    kinds = [type(u) for u in updates if isinstance(u, FoldStarted | FoldProgress | FoldEnded | TextDelta)]
    assert list(dict.fromkeys(kinds)) == [FoldStarted, FoldProgress, FoldEnded, TextDelta]
    assert next(u.trigger for u in updates if isinstance(u, FoldStarted)) == "pre_turn"
    assert "<checkpoint>" in shown(model.asked[0])


async def test_a_fold_starts_while_a_long_reply_still_streams():
    gate = Gate(SUMMARY)

    async def long_reply(request):
        for _ in range(30):
            model.emit(TextDelta(words(100)))
            await anyio.lowlevel.checkpoint()
        await gate.reached.wait()
        gate.open()
        return words(3000)

    async with kernel_for(model := Model(long_reply, 16_000), summarizer=gate) as kernel:
        await kernel.import_messages("s", chatter(55))
        await kernel.process_turn("s", "Write a lot")
        await idle(kernel)
        assert (await logged(kernel, CheckpointRecorded))[0].trigger == "mid_turn"


async def test_a_manual_fold_does_not_queue_behind_a_running_turn():
    gate = Gate()
    async with kernel_for(model := Model([call("wait")]), gate.tool) as kernel:
        await kernel.import_messages("s", chatter(20))
        await kernel.start_turn("s", "The request")
        await gate.reached.wait()
        assert (await kernel.compact_session("s")).kind == "compacted"
        gate.open()
        await idle(kernel)
    assert [m.text for m in model.asked[-1].messages[1:]] == ["The request", "", "passed"]


async def test_leaving_the_kernel_waits_for_a_fold_in_flight(tmp_path):
    async with kernel_for(Model(window=16_000), store=tmp_path / "db") as kernel:
        await kernel.import_messages("s", chatter(75))
        await kernel.process_turn("s", "Go")
    async with RuntimeKernel(store=tmp_path / "db") as kernel:
        assert len(await logged(kernel, CheckpointRecorded)) == 1


async def test_of_two_kernels_folding_at_once_the_later_is_dropped(tmp_path):
    gate, outcomes = Gate(SUMMARY), []

    async def fold():
        outcomes.append(await slow.compact_session("s", summarize=gate))

    async with RuntimeKernel(store=tmp_path / "db") as slow, RuntimeKernel(store=tmp_path / "db") as fast:
        await slow.import_messages("s", chatter(30))
        async with anyio.create_task_group() as group:
            group.start_soon(fold)
            await gate.reached.wait()
            outcomes.append(await fast.compact_session("s"))
            gate.open()
        assert [(outcome.kind, outcome.reason) for outcome in outcomes] == [
            ("compacted", None),
            ("unchanged", "superseded"),
        ]
        assert (await slow.verify_session("s")).checkpoints == 1


async def test_a_giant_result_is_stored_whole_and_can_be_read_by_its_handle():
    def dump():
        return f"HEAD {words(4000)} NEEDLE-7731 {words(4000)} TAIL"

    model = Model([call("dump"), call("search_history", query="NEEDLE-7731"), call("read_history", seq=5)], 4000)
    async with kernel_for(model, dump) as kernel:
        await kernel.process_turn("s", "Go")
        whole, found, page = await logged(kernel, ToolResult)
    assert whole.text == dump() and not model.refused
    clipped = model.asked[1].messages[-1].text
    assert clipped.startswith("HEAD") and clipped.endswith("TAIL") and "read_history(seq=5," in clipped
    assert "NEEDLE-7731" in found.text and "HEAD" in page.text and not (found.clip or page.clip)


async def test_a_batch_of_large_results_is_capped_in_total():
    model = Model([[call("read", str(n), tokens=3000, seed=n) for n in range(20)]], 16_000)
    async with kernel_for(model, read) as kernel:
        await kernel.process_turn("s", "Go")
    assert not model.refused and len(model.asked[1].messages) == 22


async def test_old_results_are_pruned_in_rare_batches_with_no_model():
    async with kernel_for(model := Model([call("read", tokens=1500)] * 50, 32_000), read) as kernel:
        await kernel.process_turn("s", "Go")
        prunes, (low, _, _) = await logged(kernel, ResultsPruned), (await kernel.read_context("s")).marks
        assert 2 <= len(prunes) <= 8 and all(prune.tokens_after <= low for prune in prunes)
        assert not model.summaries and "[Result omitted: read_history(seq=5)]" in model.last
        before = (await kernel.read_context("s")).tokens
        assert (await kernel.compact_session("s")).tokens_after < before
        await kernel.process_turn("s", "More")
        await check_requests(kernel, "s", model.asked)


async def test_recall_is_offered_from_the_first_fold_to_an_agent_with_no_tools():
    async with kernel_for(model := Model(["Noted.", call("search_history", query="locker code")])) as kernel:
        await kernel.process_turn("s", f"{words(900)} The locker code is 4417. {words(900)}")
        await kernel.compact_session("s")
        await kernel.process_turn("s", "What was it?")
    assert [len(request.tools) for request in model.asked] == [0, 2, 2]
    assert "4417" in model.asked[-1].messages[-1].text


async def test_the_checkpoint_lists_what_was_touched_whatever_the_summary_says():
    def edit(path: str):
        return words(300)

    async with kernel_for(Model([call("edit", path=f"src/part_{n}.py") for n in range(3)]), edit) as kernel:
        await kernel.process_turn("s", "Do the five steps.")
        await kernel.compact_session("s")
        text = str(await kernel.read_context("s"))
    assert all(part in text for part in ("src/part_0.py", "src/part_2.py", "Do the five steps.", "## Next Steps"))


async def test_large_schemas_count_and_cause_no_loop_of_folds():
    def huge():
        pass

    huge.__doc__ = words(4800)
    async with kernel_for(model := Model(lambda request: words(50), 8000), huge) as kernel:
        await kernel.import_messages("s", chatter(36))
        for _ in range(12):
            await kernel.process_turn("s", words(20))
        assert 1 <= len(await logged(kernel, CheckpointRecorded)) <= 4
    assert not model.refused


async def test_with_automatic_folding_off_the_user_is_told_what_to_do():
    async with kernel_for(model := Model(window=4000), policy=CompactionPolicy(automatic=False)) as kernel:
        await kernel.import_messages("s", chatter(40))
        with pytest.raises(ContextBudgetExhausted, match="compact_session"):
            await kernel.process_turn("s", "Go")
        assert not model.requests
        assert (await kernel.compact_session("s")).kind == "compacted"
        assert (await kernel.resume_turn("s")).status == "completed"
    assert not model.refused and model.asked[0].messages[-1].text == "Go"


async def test_marks_in_tokens_are_a_target_and_not_the_models_limit():
    policy = CompactionPolicy(high_water=2000)
    async with kernel_for(model := Model(), policy=policy, summarizer=ExtractiveSummarizer()) as kernel:
        await kernel.import_messages("s", chatter(100))
        await kernel.process_turn("s", "Go")
        assert (await kernel.read_context("s")).tokens < 2000
        assert (await kernel.process_turn("s", words(5000))).status == "completed"
        assert len((await logged(kernel, UserMessage))[-1].text) > 20_000 and not model.summaries
