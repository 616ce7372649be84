"""Converts between LangChain's messages and events."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from langchain_core.messages import (
    AIMessage,
    AnyMessage,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    messages_from_dict,
)
from pydantic_core import to_jsonable_python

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

ORIGINALS = Originals("langchain")

_CALL_BLOCKS = ("tool_call", "invalid_tool_call")


def event_of(message: BaseMessage, *, is_prompt: bool = False) -> Message:
    """`is_prompt` is for a system message at the head of the list."""
    event: Message
    if isinstance(message, AIMessage):
        event = AssistantMessage(tuple(_reply_parts(message)), _usage(message))
    elif isinstance(message, ToolMessage):
        event = ToolResult(message.tool_call_id, _content(message), is_error=message.status == "error")
    elif isinstance(message, SystemMessage):
        event = UserMessage(_content(message), "system" if is_prompt else "notice")
    else:
        event = UserMessage(_content(message))
    # An artifact may be any object. One that has no JSON form is kept as its repr.
    fields = to_jsonable_python(storable(message.model_dump()), fallback=repr, bytes_mode="base64")
    return ORIGINALS.keep(event, {"type": message.type, "data": fields}, message.id or "")


def _content(message: BaseMessage) -> tuple[Text | Media, ...]:
    parts: list[Text | Media] = []
    for block in cast(list[Mapping[str, Any]], message.content_blocks):
        match block:
            case {"type": "text", "text": str(text)}:
                parts += texts(text)
            case {"base64": str(data), "mime_type": str(media_type)} if data:
                parts.append(Media(media_type, base64.b64decode(data)))
            case _:
                parts.append(Text(json_text(block)))
    return tuple(parts)


def _reply_parts(message: AIMessage) -> Iterator[Text | Thinking | Opaque | ToolCall]:
    for block in cast(list[Mapping[str, Any]], message.content_blocks):
        match block:
            case {"type": "text", "text": str(text)}:
                yield from texts(text)
            case {"type": "reasoning"}:
                yield Thinking(storable(block.get("reasoning", "")), ORIGINALS.name)
            case {"type": kind} if kind not in _CALL_BLOCKS:
                yield Opaque(ORIGINALS.name, json_text(block.get("value", block)))
    for call in message.tool_calls:
        yield ToolCall(call["id"] or "", call["name"], json_text(call["args"]))
    for invalid in message.invalid_tool_calls:
        yield ToolCall(invalid["id"] or "", invalid["name"] or "", storable(invalid["args"] or ""))


def _usage(message: AIMessage) -> Usage:
    if not (usage := message.usage_metadata):
        return Usage()
    inputs, outputs = usage.get("input_token_details", {}), usage.get("output_token_details", {})
    details = inputs.get("cache_read"), inputs.get("cache_creation"), outputs.get("reasoning")
    return Usage(usage["input_tokens"], usage["output_tokens"], *(figure or 0 for figure in details))


def as_shown(view: Sequence[Message]) -> list[AnyMessage]:
    """For a request. A message that the view has changed is written anew, from what it shows."""
    return [_message(*each) for each in ORIGINALS.shown(view)]


def as_logged(history: Sequence[Message]) -> list[AnyMessage]:
    return [_message(*each) for each in ORIGINALS.logged(history)]


def _message(event: Message, original: Any) -> AnyMessage:
    if original:
        return cast(AnyMessage, messages_from_dict([original])[0])
    if isinstance(event, AssistantMessage):
        calls = [{"id": call.id, "name": call.name, "args": _arguments(call)} for call in event.calls]
        return AIMessage(event.text, tool_calls=calls)
    has_media = any(isinstance(part, Media) for part in event.parts)
    content: Any = [_block(part) for part in event.parts] if has_media else event.text
    if isinstance(event, UserMessage):
        return HumanMessage(content)
    status = "error" if event.is_error else "success"
    return ToolMessage(content, tool_call_id=event.call_id, name=event.name, status=status)


def _arguments(call: ToolCall) -> dict[str, Any]:
    try:
        return dict(json.loads(call.arguments))
    except (ValueError, TypeError):
        return {}


def _block(part: Text | Media) -> dict[str, str]:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    kind = part.media_type.partition("/")[0]
    data = base64.b64encode(part.data).decode()
    return {
        "type": kind if kind in ("image", "audio", "video") else "file",
        "base64": data,
        "mime_type": part.media_type,
    }
