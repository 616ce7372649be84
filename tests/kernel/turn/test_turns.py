import contextvars

import anyio
import pytest

from foldline.kernel import Agent, ContextBudgetExhausted, InvalidCall, NotFound, RuntimeKernel, TurnFailed
from foldline.runtime import (
    AgentConfigured,
    AssistantMessage,
    Media,
    ProviderError,
    TextDelta,
    ToolResult,
    TurnEnded,
    UserMessage,
)
from support.model import Gate, Model, call, chatter, kernel_for, logged, read, words

pytestmark = pytest.mark.anyio


async def test_a_turn_calls_a_tool_and_answers():
    model = Model([call("read", tokens=3), "Done."])
    async with kernel_for(model, read, instructions="Be brief.") as kernel:
        turn = await kernel.process_turn("s", "Go")
        assert (turn.status, turn.text, turn.steps) == ("completed", "Done.", 2)
        assert turn.usage == await kernel.read_usage("s") and turn.usage.input_tokens > 0
        assert await kernel.read_turn("s", turn.turn_id) == turn
        assert [m["role"] for m in await kernel.export_messages("s")] == ["user", "assistant", "tool", "assistant"]
        assert (await kernel.verify_session("s")).events == len(await kernel.read_events("s"))
    assert model.last.startswith("Be brief.") and words(3) in model.last


async def test_each_event_is_durable_before_anything_depends_on_it(tmp_path):
    async def look(*_):
        async with RuntimeKernel(store=tmp_path / "db") as other:
            seen.append((await other.read_events("s"))[-1])
        return call("peek") if len(seen) == 1 else "Done."

    async def peek():
        return await look()

    seen = []
    async with kernel_for(Model(look), peek, store=tmp_path / "db") as kernel:
        await kernel.process_turn("s", "Go")
    assert [type(event) for event in seen] == [UserMessage, AssistantMessage, ToolResult]


async def test_a_session_goes_on_in_the_next_kernel_with_the_same_agent(tmp_path):
    agent = Agent(model := Model(["one", "two"]))
    for prompt in ("first", "second"):
        async with RuntimeKernel(agent, store=tmp_path / "db") as kernel:
            await kernel.process_turn("s", prompt)
            assert len(await logged(kernel, AgentConfigured)) == 1
    assert [message.text for message in model.asked[-1].messages] == ["first", "one", "second"]


async def test_a_stream_gives_the_text_and_then_the_turn():
    async with kernel_for(Model(["Hello there, you."])) as kernel:
        async with kernel.stream_turn("s", "Hi") as stream:
            updates = [update async for update in stream]
        assert [u.text for u in updates if isinstance(u, TextDelta)] == ["Hello", " there,", " you."]
        assert [u for u in updates if not isinstance(u, TextDelta)] == await kernel.read_events("s")
        assert stream.turn.status == "completed"


async def test_a_reader_that_never_reads_does_not_hold_the_turn_up():
    async with kernel_for(Model([words(60_000)])) as kernel, kernel.stream_turn("s", "Hi") as stream:
        await kernel.process_turn("s", "Next")
        assert "".join([u.text async for u in stream if isinstance(u, TextDelta)]) == words(60_000)


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [
        (["look", Media("image/png", b"png")], ["look"]),
        ([{"role": "user", "content": "a"}, {"role": "user", "content": "b"}], ["a", "b"]),
        ("lone \ud800 and \0", ["lone \ufffd and \0"]),
    ],
)
async def test_a_prompt_is_text_parts_or_several_messages(prompt, texts):
    async with kernel_for(Model()) as kernel:
        await kernel.process_turn("s", prompt)
        assert [message.text for message in await logged(kernel, UserMessage)] == texts


@pytest.mark.parametrize(
    ("session", "prompt"),
    [("s", ""), ("s", " \n"), ("s", None), ("s", 7), ("", "Hi"), ("a\nb", "Hi"), ("s", [{"role": "assistant"}])],
)
async def test_a_bad_prompt_or_id_is_refused_and_nothing_is_logged(session, prompt):
    async with kernel_for(Model()) as kernel:
        with pytest.raises((ValueError, TypeError)):
            await kernel.process_turn(session, prompt)
        assert await kernel.list_sessions() == []


async def test_context_is_logged_with_the_message_and_leaves_the_instructions_alone():
    async with kernel_for(model := Model(), instructions="Fixed.") as kernel:
        await kernel.process_turn("s", "When?", context={"today": "Monday"})
    assert model.asked[0].instructions == "Fixed."
    assert model.last.index("Monday") < model.last.index("When?")


