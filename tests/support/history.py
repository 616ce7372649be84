"""Short ways to write a history of messages."""

import json

from msgspec.structs import replace

from foldline.runtime import AssistantMessage, Text, ToolCall, ToolResult, UserMessage


def asks(text, kind="request"):
    return UserMessage((Text(text),), kind)


def says(text):
    return AssistantMessage((Text(text),))


def uses(tool, result="done", *, failed=False, **arguments):
    """A call and its result."""
    call = ToolCall("c", tool, json.dumps(arguments))
    return [AssistantMessage((call,)), ToolResult("c", (Text(result),), tool, failed)]


def numbered(events, first=1):
    return [replace(event, seq=seq) for seq, event in enumerate(events, first)]
