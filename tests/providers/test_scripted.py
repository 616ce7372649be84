import pytest

from foldline.providers import ScriptedProvider
from foldline.runtime import ProviderError, Request, Text, Thinking, ThinkingDelta, Usage
from foldline.runtime.log.events import AssistantMessage
from support.fake_calls import CALL, shown, user

pytestmark = pytest.mark.anyio


async def reply(provider, text="Hello", deltas=None, **fields):
    return await provider.generate(Request([user(text)], **fields), ([] if deltas is None else deltas).append)


async def test_each_form_of_reply_is_played_in_order():
    whole = AssistantMessage((Text("Cut"),), Usage(7, 3), "length")
    provider = ScriptedProvider(["Hi", CALL, ["Looking.", CALL], whole, KeyError("boom")])
    assert [(await reply(provider)).parts for _ in range(3)] == [(Text("Hi"),), (CALL,), (Text("Looking."), CALL)]
    assert await reply(provider) == whole
    with pytest.raises(KeyError):
        await reply(provider)
    with pytest.raises(ProviderError, match="no reply left for request 6"):
        await reply(provider)


async def test_text_and_thinking_are_streamed_and_thinking_is_tagged():
    deltas = []
    message = await reply(ScriptedProvider([[Thinking("Hmm"), " two  words\n"]], name="mine"), deltas=deltas)
    assert deltas[0] == ThinkingDelta("Hmm")
    assert (len(deltas), shown(deltas)) == (4, " two  words\n")
    assert message.parts[0].origin == "mine"


async def test_a_function_sees_the_request_whether_sync_or_async():
    async def later(request):
        return request.messages[-1].text * 2

    assert (await reply(ScriptedProvider(later), "ab")).text == "abab"
    assert (await reply(ScriptedProvider(lambda request: request.instructions), instructions="Rule")).text == "Rule"


async def test_requests_are_recorded_as_they_were_and_usage_grows_with_them():
    provider, request = ScriptedProvider(["a", "b"]), Request([user("one two three")])
    first = await provider.generate(request, print)
    request.messages.extend([first, user("four " * 100)])
    second = await provider.generate(request, print)
    assert [len(each.messages) for each in provider.requests] == [1, 3]
    assert 100 < second.usage.input_tokens - first.usage.input_tokens < 120


async def test_an_oversized_request_is_refused_and_uses_up_no_reply():
    provider = ScriptedProvider(["Fits"], context_window=100)
    with pytest.raises(ProviderError) as long_input:
        await reply(provider, "word " * 200)
    with pytest.raises(ProviderError) as high_cap:
        await reply(provider, "word " * 50, max_output_tokens=60)
    assert (long_input.value.kind, long_input.value.window, high_cap.value.kind) == (
        "context",
        100,
        "input_plus_output",
    )
    assert (await reply(provider)).text == "Fits"


async def test_a_malformed_script_is_explained():
    with pytest.raises(TypeError, match=r"pass \['Hi'\]"):
        ScriptedProvider("Hi")
    with pytest.raises(TypeError, match="not None"):
        await reply(ScriptedProvider(lambda request: None))
