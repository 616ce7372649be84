import anyio
import pytest

from foldline.kernel import ContextBudgetExhausted, InvalidCall, NotFound, RuntimeKernel
from foldline.runtime import (
    AgentConfigured,
    CheckpointRecorded,
    CompactionFailed,
    CompactionPolicy,
    ToolResult,
    to_chat,
)
from support.loops import ChatLoop
from support.model import SUMMARY, Gate, Model, broken, call, chatter, idle, kernel_for, logged, words

pytestmark = pytest.mark.anyio

SYSTEM = {"role": "system", "content": "Be brief."}


def user(text):
    return {"role": "user", "content": text}


def said(text):
    return {"role": "assistant", "content": text}


def calls(*ids):
    function = {"name": "read", "arguments": "{}"}
    return {**said(None), "tool_calls": [{"id": id, "type": "function", "function": function} for id in ids]}


def result(id, text="done"):
    return {"role": "tool", "tool_call_id": id, "content": text}


async def test_what_fits_comes_back_as_it_was_appended(kernel):
    messages = [SYSTEM, user("Hi"), calls("a"), result("a"), said("Done.")]
    async with kernel.attach("s", context_window=8000) as session:
        for message in messages:
            await session.append(message)
        assert await session.prepare() == to_chat(await session.history()) == messages
        assert to_chat(await session.history(last=2)) == messages[-2:]


async def test_an_open_call_stays_open_across_a_restart(tmp_path):
    async with RuntimeKernel(store=tmp_path / "db") as kernel:
        await kernel.attach("s", context_window=8000).append([user("Go"), calls("a", "b"), result("b")])
    async with RuntimeKernel(store=tmp_path / "db") as kernel, kernel.attach("s", context_window=8000) as session:
        assert [each.id for each in await session.open_calls()] == ["a"]
        await session.append(user("And hurry."))
        await session.append(result("a"))
        assert await session.prepare() == [user("Go"), calls("a", "b"), result("a"), result("b"), user("And hurry.")]


@pytest.mark.parametrize("moves_on_by", ["preparing", "replying"])
async def test_a_call_is_closed_when_the_loop_moves_on_and_a_late_result_is_kept(kernel, moves_on_by):
    session = kernel.attach("s", context_window=8000)
    await session.append([user("Go"), calls("a")])
    await (session.prepare() if moves_on_by == "preparing" else session.append(said("Never mind.")))
    await session.append(result("a", "late"))
    prepared = await session.prepare()
    assert "outcome unknown" in prepared[2]["content"]
    assert prepared[-1]["role"] == "user" and "late" in str(prepared[-1])


@pytest.mark.parametrize("id", ["same", ""])
async def test_calls_that_share_an_id_get_their_results_in_order(kernel, id):
    session = kernel.attach("s", context_window=8000)
    for message in user("Go"), calls(id, id), result(id, "first"), result(id, "second"):
        await session.append(message)
    await (loop := ChatLoop()).ask(session)
    assert [message["content"] for message in loop.requests[-1]["messages"][2:]] == ["first", "second"]


async def test_a_long_turn_keeps_its_instructions_pins_request_and_follow_up(kernel, loop_class):
    loop = loop_class(4000)
    async with kernel.attach("s", context_window=4000, format=loop.format, instructions="Be brief.") as session:
        await session.append([user("An old request"), said("Done.")])
        await session.pin("Never push.")
        await session.append(user(f"The task: {words(150, 99)}"))
        for step in range(30):
            await loop.ask(session, [words(100, step), call("read", f"c{step}")])
            await loop.answer(session, f"c{step}", words(300, step))
            if step == 1:
                await session.append(user(f"Also: {words(150, 98)}"))
    assert len(await logged(kernel, CheckpointRecorded)) > 1
    assert all(text in loop.last for text in ("Be brief.", "Never push.", words(150, 99), words(150, 98)))
    assert "An old request" not in [message.text for message in (await kernel.read_context("s")).messages]


