import anyio
import pytest

from foldline.kernel import ContextBudgetExhausted, NotFound
from support.model import SUMMARY, Gate, Model, call, chatter, idle, kernel_for, read, shown, words
from support.promises import check_requests

pytestmark = pytest.mark.anyio


def texts(request):
    return [message.text for message in request.messages]


async def test_steering_is_durable_at_once_and_shown_in_order_after_the_results():
    gate = Gate()
    async with kernel_for(model := Model([call("wait")]), gate.tool) as kernel:
        await kernel.start_turn("s", "Go")
        await gate.reached.wait()
        for text in ("Left", "Left", "Right"):
            await kernel.steer("s", text)
            assert (await kernel.read_events("s"))[-1].text == text
        gate.open()
        await idle(kernel)
    assert texts(model.asked[-1]) == ["Go", "", "passed", "Left", "Left", "Right"]


async def test_steering_that_comes_during_the_last_reply_gets_a_reply_of_its_own():
    gate = Gate("First answer.")
    async with kernel_for(model := Model(lambda request: "Second answer." if gate.calls else gate())) as kernel:
        turn = await kernel.start_turn("s", "Go")
        await gate.reached.wait()
        await kernel.steer("s", "In French")
        gate.open()
        await idle(kernel)
        assert (await kernel.read_turn("s", turn.turn_id)).text == "Second answer."
        await check_requests(kernel, "s", model.asked)
    assert texts(model.asked[-1]) == ["Go", "First answer.", "In French"]


async def test_steering_during_a_fold_survives_it_and_every_later_one():
    gate = Gate(SUMMARY)
    model = Model([[words(400), call("read", tokens=10)]] * 30, 4000)
    async with kernel_for(model, read, summarizer=gate) as kernel:
        await kernel.import_messages("s", chatter(40))
        await kernel.start_turn("s", "Go")
        await gate.reached.wait()
        await kernel.steer("s", "Mind the gap")
        gate.open()
        await idle(kernel)
    assert gate.calls > 3 and len(model.asked) == 31
    assert all(texts(request).count("Mind the gap") == 1 for request in model.asked)


async def test_steering_an_idle_session_starts_no_turn_and_the_next_one_hears_it():
    async with kernel_for(model := Model()) as kernel:
        with pytest.raises(NotFound):
            await kernel.steer("s", "Hello?")
        await kernel.process_turn("s", words(2000))
        await kernel.steer("s", "Be brief")
        await kernel.compact_session("s")
        assert len(model.asked) == 1
        await kernel.process_turn("s", "Go")
    assert texts(model.asked[-1])[1:] == ["Be brief", "Go"]


async def test_steering_that_could_never_fit_is_refused():
    async with kernel_for(model := Model(window=4000)) as kernel:
        await kernel.process_turn("s", "Go")
        with pytest.raises(ContextBudgetExhausted):
            await kernel.steer("s", words(4000))
        await kernel.process_turn("s", "More")
    assert len(shown(model.asked[-1])) < 200


async def test_steering_between_turns_leaves_room_for_the_request_that_must_follow():
    async with kernel_for(Model(window=2048)) as kernel:
        await kernel.process_turn("s", "Go")
        with pytest.raises(ContextBudgetExhausted):
            for _ in range(200):
                await kernel.steer("s", words(10))
        assert (await kernel.process_turn("s", words(100))).status == "completed"


async def test_steering_between_turns_survives_the_folds_of_the_turn_that_hears_it():
    async with kernel_for(model := Model(["OK", *[[words(400), call("read", tokens=10)]] * 20], 4000), read) as kernel:
        await kernel.process_turn("s", "Hi")
        await kernel.steer("s", "Mind the gap")
        await kernel.process_turn("s", "Go")
    assert model.summaries and all("Mind the gap" in texts(request) for request in model.asked[1:])


async def test_steers_from_many_tasks_are_logged_in_the_order_in_which_they_were_sent(tmp_path):
    async def steer(number):
        sent.append(str(number))
        await kernel.steer("s", str(number))

    sent = []
    async with kernel_for(Model(), store=tmp_path / "db") as kernel:
        await kernel.process_turn("s", "Go")
        async with anyio.create_task_group() as group:
            for number in range(30):
                group.start_soon(steer, number)
                await anyio.lowlevel.checkpoint()
        assert [message["content"] for message in await kernel.export_messages("s")][2:] == sent
