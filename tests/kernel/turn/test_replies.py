"""Replies that cannot stand, calls that go round in circles, and what a resumed or repeated turn must be given."""

import itertools

import httpx
import pytest

from foldline.kernel import Agent, InvalidCall, RuntimeKernel, ToolContext, ToolError, TurnFailed, tool
from foldline.runtime import AssistantMessage, ModelSettings, Text, Thinking, ToolResult, UserMessage
from support.model import Gate, Model, call, chatter, kernel_for, logged, read

pytestmark = pytest.mark.anyio

EMPTY = ["", " \n", [Thinking("Hm.")], AssistantMessage((Thinking("Hm"),), finish="length"), AssistantMessage(())]


@pytest.mark.parametrize("empty", EMPTY)
async def test_an_empty_reply_is_asked_for_again_and_three_fail_the_turn(empty):
    async with kernel_for(Model([empty, "Here.", empty, empty, empty])) as kernel:
        assert (await kernel.process_turn("s", "Go")).text == "Here."
        with pytest.raises(TurnFailed, match="3 unusable replies"):
            await kernel.process_turn("s", "Again")


async def test_a_typed_answer_that_was_cut_off_is_not_taken_even_if_it_parses():
    async with kernel_for(Model([AssistantMessage((Text("12"),), finish="length"), "1234"])) as kernel:
        assert (await kernel.process_turn("s", "How many?", output_type=int)).output == 1234


async def test_a_sub_agents_answer_that_was_cut_off_is_an_error_result():
    scout = Agent(Model([AssistantMessage((Text("The files are a, b"),), finish="length")]), name="scout")
    async with kernel_for(Model([call("scout", task="List")]), scout) as kernel:
        await kernel.process_turn("s", "Go")
        [result] = await logged(kernel, ToolResult)
    assert result.is_error and "cut off" in result.text and "a, b" in result.text


def check():
    raise ToolError(f"Failed, request {next(check.ids)}.")


check.ids = itertools.count()


@pytest.mark.parametrize("between", [[], [call("read", tokens=1)]], ids=["alone", "with the same read"])
async def test_a_model_that_repeats_a_failing_call_is_told_and_then_stopped(between):
    async with kernel_for(model := Model(itertools.cycle([call("check"), *between])), check, read) as kernel:
        turn = await kernel.process_turn("s", "Go")
        failures = [result for result in await logged(kernel, ToolResult) if result.is_error]
    assert (turn.status, turn.reason) == ("limit_reached", "repeated_failure")
    assert len(failures) <= 7 and "has now failed 3 times" in model.last


async def test_to_change_something_and_try_again_is_no_repetition():
    steps = [step for seed in range(12) for step in (call("check"), call("read", tokens=5, seed=seed))]
    async with kernel_for(model := Model(steps), check, read) as kernel:
        assert (await kernel.process_turn("s", "Go")).status == "completed"
    assert "has now failed" not in model.last


async def test_a_credential_in_an_exception_reaches_only_the_application():
    def weather():
        request = httpx.Request("GET", "https://ann:pass0word@weather.invalid/now?appid=made0up0key0123")
        httpx.Response(401, request=request).raise_for_status()

    reports, model = [], Model([call("weather"), OSError("Authorization: Bearer made0up0key0123")])
    async with RuntimeKernel(Agent(model, tools=[weather]), store=":memory:", on_error=reports.append) as kernel:
        with pytest.raises(TurnFailed) as failure:
            await kernel.process_turn("s", "Go")
        seen = f"{await kernel.read_events('s')} {failure.value}"
    assert "401" in seen and "made0up0key0123" not in seen and "pass0word" not in seen
    assert [(report.session_id, report.source) for report in reports] == [("s", "tool"), ("s", "turn")]
    assert all("made0up0key0123" in str(report.error) and report.error.__traceback__ for report in reports)


@pytest.mark.parametrize("given", [{"deps": 7}, {"output_type": int}, {"settings": ModelSettings(temperature=0)}])
async def test_a_turn_does_not_go_on_without_what_it_began_with(given, tmp_path):
    @tool(needs_approval=True)
    def refund(context: ToolContext):
        seen.append(context.deps)

    seen, model = [], Model([call("refund"), "30"])
    async with kernel_for(model, refund, store=tmp_path / "db") as kernel:
        await kernel.import_messages("s", chatter(20))
        await kernel.approve("s", (await kernel.process_turn("s", "Go", **given)).pending_approvals[0].call_id)
        await kernel.compact_session("s")
    async with kernel_for(model, refund, store=tmp_path / "db") as kernel:
        with pytest.raises(InvalidCall, match=f"{next(iter(given))}="):
            await kernel.resume_turn("s")
        turn = await kernel.resume_turn("s", **given)
    assert seen == [given.get("deps")] and model.asked[-1].settings == given.get("settings")
    assert turn.output == (30 if "output_type" in given else None)


async def test_a_misspelt_keyword_raises():
    async with kernel_for(Model()) as kernel:
        with pytest.raises(TypeError, match="dep="):
            await kernel.resume_turn("s", dep=1)
        for prompt in "Go", None:
            with pytest.raises(TypeError, match="turnid="):
                await kernel.start_turn("s", prompt, turnid="t")


async def test_a_turn_id_used_again_with_another_prompt_raises():
    gate = Gate("Done.")
    async with kernel_for(Model(gate)) as kernel:
        await kernel.start_turn("s", "Pay 5", turn_id="t", context="Monday")
        with pytest.raises(InvalidCall, match="another prompt"):
            await kernel.start_turn("s", "Pay 500", turn_id="t")
        gate.open()
        with pytest.raises(InvalidCall, match="another prompt"):
            await kernel.process_turn("s", "Pay 500", turn_id="t")
        assert (await kernel.process_turn("s", "Pay 5", turn_id="t", context="Tuesday")).text == "Done."
        assert len(await logged(kernel, UserMessage)) == 2


async def test_a_turns_settings_lie_over_the_agents_and_do_not_reach_the_summarizer():
    async with kernel_for(model := Model(), settings=ModelSettings(temperature=0, top_p=0.5)) as kernel:
        await kernel.import_messages("s", chatter(20))
        await kernel.process_turn("s", "Go", settings=ModelSettings(temperature=1, max_output_tokens=50))
        await kernel.compact_session("s")
    assert model.asked[0].settings == ModelSettings(temperature=1, top_p=0.5, max_output_tokens=50)
    assert model.asked[0].max_output_tokens == 50 and model.summaries[0].settings is None


@pytest.mark.parametrize("quotes_another", [False, True])
async def test_a_tool_errors_text_is_exact_unless_it_may_quote_another_exception(quotes_another):
    def fail():
        raise ToolError(text) from (OSError(text) if quotes_another else None)

    text = "GET /now?appid=made0up0key0123 failed."
    async with kernel_for(Model([call("fail")]), fail) as kernel:
        await kernel.process_turn("s", "Go")
        assert ((await logged(kernel, ToolResult))[0].text == text) != quotes_another
