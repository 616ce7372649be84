"""A reply's calls run in the order written, and some wait for a person or a client."""

import anyio
import pytest

from foldline.kernel import (
    Agent,
    ExtractiveSummarizer,
    InvalidCall,
    NotFound,
    RuntimeKernel,
    ToolContext,
    ToolError,
    tool,
)
from foldline.providers import Fallback
from foldline.runtime import ApprovalRequested, ProviderError, ToolCall, ToolProgress, ToolResult
from support.model import Gate, Model, call, chatter, kernel_for, logged, read, words

pytestmark = pytest.mark.anyio


@pytest.fixture
def trace():
    return []


@pytest.fixture
def traced(trace):
    def make(name, **options):
        async def run(amount: int = 0):
            trace.append(f"{name}{amount or ''}(")
            for _ in range(20):
                await anyio.lowlevel.checkpoint()
            trace.append(")")
            return f"{name} {amount}"

        return tool(run, name=name, **options)

    return make


def calls(*names):
    return [call(name, str(number)) for number, name in enumerate(names)]


async def test_only_neighbours_that_are_marked_run_side_by_side(trace, traced):
    tools = traced("w"), traced("r", parallel=True), traced("s", safe_to_repeat=True)
    async with kernel_for(Model([calls("w", "w", "r", "s", "w", "r")]), *tools) as kernel:
        await kernel.process_turn("s", "Go")
    assert "".join(trace) in ("w()w()r(s())w()r()", "w()w()s(r())w()r()")


@pytest.mark.parametrize(("options", "order"), [({}, "a()a()"), ({"parallel": True}, "a(a())")])
async def test_sub_agents_run_side_by_side_only_if_their_tools_may(options, order, trace):
    met = anyio.Event()

    async def look():
        trace.append("a(")
        if options and len(trace) == 1:
            await met.wait()
        met.set()
        trace.append(")")

    model = Model(lambda request: call("look") if len(request.messages) == 1 else "Seen.")
    scout = Agent(model, tools=[tool(look, **options)], name="scout")
    async with kernel_for(Model([[call("scout", "1", task="A"), call("scout", "2", task="B")]]), scout) as kernel:
        await kernel.process_turn("s", "Go")
    assert "".join(trace) == order


async def test_calls_behind_an_approval_wait_for_it_even_across_a_restart(trace, traced, tmp_path):
    tools, model = (traced("w"), traced("pay", needs_approval=True)), Model([calls("w", "pay", "w")])
    async with kernel_for(model, *tools, store=tmp_path / "db") as kernel:
        [asked] = (await kernel.process_turn("s", "Go")).pending_approvals
        assert "".join(trace) == "w()"
    async with kernel_for(model, *tools, store=tmp_path / "db") as kernel:
        await kernel.approve("s", asked.call_id)
        await kernel.resume_turn("s")
    assert "".join(trace) == "w()pay()w()"


async def test_a_stop_says_which_calls_may_have_run_and_which_have_not(traced):
    gate = Gate()
    async with kernel_for(Model([calls("w", "wait", "w")]), traced("w"), gate.tool) as kernel:
        await kernel.start_turn("s", "Go")
        await gate.reached.wait()
        await kernel.stop("s")
        done, running, queued = (result.text for result in await logged(kernel, ToolResult))
    assert done == "w 0" and "outcome unknown" in running and queued == "The call was not run."


async def test_the_result_of_a_tool_that_has_finished_is_kept_when_the_turn_is_stopped():
    async def pay(context: ToolContext):
        with anyio.CancelScope(shield=True):
            await context.kernel.stop("s")
        return f"Receipt 991. {words(5000)}"  # It must be clipped before it is logged, which takes a thread.

    async with kernel_for(Model([call("pay")], 4000), pay) as kernel:
        assert (await kernel.process_turn("s", "Go")).status == "stopped"
        [result] = await logged(kernel, ToolResult)
    assert result.text.startswith("Receipt 991.") and not result.is_error


