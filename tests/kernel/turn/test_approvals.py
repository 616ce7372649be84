import anyio
import pytest

from foldline.kernel import InvalidCall, NotFound, RuntimeKernel, tool
from foldline.runtime import ToolResult
from support.model import Gate, Model, call, chatter, idle, kernel_for, logged, read

pytestmark = pytest.mark.anyio


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    @tool(needs_approval=lambda arguments: arguments["amount"] > 10)
    async def refund(amount: int):
        paid.append(amount)

    return refund


async def test_an_approval_survives_a_fold_and_two_restarts_and_runs_its_tool_once(refund, paid, tmp_path):
    model, store = Model([[call("read", "2", tokens=3), call("refund", "1", amount=50)]]), tmp_path / "db"
    async with kernel_for(model, refund, read, store=store) as kernel:
        await kernel.import_messages("s", chatter(20))
        turn = await kernel.process_turn("s", "Refund me")
        [asked] = turn.pending_approvals
        assert (turn.status, asked.name, asked.arguments) == ("awaiting_approval", "refund", {"amount": 50})
        assert (await kernel.resume_turn("s")).pending_approvals == (asked,)
    async with RuntimeKernel(store=store) as kernel:
        assert (await kernel.compact_session("s")).kind == "compacted"
        assert (await kernel.read_turn("s", turn.turn_id)).pending_approvals == (asked,)
        await kernel.approve("s", asked.call_id)
        await kernel.approve("s", asked.call_id)
    async with kernel_for(model, refund, read, store=store) as kernel:
        assert paid == []
        resumed = await kernel.resume_turn("s")
        assert (resumed.turn_id, resumed.status, resumed.pending_approvals) == (turn.turn_id, "completed", ())
        assert [result.name for result in await logged(kernel, ToolResult)] == ["read", "refund"]
    assert paid == [50] and "Refund me" in model.last


async def test_a_predicate_lets_small_calls_through(refund, paid):
    async with kernel_for(Model([call("refund", amount=5)]), refund) as kernel:
        assert (await kernel.process_turn("s", "Refund me")).status == "completed"
    assert paid == [5]


async def test_a_predicate_that_raises_asks():
    risky = tool(read, needs_approval=lambda arguments: arguments["missing"])
    async with kernel_for(Model([call("read", tokens=1)]), risky) as kernel:
        assert (await kernel.process_turn("s", "Go")).status == "awaiting_approval"


async def test_a_denial_is_final_and_the_model_hears_why(refund, paid):
    async with kernel_for(model := Model([call("refund", amount=50)]), refund) as kernel:
        [asked] = (await kernel.process_turn("s", "Refund me")).pending_approvals
        await kernel.deny("s", asked.call_id, "Too late.")
        with pytest.raises(InvalidCall, match="denied"):
            await kernel.approve("s", asked.call_id)
        assert (await kernel.resume_turn("s")).status == "completed"
    assert paid == [] and "Too late." in model.last


async def test_a_new_message_closes_the_call_and_its_approval_fits_no_later_one(refund, paid):
    async with kernel_for(model := Model([call("refund", amount=50), call("refund", amount=5000)]), refund) as kernel:
        first = await kernel.process_turn("s", "Refund me")
        await kernel.approve("s", first.pending_approvals[0].call_id)
        second = await kernel.process_turn("s", "No, wait")
        assert second.status == "awaiting_approval" and "not run" in model.last
        assert (await kernel.read_turn("s", first.turn_id)).status == "stopped"
        for stale in (first.pending_approvals[0].call_id, "c", ""):
            with pytest.raises(NotFound):
                await kernel.approve("s", stale)
    assert paid == []


async def test_a_fork_inherits_no_approval(refund, paid):
    async with kernel_for(Model([call("refund", amount=50)] * 2), refund) as kernel:
        [asked] = (await kernel.process_turn("s", "Refund me")).pending_approvals
        await kernel.approve("s", asked.call_id)
        await kernel.fork_session("s", "fork")
        [again] = (await kernel.resume_turn("fork")).pending_approvals
        with pytest.raises(NotFound):
            await kernel.approve("fork", asked.call_id)
    assert paid == [] and again.call_id != asked.call_id


@pytest.mark.parametrize("checkpoints", range(1, 5))
async def test_a_turn_that_is_withdrawn_from_the_queue_closes_no_approval(refund, checkpoints):
    gate = Gate(call("refund", amount=50))
    async with kernel_for(Model(gate), refund) as kernel:
        first = await kernel.start_turn("s", "Refund me")
        async with anyio.create_task_group() as group:
            group.start_soon(kernel.process_turn, "s", "Withdrawn")
            for _ in range(checkpoints):
                await anyio.lowlevel.checkpoint()
            group.cancel_scope.cancel()
        gate.open()
        await idle(kernel)
        assert (await kernel.read_turn("s", first.turn_id)).status == "awaiting_approval"
