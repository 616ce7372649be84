"""What the providers send, and what the fakes answer, are held to the types in the official SDKs."""

import collections.abc
import functools
import importlib
import json
import types
import typing

import pydantic
import pytest
import typing_extensions

from foldline.runtime import Request, Thinking, ToolCall
from support.fake_anthropic import FakeAnthropic
from support.fake_calls import CALL, LOOKUP, PDF, PICTURE, ask, assistant, result, user
from support.fake_chat import FakeChat
from support.fake_responses import FakeResponses
from support.fake_server import Stream

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

TYPES = {
    FakeChat: (
        "openai.types.chat.completion_create_params:CompletionCreateParamsStreaming",
        "openai.types.chat:ChatCompletionChunk",
    ),
    FakeResponses: (
        "openai.types.responses.response_create_params:ResponseCreateParamsStreaming",
        "openai.types.responses:ResponseStreamEvent",
    ),
    FakeAnthropic: (
        "anthropic.types.beta.message_create_params:MessageCreateParamsStreaming",
        "anthropic.types.beta:BetaRawMessageStreamEvent",
    ),
}
hints = functools.cache(lambda shape: typing_extensions.get_type_hints(shape, include_extras=True))


def sdk(name):
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)


def fits(value, shape):
    """Stricter than pydantic, which lets unknown keys pass and puts off checking an `Iterable`."""
    origin, arguments = typing.get_origin(shape), typing.get_args(shape)
    if origin in (typing.Required, typing.Annotated):
        return fits(value, arguments[0])
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, option) for option in arguments)
    if origin is typing.Literal:
        return value in arguments
    if typing_extensions.is_typeddict(shape):
        fields = hints(shape)
        required = {key for key, field in fields.items() if typing.get_origin(field) is typing.Required}
        known = isinstance(value, dict) and required <= value.keys() <= fields.keys()
        return known and all(fits(item, fields[key]) for key, item in value.items())
    if origin in (list, collections.abc.Iterable):
        return isinstance(value, list) and all(fits(item, arguments[0]) for item in value)
    return isinstance(value, origin or shape)


async def test_requests_and_fake_replies_fit_the_official_types(fake_class):
    answers = []

    class Recording(fake_class):
        def post(self, *args):
            answers.append(super().post(*args))
            return answers[-1]

    other = ToolCall("call_2", "lookup")
    thinking = [] if fake_class is FakeChat else [Thinking("Hmm.")]  # Chat's reasoning fields are not OpenAI's.
    with Recording([[*thinking, "Looking.", CALL, other], assistant("Cut", finish="length")]) as fake:
        provider = fake.provider(max_output_tokens=100, reasoning_effort="low")
        setup = {"instructions": "Be brief.", "tools": [LOOKUP]}
        history = [user("Hello"), assistant("Yes?"), user("See", PICTURE, PDF)]
        history.append(await ask(provider, *history, **setup))
        history += [result(CALL, "Found", PICTURE, PDF), result(other, is_error=True)]
        await ask(provider, *history, **setup)
        if fake_class is not FakeChat:
            state, _ = await provider.compact(Request(history, **setup), "tides")
            await ask(provider, native=state, **setup)

    request_type, event_type = map(sdk, TYPES[fake_class])
    events = pydantic.TypeAdapter(event_type)
    assert not fits({**fake.requests[0], "tools": [{"nmae": "lookup"}]}, request_type)
    for request, answer in zip(fake.requests, answers, strict=True):
        if not isinstance(answer, Stream):
            assert fits(request, sdk("openai.types.responses:ResponseCompactParams"))
            assert sdk("openai.types.responses:CompactedResponse").model_validate(answer.body).output
            continue
        assert fits(request, request_type), request
        for line in answer.chunks[0].decode().split("\n"):
            if line.startswith("data: {") and (event := json.loads(line[6:])).get("type") != "ping":
                events.validate_python(event)