async def test_the_request_after_a_restart_is_the_same(tmp_path, loop_class):
    loop = loop_class()
    async with RuntimeKernel(store=tmp_path / "db") as kernel:
        session = kernel.attach("s", context_window=8000, format=loop.format, instructions="Be brief.")
        await session.append(chatter(30))
        await session.compact()
        for step in range(3):
            await session.append(user(f"Step {step}"))
            await loop.ask(session, call("read", f"c{step}"))
            await loop.answer(session, f"c{step}", "done")
        before = await session.prepare(), session.instructions
    async with RuntimeKernel(store=tmp_path / "db") as kernel:
        session = kernel.attach("s", context_window=8000, format=loop.format)
        assert (await session.prepare(), session.instructions) == before


async def test_a_fold_runs_in_the_background_and_the_loop_does_not_wait(kernel):
    gate, policy = Gate(SUMMARY), CompactionPolicy(soft_water=3000)
    async with kernel.attach("s", context_window=16_000, summarizer=gate, policy=policy) as session:
        await session.append([*chatter(40), user("Next")])
        await gate.reached.wait()
        assert len(await session.prepare()) == 81
        gate.open()
        await idle(kernel)
        await session.append(said("A late reply."))
        prepared = await session.prepare()
    assert "Ship." in prepared[0]["content"] and prepared[-2:] == [
        user("Next"),
        said("A late reply."),
    ]


async def test_the_ledger_stands_in_for_a_summarizer_that_fails(kernel):
    session = kernel.attach("s", context_window=4000, summarizer=broken)
    await session.append([*chatter(60), user("Next")])
    await ChatLoop(4000).ask(session)
    assert await logged(kernel, CompactionFailed)
    assert len(await session.history()) == 122


async def test_a_large_result_is_clipped_and_can_be_recalled(kernel):
    text = f"{words(5000)} the code is XK-4471 {words(5000, 1)}"
    session = kernel.attach("s", context_window=8000)
    await session.append([user("Go"), calls("a")])
    [event] = await session.append(result("a", text))
    shown = (await session.prepare())[-1]["content"]
    assert event.text == text and "XK-4471" not in shown and f"read_history(seq={event.seq}" in shown
    assert "XK-4471" in await session.recall("search_history", '{"query": "XK-4471"}')
    assert "XK-4471" in await session.recall("read_history", {"seq": event.seq, "offset": text.index("the code")})
    assert "There is no event 99" in await session.recall("read_history", {"seq": 99})
    assert "query" in await session.recall("search_history", "{}")
    assert await session.recall("read", "{}") is None


async def test_a_request_that_could_never_fit_is_refused_and_the_session_goes_on(kernel):
    session = kernel.attach("s", context_window=4000)
    with pytest.raises(ContextBudgetExhausted, match="the new message"):
        await session.append(user(words(5000)))
    with pytest.raises(ContextBudgetExhausted):
        await session.pin(words(3500))
    assert await session.history() == []
    await session.append([user(words(5000)), user("Hi")])  # As a framework would, which has kept the first.
    await ChatLoop(4000).ask(session)


async def test_the_system_prompt_can_be_repeated_and_changed(kernel):
    session = kernel.attach("s", context_window=8000)
    pin = await session.pin("Never push.")
    await session.append(SYSTEM)
    await session.append([SYSTEM, user("Hi")])
    assert [message["role"] for message in await session.prepare()] == ["system", "user", "user"]
    session.configure(instructions="Be thorough.")
    await session.unpin(pin)
    assert (await session.prepare())[0] == {"role": "system", "content": "Be thorough."}
    count = len(await logged(kernel, AgentConfigured))
    assert (await kernel.attach("s", context_window=8000).prepare())[0]["content"] == "Be thorough."
    assert len(await logged(kernel, AgentConfigured)) == count


async def test_a_system_message_beside_the_instructions_is_still_shown(kernel, loop_class):
    loop = loop_class()
    session = kernel.attach("s", context_window=8000, format=loop.format, instructions="Be thorough.")
    await session.append([SYSTEM, user("Hi")])
    await loop.ask(session)
    assert "Be brief." in loop.last and "Be thorough." in loop.last


