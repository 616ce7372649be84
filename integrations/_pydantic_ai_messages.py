"""Converts between pydantic-ai's messages and events.

A response is one event. A request is one for each of its parts, of which the last also keeps the request's own fields.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic_ai import messages as theirs

from foldline.runtime import (
    AssistantMessage,
    Media,
    Message,
    Opaque,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)

from ._originals import Originals, json_text, storable, texts

ORIGINALS = Originals("pydantic-ai")

Json = dict[str, Any]


def system_prompts(first: theirs.ModelMessage) -> list[theirs.SystemPromptPart]:
    return [part for part in first.parts if isinstance(part, theirs.SystemPromptPart)]


def events_of(message: theirs.ModelMessage, *, is_first: bool) -> list[Message]:
    [fields] = theirs.ModelMessagesTypeAdapter.dump_python([message], mode="json", fallback=repr)
    if isinstance(message, theirs.ModelResponse):
        spent = message.usage
        usage = Usage(spent.input_tokens, spent.output_tokens, spent.cache_read_tokens, spent.cache_write_tokens)
        finish: Any = "length" if message.finish_reason == "length" else "stop"
        reply = AssistantMessage(tuple(_reply_parts(message, fields["parts"])), usage, finish)
        return [ORIGINALS.keep(reply, fields, fields["timestamp"])]
    events = []
    parts = fields.pop("parts")
    for part, original in zip(message.parts, parts, strict=True):
        identity = original.get("timestamp") or fields["timestamp"] or ""
        request = storable(fields) if original is parts[-1] else None
        events.append(ORIGINALS.keep(_event_of(part, original, is_first), original, identity, request=request))
    return events


def _event_of(part: theirs.ModelRequestPart, original: Json, is_first: bool) -> Message:
    match part:
        case theirs.UserPromptPart(content=content):
            return UserMessage(_content([content] if isinstance(content, str) else content))
        case theirs.SystemPromptPart():
            return UserMessage(_content([part.content]), "system" if is_first else "notice")
        case theirs.ToolReturnPart():
            items = part.content_items(mode="str", wrap_if_error=False) if part.files else None
            result = _content(items or [part.model_response_str(wrap_if_error=False)])
            return ToolResult(part.tool_call_id, result or (Text("(empty)"),), is_error=part.outcome != "success")
        case theirs.RetryPromptPart() if part.tool_name:
            return ToolResult(part.tool_call_id, _content([part.model_response()]), is_error=True)
    # Feedback on an answer, a change of tools, and so on.
    said = original.get("content")
    return UserMessage(tuple(texts(said) if isinstance(said, str) else ()) or (Text(json_text(original)),), "notice")


def _content(items: Iterable[object]) -> tuple[Text | Media, ...]:
    parts: list[Text | Media] = []
    for item in items:
        match item:
            case str(text) | theirs.TextContent(content=text):
                parts += texts(text)
            case theirs.BinaryContent() if item.data:
                parts.append(Media(item.media_type, item.data))
            case theirs.FileUrl():
                parts += texts(f"[{item.kind}: {item.url}]")  # type: ignore[attr-defined]
            case theirs.CachePoint():
                pass
            case _:
                parts += texts(str(item))
    return tuple(parts)


def _reply_parts(reply: theirs.ModelResponse, originals: list[Json]) -> Iterator[Text | Thinking | Opaque | ToolCall]:
    for part, original in zip(reply.parts, originals, strict=True):
        match part:
            case theirs.TextPart():
                yield from texts(part.content)
            case theirs.ThinkingPart():
                yield Thinking(storable(part.content), ORIGINALS.name)
            case theirs.ToolCallPart():
                arguments = storable(part.args) if isinstance(part.args, str) else json_text(original["args"] or {})
                yield ToolCall(part.tool_call_id, part.tool_name, arguments or "{}")
            case _:
                yield Opaque(ORIGINALS.name, json_text(original))


def as_shown(view: Sequence[Message]) -> list[theirs.ModelMessage]:
    """For a request. A message that the view has changed is written anew, from what it shows."""
    return _messages(ORIGINALS.shown(view))


def as_logged(history: Sequence[Message]) -> list[theirs.ModelMessage]:
    return _messages(ORIGINALS.logged(history))


def _messages(events: Iterable[tuple[Message, Json | None]]) -> list[theirs.ModelMessage]:
    messages: list[Json] = []
    is_open = False  # The last of them is a request that may have more parts.
    for event, original in events:
        if isinstance(event, AssistantMessage):
            messages.append(original or {"kind": "response", "parts": list(_written_reply(event))})
            is_open = False
            continue
        if not is_open:
            messages.append({"kind": "request", "parts": []})
        messages[-1]["parts"].append(original or _written_part(event))
        request = ORIGINALS.fact(event, "request")
        messages[-1] |= request or {}
        is_open = not request
    return theirs.ModelMessagesTypeAdapter.validate_json(json.dumps(messages))


def _written_reply(reply: AssistantMessage) -> Iterator[Json]:
    for part in reply.parts:
        if isinstance(part, Text):
            yield {"part_kind": "text", "content": part.text}
        elif isinstance(part, ToolCall):
            yield {"part_kind": "tool-call", "tool_name": part.name, "args": part.arguments, "tool_call_id": part.id}


def _written_part(event: UserMessage | ToolResult) -> Json:
    has_media = any(isinstance(part, Media) for part in event.parts)
    content = [_item(part) for part in event.parts] if has_media else event.text
    if isinstance(event, UserMessage):
        return {"part_kind": "user-prompt", "content": content}
    call = {"tool_name": event.name, "tool_call_id": event.call_id}
    return {
        "part_kind": "tool-return",
        **call,
        "content": content,
        "outcome": "failed" if event.is_error else "success",
    }


def _item(part: Text | Media) -> str | Json:
    if isinstance(part, Text):
        return part.text
    return {"kind": "binary", "media_type": part.media_type, "data": base64.b64encode(part.data).decode()}