async def test_a_failed_turn_raises_plainly_and_can_be_resumed():
    async with kernel_for(Model([ProviderError("The key is wrong.", "auth"), "Back."])) as kernel:
        with pytest.raises(TurnFailed, match="The key is wrong") as failure:
            await kernel.process_turn("s", "Hi")
        assert failure.value.turn == await kernel.read_turn("s", failure.value.turn.turn_id)
        assert failure.value.__cause__.kind == "auth"
        turn = await kernel.resume_turn("s")
        assert (turn.turn_id, turn.text) == (failure.value.turn.turn_id, "Back.")
        with pytest.raises(InvalidCall, match="no unfinished turn"):
            await kernel.resume_turn("s")


async def test_a_failure_leaves_a_stream_and_the_kernel_with_no_exception_group():
    with pytest.raises(TurnFailed, match="KeyError"):
        async with kernel_for(Model([KeyError("bug")])) as kernel, kernel.stream_turn("s", "Hi") as stream:
            async for _ in stream:
                pass


async def test_one_sessions_failure_stays_in_that_session():
    gate = Gate("Fine.")
    async with kernel_for(Model(lambda r: gate() if r.messages[0].text == "good" else 1 / 0)) as kernel:
        good = await kernel.start_turn("good", "good")
        with pytest.raises(TurnFailed):
            await kernel.process_turn("bad", "bad")
        gate.open()
        assert (await kernel.process_turn("good", "good", turn_id=good.turn_id)).text == "Fine."


async def test_turns_sent_to_a_busy_session_run_in_order():
    gate = Gate()
    async with kernel_for(Model([call("wait")]), gate.tool) as kernel:
        await kernel.start_turn("s", "0")
        async with kernel.stream_turn("s", "1"), kernel.stream_turn("s", "2"):
            gate.open()
            await kernel.process_turn("s", "3")
        said = [m["content"] for m in await kernel.export_messages("s")]
    assert said == ["0", None, "passed", "OK", "1", "OK", "2", "OK", "3", "OK"]


async def test_cancelling_the_caller_closes_the_open_call_and_the_session_goes_on():
    gate = Gate()
    async with kernel_for(model := Model([call("wait")]), gate.tool) as kernel:
        async with anyio.create_task_group() as group:
            group.start_soon(kernel.process_turn, "s", "Go")
            await gate.reached.wait()
            group.cancel_scope.cancel()
        assert [end.status for end in await logged(kernel, TurnEnded)] == ["stopped"]
        await kernel.process_turn("s", "Again")
    assert "outcome unknown" in model.last and gate.calls == 1


async def test_stop_keeps_the_text_so_far():
    async def slow(request):
        model.emit(TextDelta("So far"))
        await anyio.sleep_forever()

    async with kernel_for(model := Model(slow)) as kernel:
        async with kernel.stream_turn("s", "Go") as stream:
            async for update in stream:
                if isinstance(update, TextDelta):
                    assert await kernel.stop("s")
        assert (stream.turn.status, stream.turn.text) == ("stopped", "So far")
        assert not await kernel.stop("s")
        model.script = lambda request: "and the rest."
        assert (await kernel.resume_turn("s")).status == "completed"
    assert "So far" in model.last