async def test_prepare_converts_only_what_is_new_and_gives_a_copy(kernel):
    seen = []

    def convert(messages):
        seen.extend(messages)
        return list(messages)

    session = kernel.attach("s", context_window=128_000)
    await session.append(chatter(300, 10))
    await session.prepare_as(convert)
    seen.clear()
    await session.append([user("More"), calls("a"), result("a"), said("Done.")])
    assert len(await session.prepare_as(convert)) == 604 and len(seen) == 5
    (await session.prepare())[-3]["tool_calls"][0]["id"] = "changed"
    assert (await session.prepare())[-3] == calls("a")


async def test_steering_that_comes_during_a_request_is_shown_after_its_reply(kernel):
    session = kernel.attach("s", context_window=8000)
    await session.append(user("Go"))
    await session.prepare()
    await kernel.steer("s", "Wait")
    await session.append(said("Gone."))
    assert await session.prepare() == [user("Go"), said("Gone."), user("Wait")]


async def test_a_session_moves_between_a_loop_and_the_kernels_own_turns():
    model = Model(["From the kernel."])
    async with kernel_for(model, instructions="Be brief.") as kernel:
        session = kernel.attach("s", context_window=8000)
        await session.append([user("One"), calls("a")])
        await kernel.process_turn("s", "Two")
        assert "One" in model.last and "outcome unknown" in model.last
        await session.append(user("Three"))
        prepared = await session.prepare()
        assert prepared[0] == SYSTEM and prepared[-3:] == [user("Two"), said("From the kernel."), user("Three")]
        with pytest.raises(InvalidCall, match=r"kernel\.rewind"):
            await session.rewind((await session.history(last=2))[0].seq)
        await kernel.verify_session("s")


async def test_a_loop_may_not_write_while_a_turn_runs():
    gate = Gate()
    async with kernel_for(Model([call("wait")]), gate.tool) as kernel, anyio.create_task_group() as group:
        group.start_soon(kernel.process_turn, "s", "Go")
        await gate.reached.wait()
        session = kernel.attach("s", context_window=8000)
        for attempt in session.prepare, lambda: session.append(user("Hi")):
            with pytest.raises(InvalidCall, match="A turn is running"):
                await attempt()
        gate.open()
        await idle(kernel)
        assert [event.text for event in await logged(kernel, ToolResult)] == ["passed"]


async def test_a_rewind_takes_messages_out_of_the_view_but_not_the_log(kernel):
    session = kernel.attach("s", context_window=8000)
    events = await session.append([user("One"), said("1"), user("Two"), said("2")])
    await session.rewind(events[2].seq)
    await session.append(user("Three"))
    assert await session.prepare() == to_chat(await session.history()) == [user("One"), said("1"), user("Three")]
    assert events[3] in await kernel.read_events("s")
    with pytest.raises(NotFound):
        await session.rewind(events[3].seq)


async def test_a_session_outlives_its_actor():
    async with RuntimeKernel(store=":memory:", memory_budget=0) as kernel:
        sessions = [kernel.attach(f"s{number}", context_window=8000) for number in range(8)]
        for message in user("Hi"), said("Hello"):
            for session in sessions:
                await session.prepare()
                await session.append(message)
        assert await sessions[0].prepare() == [user("Hi"), said("Hello")]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"context_window": 0}, "context_window"),
        ({"context_window": None}, "context_window"),
        ({"max_output_tokens": "9"}, "max_output_tokens"),
        ({"format": "gemini"}, "format is one of"),
        ({"summarizer": Model()}, "ModelSummarizer"),
        ({"policy": 0.5}, "policy"),
        ({"tools": [print]}, "A tool is given as"),
        ({"instructions": ["Hi"]}, "instructions"),
    ],
)
async def test_a_wrong_argument_is_named(kernel, options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        kernel.attach("s", **{"context_window": 8000, **options})


async def test_a_batch_with_a_wrong_message_logs_nothing(kernel):
    session = kernel.attach("s", context_window=8000)
    with pytest.raises(ValueError, match="Message 2"):
        await session.append([user("Hi"), {"role": "robot", "content": "Beep"}])
    with pytest.raises(TypeError, match="A message is a dict"):
        await session.append("Hi")
    with pytest.raises(ValueError, match="usage belongs to a reply"):
        await session.append(user("Hi"), usage={"prompt_tokens": 1})
    assert await kernel.read_events("s") == []
