"""Kernels that share a store, when a reader comes late, signals are lost, or turns are queued."""

import anyio
import pytest

from foldline.kernel import ToolContext
from foldline.kernel.stores import open_store
from foldline.runtime import TextDelta, TextReset, ToolProgress
from support.chat import Streamer
from support.model import Gate, Model, call, kernel_for

pytestmark = pytest.mark.anyio


async def read_until(updates, wanted, text=""):
    with anyio.fail_after(20):
        while not text.endswith(wanted):
            update = await anext(updates)
            text = (
                "" if isinstance(update, TextReset) else text + update.text if isinstance(update, TextDelta) else text
            )
    return text


async def test_a_reader_that_has_missed_a_delta_starts_the_reply_afresh(tmp_path):
    store, joined, lost = open_store(tmp_path / "db"), Gate(), anyio.Event()
    signal = store.signal

    async def lossy(message, to=None):
        if b"two" in message and not lost.is_set():
            return lost.set()
        return await signal(message, to)

    store.signal = lossy
    model = Streamer("one ", joined, "two ", lost.wait, "three", Gate())
    async with kernel_for(model, store=store) as one, kernel_for(Model(), store=tmp_path / "db") as two:
        await one.start_turn("s", "Count")
        async with two.follow("s") as updates:
            text = await read_until(updates, "one ")
            joined.open()
            assert await read_until(updates, "three", text) == "one two three"


async def test_a_reader_that_comes_late_is_told_how_far_the_running_call_has_come(tmp_path):
    gate = Gate()

    async def build(context: ToolContext, waits: bool):
        for step in ("Started", "Half done"):
            await context.progress(step)
        return waits and await gate()

    model = Model([[call("build", "a", waits=False), call("build", "b", waits=True)]])
    async with kernel_for(model, build, store=tmp_path / "db") as one, kernel_for(model, store=tmp_path / "db") as two:
        await one.start_turn("s", "Build")
        await gate.reached.wait()
        for kernel in (one, two):
            async with kernel.follow("s") as updates:
                while not isinstance(update := await anext(updates), ToolProgress):
                    pass
                assert update == ToolProgress("b", "build", "Half done")


async def test_a_delta_from_another_process_costs_no_query(tmp_path):
    store, queries, gates = open_store(tmp_path / "db"), [], [Gate() for _ in range(50)]
    info = store.info
    store.info = lambda session_id: queries.append(session_id) or info(session_id)
    model = Streamer(*(move for number, gate in enumerate(gates) for move in (f"{number} ", gate)))
    async with kernel_for(model, store=tmp_path / "db") as one, kernel_for(Model(), store=store) as two:
        await one.start_turn("s", "Count")
        async with two.follow("s") as updates:
            for number, gate in enumerate(gates):
                await read_until(updates, f"{number} ")
                gate.open()
    assert len(queries) < len(gates) / 2


async def test_a_rewind_from_another_process_also_withdraws_the_turns_that_are_queued(tmp_path):
    gate = Gate()
    model = Streamer(gate)
    async with kernel_for(model, store=tmp_path / "db") as one, kernel_for(Model(), store=tmp_path / "db") as two:
        await one.start_turn("s", "First", turn_id="first")
        await gate.reached.wait()
        async with one.stream_turn("s", "Queued") as queued:
            await two.rewind("s", "first")
            assert [update async for update in queued] == []
    assert not model.asked
