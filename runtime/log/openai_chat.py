"""Converts between logged messages and OpenAI Chat dicts, the form in which histories come in and go out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, overload

from .content import Content, Media, ReplyPart, Text, Thinking, ToolCall
from .events import AssistantMessage, Event, Message, ToolResult, UserMessage
from .foreign import (
    Json,
    as_id,
    as_text,
    blocks_of,
    data_url,
    from_base64,
    from_data_url,
    from_url,
    in_request_order,
    naming,
    plain,
    refuse_misplaced_text,
)
from .shapes import HOLE, SHAPES, Part, Shapes, fill_content, hollow_content

E = TypeVar("E", bound=Event)

ORIGIN = "openai-chat"

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_THINKING_KEYS = ("reasoning_content", "reasoning")
_NOT_THE_TEXT = (
    "role",
    "name",
    "tool_calls",
    "function_call",
    "refusal",
    "audio",
    "reasoning_details",
    *_THINKING_KEYS,
)


@overload
def from_chat(messages: Iterable[Mapping[str, Any] | Message]) -> list[Message]: ...
@overload
def from_chat(messages: Iterable[Mapping[str, Any] | E]) -> list[Message | E]: ...
def from_chat(messages: Iterable[Any]) -> list[Any]:
    """Convert Chat Completions messages to events, one for one.

    Keys that mean nothing here are kept, and `to_chat` gives them back. The older `function_call` and the role
    `function` become a call and its result. Media that is given by URL is not fetched.

    Args:
        messages: Dicts, or the OpenAI SDK's objects. An item that is already an event is passed on as it is.

    Raises:
        ValueError: A message is malformed, has a part of some other API, or has its text under an unknown key.
            The error gives its number, from 1.
    """
    converted: list[Event] = []
    for number, message in enumerate(messages, 1):
        with naming(f"Message {number}", "an OpenAI Chat message"):
            converted.append(message if isinstance(message, Event) else _from_dict(plain(message)))
    return converted


def _from_dict(given: Json) -> Message:
    role = given["role"]
    if role not in ("user", "system", "developer", "assistant", "tool", "function"):
        raise ValueError(f"the role {role!r} is unknown")
    refuse_misplaced_text(given, _NOT_THE_TEXT)
    if role != "assistant" and (given.get("tool_calls") or given.get("function_call")):
        raise ValueError(f"it has calls, but its role is {role!r}")
    if role not in ("tool", "function") and given.get("tool_call_id"):
        raise ValueError(f'it has a "tool_call_id", as a result does, but its role is {role!r}')
    content = [(_from_part(block), block) for block in blocks_of(given.get("content"))]
    if role == "assistant":
        return _from_reply(given, content)
    parts = tuple(part for part, _ in content)
    message: Message
    if role in ("tool", "function"):
        call_id = as_id(given["tool_call_id"] if role == "tool" else given.get("tool_call_id"))
        extra = _extra(given, "tool_call_id")
        message = ToolResult(call_id, parts, is_error=bool(given.get("is_error")), extra=extra)
    else:
        message = UserMessage(parts, "request" if role == "user" else "system", extra=_extra(given))
    return _SHAPES.keep(message, content, role=role if role == "developer" else None, content=_form(given, message))


def _from_reply(given: Json, content: list[tuple[Content, Any]]) -> AssistantMessage:
    # A reply has no place for media, so there it lives on only in its shape.
    read: list[tuple[Part, Any]] = [
        (part if isinstance(part, Text) else Text(f"[{part.media_type}]"), block) for part, block in content
    ]
    taken: list[str] = []
    said_under = None
    match given:
        case {"refusal": str(said)} | {"audio": {"transcript": str(said)}} if said and not given.get("content"):
            read, said_under = [(Text(said), said)], "refusal" if given.get("refusal") else "audio"
    if calls := given.get("tool_calls"):
        read += [(_from_call(call), call) for call in calls]
        taken.append("tool_calls")
    if function := given.get("function_call"):
        read.append((_from_call({"function": function}), None))
        taken.append("function_call")
    parts: list[ReplyPart] = [part for part, _ in read if not isinstance(part, Media)]
    thinking_key = next((key for key in _THINKING_KEYS if given.get(key) and isinstance(given[key], str)), None)
    if thinking_key:
        parts.insert(0, Thinking(given[thinking_key], ORIGIN))
        taken.append(thinking_key)
    reply = AssistantMessage(tuple(parts), extra=_extra(given, *taken))
    unusual_key = thinking_key if thinking_key != _THINKING_KEYS[0] else None
    return _SHAPES.keep(reply, read, content=_form(given, reply), said_under=said_under, thinking_key=unusual_key)


def _extra(given: Json, *taken: str) -> Json | None:
    return {key: given[key] for key in sorted(given.keys() - {"role", "content", SHAPES, *taken})} or None


def _form(given: Json, message: Message) -> Json | None:
    """Whether the content was a string, a list, null or absent, unless it was what `to_chat` writes anyway."""
    form = hollow_content({"content": given["content"]} if "content" in given else {})
    return None if form == _usual_form(message) else form


def _usual_form(message: Message) -> Json:
    only_calls = isinstance(message, AssistantMessage) and message.calls and Text not in map(type, message.parts)
    return {"content": None if only_calls else HOLE}


def _from_call(call: Any) -> ToolCall:
    match call:
        case {"function": {"name": str(name)} as function}:
            return ToolCall(as_id(call.get("id")), name, as_text(function.get("arguments", "{}")))
        case {"custom": {"name": str(name), "input": text}}:
            return ToolCall(as_id(call.get("id")), name, as_text({"input": text}))
    raise ValueError('a tool call has no "function" with a "name"')


def _from_part(part: Any) -> Content:
    match part:
        case str():
            return Text(part)
        case {"text": str(text)} | {"refusal": str(text)} if part.get("type", "text") in _TEXT_TYPES:
            return Text(text)
        case {"image_url": {"url": str(url)} | str(url)}:
            return from_url(url, "image")
        case {"file": {"file_data": str(url)} as file}:
            return from_data_url(url, file.get("filename") or "")
        case {"file": {"file_id": str(file_id)}}:
            return Text(f"[file: {file_id}]")
        case {"input_audio": {"data": str(data), "format": str(kind)}}:
            return from_base64(f"audio/{kind}", data)
    raise ValueError(f"a content part of type {part['type']!r} is not supported")


def chat_content(parts: tuple[Content, ...]) -> str | list[Json]:
    """The `content` of a Chat message: a plain string where one will do."""
    match parts:
        case ():
            return ""
        case (Text(text=text),):
            return text
    return [_to_part(part) for part in parts]


def chat_call(call: ToolCall) -> Json:
    """An item of a Chat message's `tool_calls`."""
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _to_part(part: Part) -> Json:
    if isinstance(part, ToolCall):
        return chat_call(part)
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if part.media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": data_url(part)}}
    return {"type": "file", "file": {"file_data": data_url(part), "filename": part.name or "document.pdf"}}