async def test_an_approval_can_edit_the_arguments_and_the_model_is_told(trace, traced):
    async with kernel_for(model := Model([call("pay", amount=500)]), traced("pay", needs_approval=True)) as kernel:
        [asked] = (await kernel.process_turn("s", "Go")).pending_approvals
        with pytest.raises(InvalidCall, match=r"\$\.amount"):
            await kernel.approve("s", asked.call_id, {"amount": "plenty"})
        for _ in range(2):
            await kernel.approve("s", asked.call_id, {"amount": 20})
        with pytest.raises(InvalidCall, match="other arguments"):
            await kernel.approve("s", asked.call_id)
        await kernel.resume_turn("s")
    assert trace == ["pay20(", ")"] and model.last.endswith('in place of yours: {"amount":20}')


async def test_the_streamed_id_approves_its_own_call_and_never_a_later_one(trace, traced):
    model = Model([call("pay", amount=1), call("pay", amount=5000)])
    async with kernel_for(model, traced("pay", needs_approval=True)) as kernel:
        await kernel.process_turn("s", "Go")
        [first] = await logged(kernel, ApprovalRequested)
        await kernel.approve("s", first.call_id)
        await kernel.resume_turn("s")
        with pytest.raises(NotFound):
            await kernel.approve("s", first.call_id)
        await kernel.approve("s", (await logged(kernel, ApprovalRequested))[-1].call_id)
        await kernel.resume_turn("s")
    assert trace[::2] == ["pay1(", "pay5000("]


async def test_external_calls_are_answered_from_any_process_and_never_run(trace, traced, tmp_path):
    tools, store = (traced("ask", external=True), traced("w")), tmp_path / "db"
    model = Model([[call("ask", "a", amount=1), call("ask", "b"), call("w", "c")]])
    async with kernel_for(model, *tools, store=store) as kernel, RuntimeKernel(store=store) as other:
        turn = await kernel.process_turn("s", "Go")
        first, second = turn.pending_results
        assert (turn.status, first.name, first.arguments) == ("awaiting_result", "ask", {"amount": 1})
        await other.submit_result("s", second.call_id, ToolError("The user left."))
        assert (await kernel.resume_turn("s")).pending_results == (first,) and trace == []
        await other.submit_result("s", first.call_id, {"city": "Oslo"})
        for call_id in first.call_id, "c", "":
            with pytest.raises(NotFound):
                await other.submit_result("s", call_id, "Again")
        assert (await kernel.resume_turn("s")).status == "completed"
    shown = [(message.text, message.is_error) for message in model.asked[-1].messages[2:]]
    assert shown == [('{"city":"Oslo"}', False), ("The user left.", True), ("w 0", False)]


async def test_an_external_call_is_handed_out_only_if_it_is_valid_and_approved(traced):
    model = Model([call("ask", amount="x"), call("ask", amount=9)], 4000)
    async with kernel_for(model, traced("ask", external=True, needs_approval=True)) as kernel:
        turn = await kernel.process_turn("s", "Go")
        assert "invalid" in model.last and not turn.pending_results
        await kernel.approve("s", turn.pending_approvals[0].call_id, {"amount": 3})
        [asked] = (await kernel.resume_turn("s")).pending_results
        assert asked.arguments == {"amount": 3}
        await kernel.submit_result("s", asked.call_id, words(20_000))
        assert (await kernel.resume_turn("s")).status == "completed"
    assert not model.refused and "characters omitted" in model.last


async def test_a_new_message_closes_an_external_call(traced):
    async with kernel_for(model := Model([call("ask")]), traced("ask", external=True)) as kernel:
        first = await kernel.process_turn("s", "Go")
        await kernel.process_turn("s", "Never mind")
        first = await kernel.read_turn("s", first.turn_id)
    assert (first.status, first.pending_results) == ("stopped", ()) and "outcome unknown" in model.last


