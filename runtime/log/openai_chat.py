"""Converts between logged messages and OpenAI Chat dicts, the form in which histories come in and go out."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from .content import Content, Media, ReplyPart, Text, Thinking, ToolCall, as_content, clean
from .events import AssistantMessage, Event, Message, ToolResult, UserMessage

_UNDERSTOOD = frozenset({"role", "content", "tool_calls", "tool_call_id", "reasoning_content", "is_error"})


def from_chat(messages: Iterable[Mapping[str, Any] | Message]) -> list[Message]:
    """Convert each dict, and pass on what is already a message. Raises `ValueError`, naming one that is malformed."""
    converted: list[Message] = []
    for number, message in enumerate(messages, 1):
        try:
            converted.append(message if isinstance(message, Message) else _from_dict(message))
        except KeyError as error:
            raise ValueError(f"Message {number} has no {error}.") from None
        except (TypeError, ValueError, AttributeError, RecursionError) as error:
            raise ValueError(f"Message {number} is not an OpenAI Chat message: {error}") from None
    return converted


def _from_dict(message: Mapping[str, Any]) -> Message:
    role, content = message["role"], message.get("content")
    parts = as_content([content] if isinstance(content, str) else map(_from_part, content or ()))
    extra = {key: _plain(message[key]) for key in sorted(message.keys() - _UNDERSTOOD)} or None
    match role:
        case "user":
            return UserMessage(parts, extra=extra)
        case "system" | "developer":
            return UserMessage(parts, "system", extra=extra)
        case "tool":
            return ToolResult(
                clean(message["tool_call_id"]), parts, is_error=bool(message.get("is_error")), extra=extra
            )
        case "assistant":
            reply: list[ReplyPart] = [
                part if isinstance(part, Text) else Text(f"[{part.media_type}]") for part in parts
            ]
            if thinking := message.get("reasoning_content"):
                reply.insert(0, Thinking(clean(thinking)))
            return AssistantMessage((*reply, *map(_from_call, message.get("tool_calls") or ())), extra=extra)
    raise ValueError(f"the role {role!r} is unknown")


def _plain(value: Any) -> Any:
    match value:
        case str():
            return clean(value)
        case Mapping():
            return {clean(str(key)): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
    return msgspec.to_builtins(value)


def _from_call(call: Mapping[str, Any]) -> ToolCall:
    arguments = call["function"].get("arguments", "{}")
    text = clean(arguments) if isinstance(arguments, str) else msgspec.json.encode(_plain(arguments)).decode()
    return ToolCall(clean(call.get("id") or ""), clean(call["function"]["name"]), text)


def _from_part(part: str | Mapping[str, Any]) -> str | Content:
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
        case {"image_url": {"url": str(url)} | str(url)}:
            return from_data_url(url, "") if url.startswith("data:") else f"[image: {url}]"
        case {"file": {"file_data": str(url)} as file}:
            return from_data_url(url, file.get("filename") or "")
    raise ValueError(f"a content part of type {part['type']!r} is not supported")


def from_data_url(url: str, name: str) -> Media:
    """A file may also come as bare base64, and is then a PDF."""
    header, _, data = url.rpartition(",")
    media_type = header.removeprefix("data:").partition(";")[0] or "application/pdf"
    return Media(media_type, base64.b64decode("".join(data.split()), validate=True), name)


def data_url(media: Media) -> str:
    return f"data:{media.media_type};base64,{base64.b64encode(media.data).decode()}"


def chat_content(parts: tuple[Content, ...]) -> str | list[dict[str, Any]]:
    """The `content` of a Chat message: a plain string where one will do."""
    match parts:
        case ():
            return ""
        case (Text(text=text),):
            return text
    return [_to_part(part) for part in parts]


def _to_part(part: Content) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if part.media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": data_url(part)}}
    return {"type": "file", "file": {"file_data": data_url(part), "filename": part.name or "document.pdf"}}


def chat_call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def to_chat(events: Iterable[Event]) -> list[dict[str, Any]]:
    """The messages among `events`, whole. One that was logged while calls were open comes after their results."""
    out: list[dict[str, Any]] = []
    results_at = 0
    for event in events:
        if isinstance(event, Message):
            message = {**_to_dict(event), **(event.extra or {})}
            out.insert(results_at if isinstance(event, ToolResult) else len(out), message)
            if not isinstance(event, UserMessage):
                results_at = results_at + 1 if isinstance(event, ToolResult) else len(out)
    return out


def _to_dict(message: Message) -> dict[str, Any]:
    if isinstance(message, UserMessage):
        return {"role": "system" if message.kind == "system" else "user", "content": chat_content(message.parts)}
    if isinstance(message, ToolResult):
        return {"role": "tool", "tool_call_id": message.call_id, "content": chat_content(message.parts)}
    if calls := message.calls:
        text = message.text if any(isinstance(part, Text) for part in message.parts) else None
        return {"role": "assistant", "content": text, "tool_calls": [chat_call(call) for call in calls]}
    return {"role": "assistant", "content": message.text}
