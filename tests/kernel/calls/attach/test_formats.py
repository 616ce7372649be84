import pytest

from foldline.runtime import Media, Text, Thinking, ToolResult, ToolSpec, Usage
from support.loops import AnthropicLoop, ResponsesLoop
from support.model import call, chatter

pytestmark = pytest.mark.anyio

GO = {"role": "user", "content": "Go"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize(("loop_class", "seal"), [(AnthropicLoop, "signature"), (ResponsesLoop, "encrypted_content")])
async def test_signed_thinking_goes_back_until_a_fold(kernel, loop_class, seal):
    loop = loop_class()
    session = kernel.attach("s", context_window=16_000, format=loop.format, instructions="Be brief.")
    await session.append([*chatter(20), GO])
    for step in range(3):
        await loop.ask(session, [Thinking(f"Thought {step}"), call("read", f"c{step}")])
        session = kernel.attach("s", context_window=16_000, format=loop.format)
        await loop.answer(session, f"c{step}", "done")
    assert loop.last.count(seal) == 2
    session.configure(instructions="Be thorough.")
    await loop.ask(session, [Thinking("Anew"), call("read", "c3")])
    assert seal not in loop.last
    assert ("Continue." in loop.last) == (loop_class is AnthropicLoop), "Anthropic needs a new turn to begin."
    await loop.answer(session, "c3", "done")
    await loop.ask(session)
    assert loop.last.count(seal) == 1
    assert (await session.compact()).kind == "compacted"
    await session.append(GO)
    await loop.ask(session)
    assert seal not in loop.last


async def test_thinking_in_a_history_that_is_taken_in_goes_back(kernel):
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "abc"}
    history = [
        GO,
        {"role": "assistant", "content": [thinking, {"type": "tool_use", "id": "a", "name": "read", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "done"}]},
    ]
    session = kernel.attach("s", context_window=8000, format="anthropic", tools=[{"name": "read", "input_schema": {}}])
    await session.append([{"role": "system", "content": "Be brief."}, *history])
    assert (await session.prepare(), session.instructions) == (history, "Be brief.")


async def test_a_result_with_an_image_makes_a_valid_request_in_any_format(kernel, loop_class):
    loop = loop_class()
    session = kernel.attach("s", context_window=16_000, format=loop.format)
    await session.append(GO)
    await loop.ask(session, [call("shoot", "a"), call("read", "b")])
    await session.append([ToolResult("a", (Media("image/png", b"png"),)), ToolResult("b", (Text("x"), Text("y")))])
    await loop.ask(session)
    assert "cG5n" in loop.last


async def test_the_output_of_a_response_cannot_be_appended_in_pieces(kernel):
    session = kernel.attach("s", context_window=8000, format="responses")
    first, second = ({"type": "function_call", "call_id": id, "name": "read", "arguments": "{}"} for id in "ab")
    for piece in first, {"type": "reasoning", "id": "rs_1", "summary": []}:
        await session.append([GO, piece])
        with pytest.raises(ValueError, match="in one call"):
            await session.append(second)


@pytest.mark.parametrize(
    "usage",
    [
        Usage(100, 7, 60),
        {"prompt_tokens": 100, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 60}},
        {"input_tokens": 100, "output_tokens": 7, "input_tokens_details": {"cached_tokens": 60}},
        {"input_tokens": 40, "output_tokens": 7, "cache_read_input_tokens": 60},
    ],
)
async def test_each_apis_usage_is_read(kernel, usage):
    await kernel.attach("s", context_window=8000).append([GO, {"role": "assistant", "content": "OK"}], usage=usage)
    assert await kernel.read_usage("s") == Usage(100, 7, 60)


async def test_a_whole_response_of_the_sdk_is_taken(kernel):
    from openai.types.chat import ChatCompletion

    message = {"role": "assistant", "content": "OK"}
    choice = {"index": 0, "finish_reason": "length", "message": {**message, "tool_calls": []}}
    usage = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}
    response = ChatCompletion(id="1", object="chat.completion", created=1, model="m", choices=[choice], usage=usage)
    session = kernel.attach("s", context_window=8000)
    _, reply = await session.append([GO, response])
    assert (reply.usage, reply.finish, await session.prepare()) == (Usage(9, 1), "length", [GO, message])


async def test_tools_are_offered_in_the_loops_format_and_are_logged(kernel, loop_class):
    loop, spec = loop_class(), ToolSpec("read", "Read.", '{"type":"object","properties":{}}')
    tools = kernel.attach("s", context_window=8000, format=loop.format, tools=[spec]).tools
    session = kernel.attach("s", context_window=8000, format=loop.format, tools=tools)
    await session.append(GO)
    await loop.ask(session)
    offered = (await kernel.read_context("s")).tools
    assert session.tools == tools and offered[0] == spec
    assert [tool.name for tool in offered] == ["read", "search_history", "read_history"]
