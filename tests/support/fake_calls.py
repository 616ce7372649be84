"""Short ways to call a provider with no kernel."""

import json

from foldline.runtime import (
    AssistantMessage,
    Media,
    Request,
    Text,
    TextDelta,
    TextReset,
    Thinking,
    ToolCall,
    ToolResult,
    ToolSpec,
    UserMessage,
)

from .fake_anthropic import FakeAnthropic
from .fake_chat import FakeChat
from .fake_responses import FakeResponses

FAKES = [FakeChat, FakeResponses, FakeAnthropic]
LOOKUP = ToolSpec("lookup", "Look something up.", '{"type":"object","properties":{"query":{"type":"string"}}}')
CALL = ToolCall("call_1", "lookup", '{"query":"tides"}')
PICTURE = Media("image/png", b"\x89PNG pixels")
PDF = Media("application/pdf", b"%PDF-1.7", "report.pdf")


def parts(items):
    return tuple(Text(item) if isinstance(item, str) else item for item in items)


def user(*items):
    return UserMessage(parts(items))


def assistant(*items, finish="stop"):
    return AssistantMessage(parts(items), finish=finish)


def result(call, *items, is_error=False):
    return ToolResult(call.id, parts(items), call.name, is_error)


async def ask(provider, *messages, deltas=None, **fields):
    """One request, after which the provider is closed."""
    try:
        request = Request(list(messages) or [user("Hello")], **fields)
        return await provider.generate(request, (deltas if deltas is not None else []).append)
    finally:
        await provider.aclose()


def shown(deltas):
    """What a reader of the stream is left with."""
    text = ""
    for delta in deltas:
        text = "" if isinstance(delta, TextReset) else text + (delta.text if isinstance(delta, TextDelta) else "")
    return text


def obliging(body):
    """A script that does what the conformance checks ask of a model."""
    last = json.dumps((body.get("messages") or body["input"])[-1])
    if "Weather in Paris" in last:
        return [Thinking("I should look."), ToolCall("call_paris", "get_weather", '{"city":"Paris"}')]
    return assistant("Once upon a", finish="length") if "long story" in last else 'Hello, "wörld"\u2028 🙂'