_SHAPES = Shapes(ORIGIN, _to_part)


def to_chat(events: Iterable[Event]) -> list[Json]:
    """Convert events to Chat Completions messages. What `from_chat` read comes back as it went in.

    Args:
        events: A log or a view. Events that are not messages are left out, and so is thinking from any other API.

    Returns:
        A dict for each message. One that was logged while calls were open comes after their results.
    """
    return [_to_dict(message) for message in in_request_order(events)]


def _to_dict(message: Message) -> Json:
    content = _SHAPES.blocks(message, [part for part in message.parts if isinstance(part, Content)])
    form = _SHAPES.fact(message, "content", _usual_form(message))
    fields: Json
    if isinstance(message, UserMessage):
        role = _SHAPES.fact(message, "role", "system" if message.kind == "system" else "user")
        fields = {"role": role, **fill_content(form, content)}
    elif isinstance(message, ToolResult):
        fields = {"role": "tool", "tool_call_id": message.call_id, **fill_content(form, content)}
    else:
        fields = _to_reply(message, form, content)
    if message.extra:
        fields |= {key: plain(value) for key, value in message.extra.items() if key != SHAPES}
    return fields


def _to_reply(reply: AssistantMessage, form: Json, content: list[Json]) -> Json:
    if _SHAPES.fact(reply, "said_under"):
        content = []  # The key that held the text is in `extra`.
    elif len(content) > 1 and form.get("content") != []:
        content = [_to_part(Text(reply.text))]
    fields = {"role": "assistant", **fill_content(form, content)}
    if calls := reply.calls:
        blocks = _SHAPES.blocks(reply, calls)
        fields["tool_calls"] = [block | {"id": call.id} for block, call in zip(blocks, calls, strict=True)]
    for part in reply.parts:
        if isinstance(part, Thinking) and part.origin == ORIGIN:
            fields[_SHAPES.fact(reply, "thinking_key", _THINKING_KEYS[0])] = part.text
    return fields
