import asyncio
import dataclasses
import sys
import threading

import anyio
import msgspec
import pydantic
import pytest

from foldline.kernel import ToolContext, ToolError, TurnFailed, tool
from foldline.runtime import AssistantMessage, ToolCall, ToolResult
from support.model import Model, call, kernel_for, logged, read

pytestmark = pytest.mark.anyio


async def results_of(calls, *tools, **options):
    async with kernel_for(Model([calls]), *tools) as kernel:
        assert (await kernel.process_turn("s", "Go", **options)).status == "completed"
        return await logged(kernel, ToolResult)


async def test_calls_run_side_by_side_and_their_results_are_shown_in_order():
    meeting, met = threading.Barrier(2, timeout=10), anyio.Event()

    async def last():
        await met.wait()
        return "last"

    def meet(name: str):
        meeting.wait()
        anyio.from_thread.run_sync(met.set)
        return name

    model = Model([[call("last", "1"), call("meet", "2", name="a"), call("meet", "2", name="b")]])
    async with kernel_for(model, last, meet, parallel_tools=True) as kernel:
        await kernel.process_turn("s", "Go")
    assert [message.text for message in model.asked[-1].messages[2:]] == ["last", "a", "b"]


@pytest.mark.parametrize(
    ("made", "said"),
    [
        (call("read", tokens="many"), "$.tokens"),
        (call("read"), "missing required field `tokens`"),
        (call("read", tokens=1, other=2), "unknown field `other`"),
        (ToolCall("c", "read", '{"tokens": '), "invalid"),
        (ToolCall("c", "read", "[" * 100_000), "invalid"),
        (call("no such.tool"), "The tools are: read"),
        (call("read_history", seq="x"), "$.seq"),
    ],
)
async def test_a_bad_call_gets_an_error_that_the_model_can_act_on(made, said):
    [result] = await results_of(made, read)
    assert result.is_error and said in result.text


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (KeyError("city"), "KeyError: 'city'"),
        (ToolError("No seats."), "No seats."),
        (ExceptionGroup("many", [OSError("disk")]), "OSError: disk"),
        (SystemExit(2), "SystemExit"),
        (BaseException("panic"), "panic"),
        (asyncio.CancelledError(), "CancelledError"),
    ],
)
async def test_whatever_a_tool_raises_becomes_its_result(error, said):
    async def fail():
        raise error

    [result] = await results_of(call("fail"), fail)
    assert result.is_error and said in result.text


async def test_a_sync_tool_that_exits_ends_only_itself():
    [result] = await results_of(call("leave"), tool(lambda: sys.exit(3), name="leave"))
    assert result.is_error


async def test_a_tool_that_takes_too_long_is_timed_out():
    @tool(timeout=0.01)
    async def hang():
        await anyio.sleep_forever()

    [result] = await results_of(call("hang"), hang)
    assert result.is_error and "timed out" in result.text


@dataclasses.dataclass
class Plain:
    x: int


class Struct(msgspec.Struct):
    x: int


class Pydantic(pydantic.BaseModel):
    x: int


@pytest.mark.parametrize("kind", [Plain, Struct, Pydantic])
async def test_a_typed_answer_is_asked_for_again_until_it_is_valid(kind):
    async with kernel_for(model := Model(["Two.", '{"x": "?"}', '```json\n{"x": 2}\n```'])) as kernel:
        assert (await kernel.process_turn("s", "How many?", output_type=kind)).output == kind(x=2)
    assert '"required":["x"]' in model.last and "does not match the schema" in model.last


async def test_retries_for_a_typed_answer_are_bounded():
    async with kernel_for(model := Model(), output_type=Plain) as kernel:
        with pytest.raises(TurnFailed, match="3 unusable replies"):
            await kernel.process_turn("s", "How many?")
    assert len(model.asked) == 3


async def test_a_tool_can_use_its_own_session_but_not_wait_for_itself():
    async def busy(context: ToolContext[dict]):
        kernel, session = context.kernel, context.session_id
        await kernel.pin(session, context.deps["rule"])
        await kernel.steer(session, "Hurry.")
        await kernel.compact_session(session)
        assert (await kernel.read_turn(session, context.turn_id)).status == "running"
        await kernel.process_turn(session, "Nested")

    [result] = await results_of(call("busy"), busy, deps={"rule": "Be kind."})
    assert "would wait for the turn" in result.text


async def test_a_call_that_was_cut_off_is_never_run():
    ran = []
    [result] = await results_of(
        AssistantMessage((call("erase"),), finish="length"), tool(lambda: ran.append(1), name="erase")
    )
    assert "not run" in result.text and not ran