async def test_progress_from_a_tool_and_from_a_sub_agent_reaches_readers_and_is_not_logged():
    async def build(context: ToolContext):
        await context.progress("3 of 9 built")

    scout = Agent(Model([call("build")]), tools=[build], name="scout")
    async with kernel_for(Model([call("build", "1"), call("scout", "2", task="Go")]), build, scout) as kernel:
        async with kernel.stream_turn("s", "Go") as stream:
            progress = [update async for update in stream if isinstance(update, ToolProgress)]
        assert "3 of 9" not in str(await kernel.read_events("s"))
    assert progress == [
        ToolProgress("1", "build", "3 of 9 built"),
        ToolProgress("2", "scout", "scout calls build"),
        ToolProgress("2", "scout", "scout: 3 of 9 built"),
    ]


@pytest.mark.parametrize("written", ["{'amount': 5}", '{"amount": "5"}', '{"arguments": {"amount": 5}}'])
async def test_the_arguments_that_are_shown_are_those_that_were_validated(written, traced):
    model = Model([ToolCall("c", "ask", written)])
    async with kernel_for(model, traced("ask", external=True, needs_approval=True)) as kernel:
        [asked] = (await kernel.process_turn("s", "Go")).pending_approvals
        await kernel.approve("s", asked.call_id)
        [handed_out] = (await kernel.resume_turn("s")).pending_results
    assert asked.arguments == handed_out.arguments == {"amount": 5}


async def test_a_predicate_that_fails_is_reported(traced):
    reports, agent = (
        [],
        Agent(Model([call("pay")]), tools=[traced("pay", needs_approval=lambda given: given["amuont"])]),
    )
    async with RuntimeKernel(agent, store=":memory:", on_error=reports.append) as kernel:
        assert (await kernel.process_turn("s", "Go")).status == "awaiting_approval"
    assert [type(report.error) for report in reports] == [KeyError]


async def test_an_approval_that_comes_while_a_neighbour_still_runs_needs_no_resuming(trace, traced):
    gate, model = Gate(), Model([calls("wait", "pay")])
    async with kernel_for(model, gate.tool, traced("pay", needs_approval=True), parallel_tools=True) as kernel:
        async with kernel.stream_turn("s", "Go") as stream:
            async for update in stream:
                if isinstance(update, ApprovalRequested):
                    await gate.reached.wait()
                    await kernel.approve("s", update.call_id)
                    gate.open()
        assert (stream.turn.status, trace) == ("completed", ["pay(", ")"])


async def test_a_turn_can_be_resumed_after_its_provider_has_fallen_back(traced):
    down, up = Model(lambda request: ProviderError("Down.", "capacity"), name="a"), Model([call("pay")], name="b")
    async with kernel_for(Fallback(down, up), traced("pay", needs_approval=True)) as kernel:
        await kernel.approve("s", (await kernel.process_turn("s", "Go")).pending_approvals[0].call_id)
        assert (await kernel.resume_turn("s")).status == "completed"


@pytest.mark.parametrize("fold", ["prune", "checkpoint"])
async def test_after_a_fold_an_edited_call_still_reads_as_it_ran(fold):
    pay = tool(lambda dollars: f"Paid. {words(400)}", name="pay", needs_approval=True)
    model = Model([call("pay", dollars=9000), *[call("read", tokens=1500)] * 20 * (fold == "prune")], 32_000)
    async with kernel_for(model, pay, read) as kernel:
        await kernel.approve("s", (await kernel.process_turn("s", "Go")).pending_approvals[0].call_id, {"dollars": 25})
        await kernel.resume_turn("s")
        if fold == "checkpoint":
            await kernel.import_messages("s", chatter(20))
            await kernel.compact_session("s", summarize=ExtractiveSummarizer())
        text = str(await kernel.read_context("s"))
    if fold == "prune":
        assert "Paid." not in text and '{"dollars":25}' in text
    else:
        assert "pay(dollars=25)" in text and "9000" not in text
