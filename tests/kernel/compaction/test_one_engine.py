"""The kernel and the public functions give the same view of the same history."""

import random

import pytest

from foldline.kernel import Agent, ExtractiveSummarizer, RuntimeKernel
from foldline.runtime import CompactionPolicy, apply_history_compact, from_chat, plan_history_compaction, to_chat
from support.model import Model, call, idle, read, words

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def random_history(chance, start):
    history = []
    for number in range(start, start + chance.randint(4, 14)):
        history.append({"role": "user", "content": f"Order A{number}: {words(chance.choice([5, 400]), number)}"})
        ids = [f"c{number}_{n}" for n in range(chance.randint(0, 3))]
        calls = [{"id": id, "function": {"name": "read", "arguments": f'{{"path": "{id}.py"}}'}} for id in ids]
        history += [{"role": "assistant", "content": None, "tool_calls": calls}] if calls else []
        history += [{"role": "tool", "tool_call_id": id, "content": words(chance.choice([5, 900]))} for id in ids]
        history.append({"role": "assistant", "content": words(chance.choice([5, 300]), number)})
    return history


@pytest.mark.parametrize("seed", range(12))
async def test_the_same_folds_of_the_same_history(seed):
    chance = random.Random(seed)
    window, policy = chance.choice([16_000, 64_000]), CompactionPolicy(tail_tokens=chance.choice([None, 500, 3000]))
    agent = Agent(Model(window=window), policy=policy, summarizer=ExtractiveSummarizer())
    log, checkpoint = [], None
    async with RuntimeKernel(agent, store=":memory:") as kernel:
        for round in range(3):
            new = [{"role": "system", "content": "Rules."}][: not round] + random_history(chance, round * 100)
            await kernel.import_messages("s", new)
            log = await kernel.read_events("s") if round else from_chat(new)
            outcome = await kernel.compact_session("s")
            plan = await plan_history_compaction(
                log, summarize=agent.summarizer, previous=checkpoint, context_window=window, policy=policy
            )
            context = await kernel.read_context("s")
            assert (outcome.kind == "compacted") == (plan.decision == "compacted")
            assert to_chat(plan.events) == [{"role": "system", "content": "Rules."}, *to_chat(context.messages)]
            checkpoint = context.checkpoint


@pytest.mark.parametrize("seed", range(8))
async def test_the_same_view_of_a_log_that_the_kernel_clipped_pruned_and_folded(seed):
    chance, ids = random.Random(seed), iter(range(10**6))

    def reply(request):
        reads = [
            call("read", f"c{next(ids)}", tokens=chance.choice([5, 700, 9000])) for _ in range(chance.randint(0, 2))
        ]
        return [words(chance.choice([5, 500])), *reads]

    async with RuntimeKernel(Agent(Model(reply, 8000), tools=[read]), store=":memory:") as kernel:
        await kernel.pin("s", "Be kind.")
        for number in range(12):
            turn = await kernel.process_turn("s", f"Request {number}")
            await idle(kernel)
            if chance.random() < 0.2:
                await kernel.rewind("s", turn.turn_id)
            context = await kernel.read_context("s")
            projection = apply_history_compact(await kernel.read_events("s"), context.checkpoint)
            assert to_chat(projection.events) == to_chat(context.messages)
        assert context.checkpoint
