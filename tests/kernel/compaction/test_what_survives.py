"""Kept calls, pruned arguments, price steps, and sessions whose results are far larger than their views."""

import anyio
import pytest
from msgspec.structs import replace

from foldline.kernel import Agent, RuntimeKernel, tool
from foldline.kernel.history.seal import seal
from foldline.kernel.stores import open_store
from foldline.providers import Fallback
from foldline.runtime import CheckpointRecorded, CompactionPolicy, ProviderError, ResultsPruned, ToolResult
from support.model import Model, call, chatter, idle, kernel_for, logged, read, shown, words
from support.promises import check_requests

pytestmark = pytest.mark.anyio


@tool(keep_latest=True)
def plan(text: str):
    return f"Saved: {text}"


@pytest.mark.parametrize(
    "work", [call("read", tokens=700), [words(700), call("read", tokens=1)]], ids=["prune", "fold"]
)
async def test_the_newest_kept_call_survives_verbatim_and_an_older_one_does_not(work, tmp_path):
    old, new = f"OLD {words(250, 1)} END", f"NEW {words(250, 2)} END"
    steps = [call("plan", text=old), ["Planning.", call("read", "r", tokens=5), call("plan", text=new)], *[work] * 30]
    model = Model(steps, 8000)
    async with kernel_for(model, plan, read, store=tmp_path / "db") as kernel:
        await kernel.process_turn("s", "Go")
        assert await logged(kernel, CheckpointRecorded | ResultsPruned)
        await idle(kernel)
        await kernel.compact_session("s")
    async with kernel_for(model, plan, read, store=tmp_path / "db") as kernel:
        await kernel.process_turn("s", "Again")
        await check_requests(kernel, "s", model.asked)
    assert all(
        f'"text": "{new}"' in shown(request) and f"Saved: {new}" in shown(request) for request in model.asked[2:]
    )
    assert old not in shown(model.asked[-2]) and not model.refused


async def test_a_kept_call_that_a_smaller_model_has_no_room_for_strands_no_session():
    async with kernel_for(Model([call("plan", text=words(5000))]), plan) as kernel:
        await kernel.process_turn("s", "Go")
        await kernel.compact_session("s")
        small = Agent(Model(window=4000, name="small"), tools=[plan])
        assert (await kernel.process_turn("s", "Go on", agent=small)).status == "completed"
    assert not small.provider.refused


async def test_bulky_arguments_are_pruned_with_no_model_and_short_ones_stay():
    def write(path: str, content: str):
        return "Written."

    steps = [call("write", path=f"src/part_{n}.py", content=words(1500, n)) for n in range(30)]
    async with kernel_for(model := Model(steps, 32_000), write) as kernel:
        await kernel.process_turn("s", "Go")
        assert await logged(kernel, ResultsPruned) and not model.summaries
        await check_requests(kernel, "s", model.asked)
    assert '{"path":"src/part_0.py","content":"[Omitted here, but sent in full: read_history(seq=4)]"}' in model.last


class Stepped(Model):
    async def limits(self):
        return replace(await super().limits(), price_step=4000)


@pytest.mark.parametrize(
    ("policy", "stays_cheap"),
    [(CompactionPolicy(), True), (CompactionPolicy(tail_tokens=99), True), (CompactionPolicy(high_water=0.9), False)],
)
async def test_a_session_folds_before_its_price_rises_unless_the_user_sets_a_mark(policy, stays_cheap):
    async with kernel_for(Stepped(lambda request: words(200)), policy=policy) as kernel:
        turns = [await kernel.process_turn("s", words(200)) for _ in range(25)]
    assert (max(turn.usage.input_tokens for turn in turns) <= 4000) == stays_cheap


async def test_opening_a_session_does_not_read_the_large_results_that_were_pruned(tmp_path):
    async def counted(*arguments):
        rows = await read_rows(*arguments)
        sizes.append(sum(len(row.body) for row in rows))
        return rows

    model, sizes = Model([call("read", tokens=30_000)] * 20, 32_000), []
    async with kernel_for(model, read, store=tmp_path / "db") as kernel:
        await kernel.process_turn("s", "Go")
        await idle(kernel)
        total = sum(len(result.text) for result in await logged(kernel, ToolResult))
    store = open_store(tmp_path / "db")
    read_rows, store.read = store.read, counted
    async with kernel_for(model, read, store=store) as kernel:
        await kernel.process_turn("s", "Again")
        assert sum(sizes) < total / 4 and not model.summaries
        await check_requests(kernel, "s", model.asked)


async def test_a_reader_that_is_far_behind_gets_large_results_from_the_store():
    def dump():
        return "x " * 300_000

    async with kernel_for(Model([call("dump")] * 4), dump) as kernel, kernel.stream_turn("s", "Go") as stream:
        await idle(kernel)
        assert stream._feed._bytes < 1_100_000
        assert [update async for update in stream if isinstance(update, ToolResult)] == await logged(kernel, ToolResult)


async def test_a_checkpoint_that_is_well_formed_but_covers_another_history_is_not_used():
    store = open_store(":memory:")
    async with RuntimeKernel(store=store) as kernel:
        await kernel.import_messages("other", chatter(21)[2:])
        await kernel.compact_session("other")
        await kernel.import_messages("s", chatter(20))
        head, [foreign] = await store.head("s"), await logged(kernel, CheckpointRecorded, "other")
        assert foreign.checkpoint.coverage.boundary == head.count
        await store.append("s", head, *seal([foreign], head))
        context = await kernel.read_context("s")
    assert context.checkpoint is None and len(context.messages) == 40


async def test_cancelling_a_fold_lets_the_summarizer_clean_up(anyio_backend):
    async def summarize(span):
        try:
            scope.cancel()
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=anyio_backend == "trio"):
                await anyio.lowlevel.checkpoint()
            cleaned.append(True)

    cleaned = []
    async with RuntimeKernel(store=":memory:") as kernel:
        await kernel.import_messages("s", chatter(20))
        with anyio.CancelScope() as scope:
            await kernel.compact_session("s", summarize=summarize)
        await idle(kernel)
    assert cleaned == [True]


async def test_a_summary_falls_back_to_the_next_provider_too():
    down = Model(name="a", summary=lambda request: ProviderError("Down.", "capacity"))
    async with kernel_for(Fallback(down, Model(name="b"))) as kernel:
        await kernel.import_messages("s", chatter(20))
        await kernel.process_turn("s", "Go")
        assert (await kernel.compact_session("s")).kind == "compacted"
        assert (await kernel.read_context("s")).checkpoint.author == "model:b"