@pytest.mark.parametrize("checkpoints", range(0, 24, 2))
async def test_a_turn_cancelled_at_any_moment_leaves_the_session_usable(checkpoints, tmp_path):
    model = Model(lambda r: call("read", tokens=5) if isinstance(r.messages[-1], UserMessage) else "Done.")
    async with kernel_for(model, read, store=tmp_path / "db") as kernel:
        async with anyio.create_task_group() as group:
            group.start_soon(kernel.process_turn, "s", "Go")
            for _ in range(checkpoints**2 // 2):
                await anyio.lowlevel.checkpoint()
            group.cancel_scope.cancel()
        assert (await kernel.process_turn("s", "Again")).text == "Done."
        assert "interrupted" not in [end.status for end in await logged(kernel, TurnEnded)]
        await kernel.verify_session("s")


async def test_cancelling_the_whole_kernel_still_logs_the_turns_end(tmp_path):
    gate = Gate()
    with anyio.CancelScope() as scope:
        async with kernel_for(Model([call("wait")]), gate.tool, store=tmp_path / "db") as kernel:
            turn = await kernel.start_turn("s", "Go")
            await gate.reached.wait()
            scope.cancel()
            await anyio.sleep_forever()
    async with RuntimeKernel(store=tmp_path / "db") as kernel:
        assert (await kernel.read_turn("s", turn.turn_id)).status == "stopped"


@pytest.mark.parametrize(("limit", "value"), [("max_steps", 3), ("max_tokens", 500), ("max_seconds", 0.05)])
async def test_a_runaway_turn_ends_at_its_limit(limit, value):
    model = Model(lambda request: call("read", tokens=1))
    async with kernel_for(model, read, **{"max_steps": 10**6, limit: value}) as kernel:
        turn = await kernel.process_turn("s", "Go")
        assert (turn.status, turn.reason) == ("limit_reached", limit)
        model.script = lambda request: "Enough."
        assert (await kernel.resume_turn("s", agent=Agent(model, tools=[read]))).text == "Enough."


async def test_an_agent_given_to_a_call_applies_to_that_call_alone():
    usual, other = Model([call("read", tokens=1)], name="usual"), Agent(Model(["Other."], name="other"))
    async with kernel_for(usual, read, max_steps=1) as kernel:
        assert (await kernel.process_turn("s", "1", agent=other)).text == "Other."
        assert (await kernel.process_turn("s", "2")).status == "limit_reached"
        kernel.agent = other
        with pytest.raises(InvalidCall, match="agent="):
            await kernel.resume_turn("s")
        assert (await kernel.resume_turn("s", agent=other)).status == "completed"


@pytest.mark.parametrize("large", ["instructions", "new message"])
async def test_what_could_never_fit_is_named_and_not_logged(large):
    instructions, prompt = (words(5000), "Hi") if large == "instructions" else ("", words(5000))
    async with kernel_for(model := Model(window=4000), instructions=instructions) as kernel:
        with pytest.raises(ContextBudgetExhausted, match=rf"5,0\d\d for the {large}") as failure:
            await kernel.process_turn("s", prompt)
        assert failure.value.turn.context_compaction_outcome.reason == "context_budget_exhausted"
        assert await kernel.read_events("s") == model.requests == []


async def test_the_callers_contextvars_reach_its_tools():
    user = contextvars.ContextVar("user")

    def who():
        return user.get()

    model = Model(lambda r: call("who") if isinstance(r.messages[-1], UserMessage) else r.messages[-1].text)
    async with kernel_for(model, who) as kernel:
        for name in ("first", "second"):
            user.set(name)
            assert (await kernel.process_turn("s", "Who?")).text == name


async def test_sessions_are_listed_in_pages_and_an_unknown_one_is_named():
    async with kernel_for(Model()) as kernel:
        for session in "cab":
            await kernel.process_turn(session, "Hi")
        assert [s.session_id for s in await kernel.list_sessions(limit=2)] == ["a", "b"]
        assert [s.session_id for s in await kernel.list_sessions(after="b")] == ["c"]
        for read_it in (kernel.read_context, kernel.verify_session, kernel.resume_turn):
            with pytest.raises(NotFound, match="'nobody'"):
                await read_it("nobody")
    with pytest.raises(InvalidCall, match="not open"):
        await kernel.process_turn("a", "Hi")


async def test_an_idle_actor_that_was_dropped_comes_back(monkeypatch):
    monkeypatch.setattr("foldline.kernel.session.registry.MAX_IDLE", 1)
    async with kernel_for(model := Model()) as kernel:
        for session in "abcabc":
            await kernel.process_turn(session, f"I am {session}")
    assert [message.text for message in model.asked[-1].messages] == ["I am c", "OK", "I am c"]


async def test_an_import_closes_unanswered_calls_and_is_all_or_nothing():
    asking = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "read", "arguments": "{}"}}]}
    async with kernel_for(model := Model()) as kernel:
        with pytest.raises(ValueError, match="Message 2"):
            await kernel.import_messages("s", [{"role": "user", "content": "Hi"}, {"role": "robot"}])
        assert await kernel.read_events("s") == []
        await kernel.import_messages("s", [{"role": "system", "content": "Rules."}, asking])
        await kernel.process_turn("s", "Go on")
    assert model.asked[0].instructions == "Rules." and "outcome unknown" in model.last


async def test_a_crowd_of_turns_all_run_at_once():
    gate = Gate("Done.")

    async def reply(request):
        if gate.calls == 299:
            gate.open()
        return await gate()

    async with kernel_for(Model(reply)) as kernel:
        async with anyio.create_task_group() as group:
            for number in range(300):
                group.start_soon(kernel.process_turn, f"s{number}", "Go")
        assert len(await kernel.list_sessions(limit=1000)) == gate.calls == 300


async def test_large_imports_one_after_another_all_reach_the_next_request():
    async with kernel_for(model := Model()) as kernel:
        await kernel.process_turn("s", "First")
        for _ in range(3):
            await kernel.import_messages("s", chatter(600, 2))
        await kernel.process_turn("s", "Last")
    assert len(model.asked[-1].messages) == 3603
