import pytest

from foldline.kernel import RuntimeKernel
from foldline.kernel.stores import SQLiteStore
from support.model import Model, chatter, kernel_for

pytestmark = pytest.mark.anyio


async def reads_to_open_after(rewinds):
    store, reads = SQLiteStore(":memory:"), []
    async with kernel_for(Model(), store=store) as kernel:
        for _ in range(rewinds):
            await kernel.rewind("s", (await kernel.process_turn("s", "Try this")).turn_id)
        await kernel.import_messages("s", chatter(20))
        assert (await kernel.compact_session("s")).kind == "compacted"
    read = store.read
    store.read = lambda *arguments: reads.append(arguments) or read(*arguments)
    async with RuntimeKernel(store=store) as kernel:
        assert (await kernel.read_context("s")).checkpoint
    return len(reads)


async def test_rewinds_behind_a_checkpoint_are_not_read_again():
    assert await reads_to_open_after(rewinds=10) == await reads_to_open_after(rewinds=1)
