"""Forks, sub-agents and deletion."""

import anyio
import pytest

from foldline.kernel import Agent, InvalidCall, NotFound, RuntimeKernel, ToolContext, tool
from foldline.runtime import CheckpointRecorded, SubagentStarted, ToolResult, TurnEnded, UserMessage
from support.model import SUMMARY, Gate, Model, call, chatter, kernel_for, logged, read, words

pytestmark = pytest.mark.anyio


async def test_a_fork_reuses_the_checkpoint_and_outlives_its_source():
    async with kernel_for(model := Model()) as kernel:
        await kernel.import_messages("s", chatter(20))
        await kernel.compact_session("s")
        await kernel.fork_session("s", "late")
        assert await kernel.fork_session("s", "early", at=2) == 2
        with pytest.raises(InvalidCall, match="exists"):
            await kernel.fork_session("s", "late")
        await kernel.delete_session("s")
        await kernel.process_turn("late", "Go")
        assert "<checkpoint>" in model.last and len(model.summaries) == 1
        assert (await kernel.search_history("late", "user 7"))[0].text.startswith("user 7")
        await kernel.process_turn("early", "Go")
        assert len(model.asked[-1].messages) == 3
        assert [
            (await kernel.verify_session(s.session_id)).checkpoints for s in await kernel.list_sessions(subagents=True)
        ] == [0, 1]


async def test_a_fork_between_a_call_and_its_result_is_refused():
    async with kernel_for(Model([call("read", tokens=1)]), read) as kernel:
        await kernel.process_turn("s", "Go")
        with pytest.raises(InvalidCall, match="Fork at 3"):
            await kernel.fork_session("s", "fork", at=4)


async def test_deleting_stops_the_turn_and_the_fold_and_the_id_starts_afresh():
    turn_gate, fold_gate = Gate(), Gate(SUMMARY)
    async with kernel_for(model := Model([call("wait")], 16_000), turn_gate.tool, summarizer=fold_gate) as kernel:
        await kernel.import_messages("s", chatter(75))
        await kernel.start_turn("s", "Go")
        await turn_gate.reached.wait()
        await fold_gate.reached.wait()
        await kernel.delete_session("s")
        assert await kernel.list_sessions(subagents=True) == []
        await kernel.process_turn("s", "Fresh")
    assert len(model.asked[-1].messages) == 1


async def test_a_fold_of_a_session_that_was_deleted_elsewhere_is_dropped(tmp_path):
    async def summarize(span):
        async with RuntimeKernel(store=tmp_path / "db") as other:
            await other.delete_session("s")
            await other.import_messages("s", chatter(40)[1:])
        return SUMMARY

    async with RuntimeKernel(store=tmp_path / "db") as kernel:
        await kernel.import_messages("s", chatter(20))
        assert (await kernel.compact_session("s", summarize=summarize)).reason == "superseded"
        assert len(await kernel.read_events("s")) == 79


async def test_a_whole_log_moves_to_another_store():
    async with kernel_for(Model()) as old, kernel_for(Model()) as new:
        await old.process_turn("s", words(2000))
        await old.compact_session("s")
        events = await old.read_events("s")
        with pytest.raises(ValueError, match="Event 1"):
            await new.import_events("s", events[1:])
        await new.import_events("s", events)
        assert await new.verify_session("s") == await old.verify_session("s")


async def test_a_sub_agent_has_its_own_session_and_folds_and_its_usage_rolls_up():
    steps = [[words(400), call("read", tokens=10)]] * 20
    helper = Agent(Model([*steps, "Found it."], 4000), tools=[read], name="scout", description="Looks.")
    async with kernel_for(model := Model([call("scout", task="Find it")]), helper) as kernel:
        turn = await kernel.process_turn("s", "Go")
        [link] = await logged(kernel, SubagentStarted)
        assert await logged(kernel, CheckpointRecorded, link.session_id)
        spent = await kernel.read_usage(link.session_id)
        assert turn.usage.summarizer_input_tokens == spent.summarizer_input_tokens > 0
        assert turn.usage.input_tokens > spent.input_tokens > 20_000
        await kernel.fork_session("s", "fork")
        await kernel.delete_session("fork")
        assert len(await kernel.list_sessions(subagents=True)) == 2
        await kernel.delete_session("s")
        assert await kernel.list_sessions(subagents=True) == []
    assert model.asked[-1].messages[-1].text == "Found it." and model.asked[0].tools[0].description == "Looks."


async def test_stopping_the_parent_stops_the_sub_agent():
    gate = Gate()
    helper = Agent(Model([call("wait")]), tools=[gate.tool], name="scout")
    async with kernel_for(Model([call("scout", task="Wait")]), helper) as kernel:
        await kernel.start_turn("s", "Go")
        await gate.reached.wait()
        await kernel.stop("s")
        for session in await kernel.list_sessions(subagents=True):
            assert [end.status for end in await logged(kernel, TurnEnded, session.session_id)] == ["stopped"]


async def test_a_sub_agents_failure_is_an_error_result():
    async with kernel_for(Model([call("scout", task="Go")]), Agent(Model([OSError("down")]), name="scout")) as kernel:
        assert (await kernel.process_turn("s", "Go")).status == "completed"
        assert "down" in (await logged(kernel, ToolResult))[0].text


async def test_agents_cannot_nest_without_end():
    async def deeper(context: ToolContext):
        return await context.delegate(context.kernel.agent, "Deeper")

    model = Model(lambda r: call("deeper") if isinstance(r.messages[-1], UserMessage) else r.messages[-1].text)
    async with kernel_for(model, deeper) as kernel:
        with anyio.fail_after(30):
            assert "nested more than 4 deep" in (await kernel.process_turn("s", "Go")).text
        assert len(await kernel.list_sessions(subagents=True)) == 5


def test_a_sub_agent_cannot_hold_a_tool_that_needs_approval():
    with pytest.raises(ValueError, match="Give that tool to its parent"):
        Agent(Model(), tools=[Agent(Model(), tools=[tool(read, needs_approval=True)])])


async def test_a_fork_from_before_the_request_has_nothing_to_resume():
    async with kernel_for(Model()) as kernel:
        await kernel.process_turn("s", "Go")
        await kernel.fork_session("s", "fork", at=2)
        with pytest.raises(InvalidCall, match="no unfinished turn"):
            await kernel.resume_turn("fork")


@pytest.mark.parametrize("session", ["s", "s" * 505])
async def test_a_parent_can_be_deleted_whatever_it_and_its_sub_agent_are_called(session):
    async def ask(context: ToolContext):
        return await context.delegate(Agent(Model(), name="team/scout"), "Go")

    async with kernel_for(Model([call("ask")]), ask) as kernel:
        await kernel.process_turn(session, "Go")
        await kernel.delete_session(session)
        assert await kernel.list_sessions(subagents=True) == []


async def test_a_reader_that_meets_a_deletion_is_not_told_of_damage():
    async with RuntimeKernel(store=":memory:") as kernel:
        await kernel.import_messages("s", chatter(600, 2))
        with pytest.raises(NotFound, match="deleted"):
            async with kernel.follow("s") as updates:
                async for update in updates:
                    if update.seq == 1:
                        await kernel.delete_session("s")
