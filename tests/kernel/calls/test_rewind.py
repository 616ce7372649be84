import anyio
import pytest

from foldline.kernel import InvalidCall, NotFound, RuntimeKernel, tool
from foldline.runtime import AssistantMessage, CheckpointRecorded, Rewound, ToolResult, apply_history_compact, to_chat
from support.history import asks, says, uses
from support.model import SUMMARY, Gate, Model, call, chatter, kernel_for, logged, read, shown, words
from support.promises import check_requests
from support.stores import *  # noqa: F403

pytestmark = pytest.mark.anyio


async def texts(kernel):
    return [message.text for message in (await kernel.read_context("s")).messages]


@pytest.mark.parametrize("index", [0, 1, 2])
async def test_the_view_goes_back_and_the_log_and_the_usage_stay(index, spec):
    async with kernel_for(model := Model(), store=spec) as one, RuntimeKernel(store=spec) as two:
        turns = [await one.process_turn("s", prompt) for prompt in ("one", "two", "three")]
        events, usage = await one.read_events("s"), await one.read_usage("s")
        await two.rewind("s", turns[index].turn_id)
        assert (await one.read_events("s"))[:-1] == events and await one.read_usage("s") == usage
        assert (await one.read_session("s")).status == ("completed" if index else "")
        assert await one.read_turn("s", turns[index].turn_id) == turns[index]
        assert not index or await one.read_turn("s") == turns[index - 1]
        await one.process_turn("s", "edited")
        kept = ["one", "OK", "two", "OK"][: index * 2]
        assert [m["content"] for m in await one.export_messages("s")] == [*kept, "edited", "OK"] == await texts(one)
        await check_requests(one, "s", model.asked)
        await one.verify_session("s")


async def test_what_was_taken_back_leaves_the_summary_the_ledger_and_the_models_search():
    model = Model(summary=lambda request: SUMMARY + (" WRONG_77" if "WRONG_77" in shown(request) else ""))
    async with kernel_for(model) as kernel:
        await kernel.import_messages("s", chatter(20))
        wrong = await kernel.process_turn("s", "Use WRONG_77")
        await kernel.compact_session("s")
        await kernel.rewind("s", wrong.turn_id)
        assert (await kernel.read_context("s")).checkpoint is None
        await kernel.process_turn("s", "Use RIGHT_88")
        await kernel.compact_session("s")
        text = str(await kernel.read_context("s"))
        assert "RIGHT_88" in text and "WRONG_77" not in text
        assert await kernel.search_history("s", "WRONG_77") == []
        assert await kernel.search_history("s", "WRONG_77", include_rewound=True)
        events, [_, fold] = await kernel.read_events("s"), await logged(kernel, CheckpointRecorded)
        assert to_chat(apply_history_compact(events, fold.checkpoint).events)[0]["content"] == (await texts(kernel))[0]


async def test_a_turn_can_be_answered_anew_under_its_own_id():
    async with kernel_for(Model(["First.", "Second."])) as kernel:
        await kernel.process_turn("s", "Go", turn_id="t")
        await kernel.rewind("s", "t")
        with pytest.raises(NotFound, match="taken back"):
            await kernel.rewind("s", "t")
        again = await kernel.process_turn("s", "Go on", turn_id="t")
        assert (again.text, again.steps) == ("Second.", 1)
        assert again == await kernel.read_turn("s", "t") == await kernel.process_turn("s", "Go on", turn_id="t")


async def test_a_running_turn_is_stopped_and_an_open_approval_lapses(spec):
    gate = Gate()
    tools = gate.tool, tool(read, needs_approval=True)
    async with kernel_for(Model([call("wait"), call("read", tokens=1)]), *tools, store=spec) as one:
        running = await one.start_turn("s", "Wait")
        await gate.reached.wait()
        async with RuntimeKernel(store=spec) as two:
            await two.rewind("s", running.turn_id)
        asking = await one.process_turn("s", "Read")
        await one.rewind("s", asking.turn_id)
        with pytest.raises(NotFound):
            await one.approve("s", asking.pending_approvals[0].call_id)
        with pytest.raises(InvalidCall, match="no unfinished turn"):
            await one.resume_turn("s")
        assert await texts(one) == []


async def test_a_fold_that_was_planned_before_a_rewind_is_dropped_and_its_tokens_are_counted(tmp_path):
    async def summary(request):
        async with RuntimeKernel(store=tmp_path / "db") as other:
            await other.rewind("s", turn.turn_id)
        return SUMMARY

    async with kernel_for(Model(summary=summary), store=tmp_path / "db") as kernel:
        turn = await kernel.process_turn("s", words(3000))
        assert (await kernel.compact_session("s")).reason == "superseded"
        assert await texts(kernel) == [] and (await kernel.read_usage("s")).summarizer_input_tokens > 3000


async def test_an_imported_branch_may_start_between_a_call_and_its_result():
    history = [asks("Go"), *uses("read", "old"), says("Old."), Rewound(3), asks("Never mind"), says("New.")]
    async with kernel_for(model := Model()) as kernel:
        await kernel.process_turn("s", "Before")
        await kernel.import_messages("s", history)
        await kernel.process_turn("s", "After")
        with pytest.raises(ValueError, match="Message 1"):
            await kernel.import_messages("s", [Rewound(1)])
    messages = model.asked[-1].messages[2:]
    assert [type(message) for message in messages[1:3]] == [AssistantMessage, ToolResult]
    assert "outcome unknown" in messages[2].text and [m.text for m in messages[3:]] == ["Never mind", "New.", "After"]


async def test_a_steers_id_counts_once_until_it_is_taken_back():
    async with kernel_for(Model()) as kernel:
        for _ in range(2):
            turn = await kernel.process_turn("s", "Go")
            for _ in range(2):
                await kernel.steer("s", "Hurry.", steer_id="x")
            assert await texts(kernel) == ["Go", "OK", "Hurry."]
            await kernel.rewind("s", turn.turn_id)


async def test_a_start_that_a_rewind_takes_out_of_the_queue_says_so():
    async def start():
        with pytest.raises(InvalidCall, match="nothing was logged"):
            await kernel.start_turn("s", "Queued")

    async with kernel_for(Model(Gate())) as kernel, anyio.create_task_group() as group:
        turn = await kernel.start_turn("s", "Go")
        group.start_soon(start)
        await anyio.wait_all_tasks_blocked()
        await kernel.rewind("s", turn.turn_id)
