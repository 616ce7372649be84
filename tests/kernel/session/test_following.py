"""What a web application needs: repeats that double nothing, and turns that outlive their readers."""

import anyio
import pytest

from foldline.kernel import SessionBusy
from foldline.runtime import AssistantMessage, Event, Text, TextDelta, TurnEnded, UserMessage
from support.model import Gate, Model, call, idle, kernel_for, logged

pytestmark = pytest.mark.anyio


async def test_a_repeated_turn_id_returns_the_first_turn(tmp_path):
    model, turns = Model(["Once."]), []

    async def send(kernel):
        turns.append(await kernel.process_turn("s", "Pay", turn_id="request-1"))

    for _ in range(2):
        async with kernel_for(model, store=tmp_path / "db") as kernel:
            async with anyio.create_task_group() as group:
                group.start_soon(send, kernel)
                group.start_soon(send, kernel)
            turns.append(await kernel.start_turn("s", "Pay", turn_id="request-1"))
            assert len(await logged(kernel, UserMessage)) == 1
    assert turns == [turns[0]] * 6 and turns[0].text == "Once." and len(model.asked) == 1


async def test_starting_a_running_turn_again_returns_at_once():
    gate = Gate()
    async with kernel_for(Model([call("wait")]), gate.tool) as kernel:
        await kernel.start_turn("s", "Go", turn_id="t")
        assert (await kernel.start_turn("s", "Go", turn_id="t")).status == "running"


async def test_a_reader_can_leave_and_rejoin_in_the_middle_of_a_reply():
    gate = Gate(AssistantMessage((Text("So far, so good."),)))

    class Streaming(Model):
        async def generate(self, request, emit):
            emit(TextDelta("So far"))
            await gate()
            emit(TextDelta(", so good."))
            return gate.result

    async with kernel_for(Streaming()) as kernel:
        await kernel.start_turn("s", "Go")
        async with kernel.follow("s") as updates:
            first = await anext(updates)
        await gate.reached.wait()
        rest = []
        async with kernel.follow("s", after=first.seq) as updates:
            async for update in updates:
                rest.append(update)
                if isinstance(update, TextDelta):
                    gate.open()
        assert [first, *(update for update in rest if isinstance(update, Event))] == await kernel.read_events("s")
    assert [update.text for update in rest if isinstance(update, TextDelta)] == ["So far", ", so good."]


async def test_another_kernel_can_read_and_follow_a_busy_session_but_not_write(tmp_path, monkeypatch):
    monkeypatch.setattr("foldline.kernel.session.core.BUSY_SECONDS", 0.02)
    gate, model = Gate(), Model([call("wait")])
    async with kernel_for(model, gate.tool, store=tmp_path / "db") as one:
        turn = await one.start_turn("s", "Go")
        await gate.reached.wait()
        async with kernel_for(model, gate.tool, store=tmp_path / "db") as two:
            assert (await two.read_turn("s", turn.turn_id)).status == "running"
            with pytest.raises(SessionBusy, match="fork"):
                await two.process_turn("s", "Me too")
            async with two.follow("s") as updates:
                await anext(updates)
                gate.open()
                assert isinstance([update async for update in updates][-1], TurnEnded)
            await two.process_turn("s", "Two")
        await one.process_turn("s", "One")
    assert [m.text for m in model.asked[-1].messages[-3:]] == ["Two", "OK", "One"]


async def test_a_follower_that_stays_hears_later_turns():
    async with kernel_for(Model()) as kernel, kernel.follow("s", forever=True) as updates:
        for prompt in ("one", "two"):
            await kernel.start_turn("s", prompt)
            heard = []
            while not isinstance(update := await anext(updates), TurnEnded):
                heard.append(getattr(update, "text", None))
            assert prompt in heard


async def test_a_tool_that_would_follow_its_own_turn_to_the_end_is_told_at_once():
    async def watch():
        await idle(kernel)

    async with kernel_for(model := Model([call("watch")]), watch) as kernel:
        await kernel.process_turn("s", "Go")
    assert "would wait for the turn" in model.last
