import pytest

from foldline.kernel import Agent, Blocked, Hooks, RuntimeKernel, tool
from foldline.runtime import HandedOff, ToolResult
from support.model import Model, call, chatter, logged, read
from support.promises import check_requests

pytestmark = pytest.mark.anyio

TRANSFER = call("transfer_to_billing", "t")


def team(first, second=(), paid=None, **options):
    refund = tool(lambda amount: paid.append(amount), name="refund", needs_approval=True)
    billing = Agent(Model(second, name="b"), "Bill.", [refund], name="billing", handoffs=[lambda: triage])
    triage = Agent(Model(first, name="a"), "Sort.", [read], name="triage", handoffs=[billing], **options)
    return triage, billing


async def test_the_session_stays_with_the_new_agent_across_folds_restarts_and_approvals(tmp_path):
    paid, store = [], tmp_path / "db"
    triage, billing = team([TRANSFER], [call("refund", amount=50), "Refunded.", "Still billing."], paid)
    async with RuntimeKernel(triage, store=store) as kernel:
        await kernel.import_messages("s", chatter(20))
        [asked] = (await kernel.process_turn("s", "Refund me")).pending_approvals
        assert (await kernel.compact_session("s")).kind == "compacted"
    async with RuntimeKernel(triage, store=store) as kernel:
        await kernel.approve("s", asked.call_id)
        assert (await kernel.resume_turn("s")).text == "Refunded."
        await kernel.import_messages("s", chatter(20))
        await kernel.compact_session("s")
    async with RuntimeKernel(triage, store=store) as kernel:
        assert (await kernel.process_turn("s", "Thanks")).text == "Still billing."
        assert (await kernel.read_context("s")).handed_to == "billing"
        await check_requests(kernel, "s", [*triage.provider.asked, *billing.provider.asked])
    assert paid == [50] and {request.instructions for request in billing.provider.asked} == {"Bill."}


async def test_a_worker_whose_view_is_old_still_finds_the_new_agent(tmp_path):
    triage, _ = team(["Hello.", TRANSFER], ["Billing.", "Billing again."])
    async with RuntimeKernel(triage, store=tmp_path / "db") as one, RuntimeKernel(triage, store=tmp_path / "db") as two:
        texts = [(await kernel.process_turn("s", "Go")).text for kernel in (one, two, one)]
    assert texts == ["Hello.", "Billing.", "Billing again."]


async def test_an_agent_can_hand_back_and_a_rewind_undoes_a_hand_off():
    triage, _ = team([TRANSFER, "Triage.", "Triage still."], ["Billing.", call("transfer_to_triage")])
    async with RuntimeKernel(triage, store=":memory:") as kernel:
        first = await kernel.process_turn("s", "Go")
        second = await kernel.process_turn("s", "Back")
        assert (first.text, second.text) == ("Billing.", "Triage.")
        await kernel.rewind("s", second.turn_id)
        assert (await kernel.read_context("s")).handed_to == "billing"
        await kernel.rewind("s", first.turn_id)
        assert (await kernel.process_turn("s", "Anew")).text == "Triage still."


async def test_the_other_calls_of_the_reply_run_first_and_only_one_hand_off_counts():
    triage, _ = team([[TRANSFER, call("read", "r", tokens=1), call("transfer_to_billing", "again")]])
    async with RuntimeKernel(triage, store=":memory:") as kernel:
        await kernel.process_turn("s", "Go")
        results = [(result.call_id, result.is_error) for result in await logged(kernel, ToolResult)]
        assert results == [("r", False), ("t", False), ("again", True)] and len(await logged(kernel, HandedOff)) == 1


async def test_the_first_agents_hooks_stay_in_force_and_can_prevent_a_hand_off():
    class Guard(Hooks):
        async def on_input(self, context, text):
            seen.append(context.agent)
            return text

        async def around_tool(self, context, tool_call, call):
            if len(seen) == 1:
                raise Blocked("Not yet.")
            return await call()

    seen = []
    triage, _ = team([TRANSFER, "Triage.", TRANSFER], ["Billing.", "Billing."], hooks=[Guard()])
    async with RuntimeKernel(triage, store=":memory:") as kernel:
        assert [(await kernel.process_turn("s", "Go")).text for _ in range(3)] == ["Triage.", "Billing.", "Billing."]
    assert seen == ["triage", "triage", "billing"]


async def test_an_agent_that_is_no_longer_there_strands_no_session():
    triage, _ = team([TRANSFER])
    async with RuntimeKernel(triage, store=":memory:") as kernel:
        await kernel.process_turn("s", "Go")
        assert (await kernel.process_turn("s", "Go", agent=Agent(Model(["Other."])))).text == "Other."


async def test_the_typed_answer_that_was_asked_for_is_still_given_after_a_hand_off():
    triage, billing = team([TRANSFER], ["[1, 2]"], output_type=list[int])
    async with RuntimeKernel(triage, store=":memory:") as kernel:
        assert (await kernel.process_turn("s", "Go")).output == [1, 2]
    assert "JSON Schema" in billing.provider.asked[0].instructions


def test_two_agents_of_one_name_are_refused():
    with pytest.raises(ValueError, match="name="):
        Agent(Model(), handoffs=[Agent(Model())])


async def test_a_turn_reads_back_with_the_output_type_of_the_agent_that_answered():
    billing = Agent(Model(["[1, 2]"], name="b"), name="billing", output_type=list[int])
    async with RuntimeKernel(Agent(Model([TRANSFER]), handoffs=[billing]), store=":memory:") as kernel:
        turn = await kernel.process_turn("s", "Go")
        assert turn.output == [1, 2] and await kernel.read_turn("s", turn.turn_id) == turn
