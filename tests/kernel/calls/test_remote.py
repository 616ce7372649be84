"""Two kernels on one store, as two workers are."""

import asyncio

import anyio
import pytest

from foldline.kernel import Blocked, ContextBudgetExhausted, Hooks, InvalidCall, RuntimeKernel
from foldline.kernel.stores import open_store
from foldline.runtime import AssistantMessage, Event, Text, TextDelta, TurnEnded, UserMessage
from support.crashes import clerk, processes, start
from support.model import Gate, Model, call, idle, kernel_for, logged, words
from support.stores import *  # noqa: F403

pytestmark = pytest.mark.anyio


async def test_a_stop_reaches_the_turn_and_spares_the_one_queued_behind_it(spec):
    gate = Gate()
    async with kernel_for(Model([call("wait")]), gate.tool, store=spec) as one, RuntimeKernel(store=spec) as two:
        first = await one.start_turn("s", "Go")
        await gate.reached.wait()
        async with one.stream_turn("s", "Next") as second:
            assert await two.stop("s")
            assert (await two.read_turn("s", first.turn_id)).status == "stopped"
            await idle(one)
        assert second.turn.status == "completed" and not await two.stop("s")


def test_signals_are_heard_under_plain_asyncio(spec):
    async def main():
        async with kernel_for(Model(Gate()), store=spec) as one, RuntimeKernel(store=spec) as two:
            await one.start_turn("s", "Go")
            await two.steer("s", "Hurry.")
            return await two.stop("s")

    assert asyncio.run(main())


async def test_steering_is_durable_on_return_and_heard_once_even_if_signals_are_lost(spec):
    async def lossy(message, to=None):
        sent.append(message)
        if len(sent) > 2:
            await signal(message, to)

    gate, store, sent = Gate(), open_store(spec), []
    signal, store.signal = store.signal, lossy
    model = Model([call("wait")])
    async with kernel_for(model, gate.tool, store=store) as one, RuntimeKernel(store=spec) as two:
        await one.start_turn("s", "Go")
        await gate.reached.wait()
        await two.steer("s", "Hurry.")
        pin_id = await two.pin("s", "Be kind.")
        assert [(m.kind, m.text) for m in await logged(two, UserMessage)][1:] == [
            ("steer", "Hurry."),
            ("pin", "Be kind."),
        ]
        gate.open()
        await idle(two)
        await two.unpin("s", pin_id)
    assert model.last.count("Hurry.") == 1


async def test_the_running_turns_hooks_and_limits_apply_to_steering_from_elsewhere(spec):
    class Guard(Hooks):
        async def on_input(self, context, text):
            if text == "Bad":
                raise Blocked("Not that.")
            return text

    async with kernel_for(Model(Gate(), 4000), hooks=[Guard()], store=spec) as one, RuntimeKernel(store=spec) as two:
        await one.start_turn("s", "Go")
        with pytest.raises(Blocked, match="Not that"):
            await two.steer("s", "Bad")
        with pytest.raises(ContextBudgetExhausted, match="room for"):
            await two.steer("s", words(9000))


async def test_a_reader_elsewhere_gets_the_text_so_far_and_then_each_delta(spec):
    class Streaming(Model):
        async def generate(self, request, emit):
            emit(TextDelta("So far"))
            await first()
            emit(TextDelta(", so good."))
            await second()
            return AssistantMessage((Text("So far, so good."),))

    first, second, seen = Gate(), Gate(), []
    async with kernel_for(Streaming(), store=spec) as one, RuntimeKernel(store=spec) as two:
        await one.start_turn("s", "Go")
        await first.reached.wait()
        async with two.follow("s") as updates:
            async for update in updates:
                seen.append(update)
                if isinstance(update, TextDelta):
                    (first if update.text == "So far" else second).open()
        assert [update for update in seen if isinstance(update, Event)] == await two.read_events("s")
    assert [update.text for update in seen if isinstance(update, TextDelta)] == ["So far", ", so good."]


async def test_a_turn_that_nobody_else_follows_sends_nothing(spec):
    async def signal(*arguments):
        sent.append(arguments)

    store, sent = open_store(spec), []
    store.signal = signal
    async with kernel_for(Model(), store=store) as one, RuntimeKernel(store=spec), one.stream_turn("s", "Go") as stream:
        assert [update async for update in stream]
    assert sent == []


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_what_a_dead_worker_left_is_told_to_readers_listed_and_resumed_once(spec, tmp_path):
    async def recover(kernel):
        try:
            ends.append((await kernel.resume_turn("s", only_interrupted=True)).status)
        except InvalidCall:
            ends.append("refused")

    trace, held, ends = tmp_path / "trace", processes.Semaphore(0), []
    worker = start(spec, trace, [("process_turn", "s", "look")], held=held)
    assert held.acquire(timeout=60)
    async with RuntimeKernel(clerk(trace), store=spec) as one, RuntimeKernel(clerk(trace), store=spec) as two:
        assert await one.list_sessions(status="interrupted") == []
        assert [info.status for info in await one.list_sessions(status="running")] == ["running"]
        async with one.follow("s") as updates:
            await anext(updates)
            worker.kill()
            worker.join()
            last = [update async for update in updates][-1]
        assert isinstance(last, TurnEnded) and last.status == "interrupted"
        assert [info.session_id for info in await two.list_sessions(status="interrupted")] == ["s"]
        async with anyio.create_task_group() as group:
            group.start_soon(recover, one)
            group.start_soon(recover, two)
        assert sorted(ends) == ["completed", "refused"] and trace.read_text().split() == ["look", "look"]
        assert await two.list_sessions(status="interrupted") == []
