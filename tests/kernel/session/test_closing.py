"""However a kernel is left, it is left: nothing waits for ever, and the store is free for the next one."""

import asyncio
from contextlib import suppress

import anyio
import pytest

from foldline.kernel import InvalidCall
from support.model import Gate, Model, call, chatter, kernel_for


@pytest.mark.anyio
async def test_requests_that_arrive_while_the_kernel_closes_are_refused(tmp_path):
    async def request(number):
        with suppress(InvalidCall):
            statuses.append((await kernel.process_turn(f"s{number}", "Hi")).status)

    async def traffic():
        for number in range(10**6):
            web.start_soon(request, number)
            await anyio.lowlevel.checkpoint()

    statuses = []
    async with anyio.create_task_group() as web:
        async with kernel_for(Model(), store=tmp_path / "db") as kernel:
            web.start_soon(traffic)
            await kernel.process_turn("first", "Hi")
        web.cancel_scope.cancel()
    assert statuses and set(statuses) <= {"completed", "stopped"}


async def next_turn(store):
    async with kernel_for(Model(), store=store) as kernel:
        return (await kernel.process_turn("s", "Again")).status


@pytest.mark.parametrize("rounds", [0, 1, 2, 3, 5, 8, 13, 40])
@pytest.mark.parametrize("cancel", ["every task", "the kernel's task twice"])
def test_asyncios_own_cancellation_ends_the_kernel(cancel, rounds, tmp_path):
    async def application(gate, summarizer):
        model = Model([call("wait")], 16_000)
        async with kernel_for(model, gate.tool, summarizer=summarizer, store=tmp_path / "db") as kernel:
            await kernel.import_messages("s", chatter(75))
            await asyncio.gather(*(kernel.process_turn(session, "Go") for session in "ssab"))

    async def main():
        task = asyncio.create_task(application(gate := Gate(), Gate()))
        await gate.reached.wait()
        if cancel != "every task":
            task.cancel()
        for _ in range(rounds):
            await asyncio.sleep(0)
        if cancel != "every task":
            task.cancel()
            await asyncio.wait([task])

    asyncio.run(main())
    assert asyncio.run(next_turn(tmp_path / "db")) == "completed"
