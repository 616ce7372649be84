"""Converts between logged messages and the messages of Anthropic's Messages API."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from .content import Content, Media, Opaque, ReplyPart, Text, Thinking, ToolCall, Usage
from .events import AssistantMessage, Event, Finish, Message, ToolResult, UserMessage
from .foreign import (
    Json,
    as_id,
    as_text,
    blocks_of,
    counts,
    from_base64,
    in_request_order,
    naming,
    plain,
    refuse_misplaced_text,
)
from .shapes import HOLE, Part, Shapes, arguments_object, fill_content, hollow_content

ORIGIN = "anthropic"

_FINISHES: dict[str, Finish] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "window",
    "refusal": "refusal",
    "pause_turn": "pause",
}
_USUAL_RESULT = {"type": "tool_result", "content": HOLE}


def from_anthropic(messages: Iterable[Mapping[str, Any] | Message]) -> list[Message]:
    """Convert Anthropic messages to events.

    A user's message gives an event for each `tool_result`, and then one for whatever else it says. Thinking keeps its
    signature. It has the origin `"anthropic"`, as do the blocks of server tools. Keys and blocks that mean nothing
    here are kept, and `to_anthropic` gives them back. Pass a system prompt as a message with the role `system`.

    Args:
        messages: Dicts, in which the Anthropic SDK's objects may stand. An event is passed on as it is.

    Raises:
        ValueError: A message is malformed, is in some other API's format, or has its text under an unknown key.
            The error gives its number, from 1.
    """
    converted: list[Message] = []
    for number, message in enumerate(messages, 1):
        with naming(f"Message {number}", "an Anthropic message"):
            after_result = bool(converted) and isinstance(converted[-1], ToolResult)
            converted += [message] if isinstance(message, Message) else _from_dict(plain(message), after_result)
    return converted


def _from_dict(given: Json, after_result: bool) -> Iterator[Message]:
    if (role := given["role"]) not in ("user", "assistant", "system"):
        raise ValueError(f"the role {role!r} is unknown")
    if given.get("tool_calls") or given.get("tool_call_id"):
        raise ValueError("it has a call or a result in OpenAI's form")
    refuse_misplaced_text(given, ("role",))
    blocks = blocks_of(given.get("content"))
    envelope = hollow_content(given)
    if role == "assistant":
        yield _from_reply(given, blocks, _unless_usual(envelope, []))
        return
    results = [block for block in blocks if isinstance(block, dict) and block.get("type") == "tool_result"]
    for place, block in enumerate(results):
        # Neighbouring results are written as one message, unless one is known to have begun its own.
        yield _from_result(block, None if place else envelope if after_result else _unless_usual(envelope, []))
    said = [block for block in blocks if not (isinstance(block, dict) and block.get("type") == "tool_result")]
    if said or not results:
        read = [(_from_block(block), block) for block in said]
        message = UserMessage(tuple(part for part, _ in read), "system" if role == "system" else "request")
        if results:
            yield _SHAPES.keep(message, read, follows_results=True)
        else:
            yield _SHAPES.keep(message, read, envelope=_unless_usual(envelope, HOLE))


def _unless_usual(envelope: Json, content: object) -> Json | None:
    return None if envelope == {"role": envelope["role"], "content": content} else envelope


def _from_result(block: Json, envelope: Json | None) -> ToolResult:
    refuse_misplaced_text(block, ("type", "tool_use_id"))
    read = [(_from_block(inner), inner) for inner in blocks_of(block.get("content"))]
    parts = tuple(part for part, _ in read)
    result = ToolResult(as_id(block["tool_use_id"]), parts, is_error=bool(block.get("is_error")))
    shape = hollow_content({key: value for key, value in block.items() if key != "tool_use_id"})
    return _SHAPES.keep(result, read, envelope=envelope, block=None if shape == _usual_result(result) else shape)


def _usual_result(result: ToolResult) -> Json:
    return {**_USUAL_RESULT, "is_error": True} if result.is_error else _USUAL_RESULT


def _from_block(block: Any) -> Content:
    match block:
        case str(text) | {"type": "text", "text": str(text)} | {"source": {"type": "text", "data": str(text)}}:
            return Text(text)
        case {"source": {"media_type": str(media_type), "data": str(data)}}:
            return from_base64(media_type, data, block.get("title") or "")
        case {"type": str(kind), "source": {"url": str(where)} | {"file_id": str(where)}}:
            return Text(f"[{kind}: {where}]")
        case {"type": "text" | "tool_use" | "tool_result" as kind}:
            raise ValueError(f"a block of type {kind!r} is incomplete, or in a message of the wrong role")
        case {"type": str()}:
            return Text(as_text(block))
    raise ValueError('a content block has no "type"')


def _from_reply(given: Json, blocks: list[Any], envelope: Json | None) -> AssistantMessage:
    read = [(_from_reply_block(block), block) for block in blocks]
    reply = AssistantMessage(tuple(part for part, _ in read), anthropic_usage(given), anthropic_finish(given))
    return _SHAPES.keep(reply, [(part, block) for part, block in read if isinstance(part, Part)], envelope=envelope)


def _from_reply_block(block: Any) -> ReplyPart:
    match block:
        case {"type": "thinking", "thinking": str(text)}:
            return Thinking(text, ORIGIN, as_text({**block, "thinking": ""}))
        case {"type": "tool_use", "name": str(name)}:
            return ToolCall(as_id(block.get("id")), name, as_text(block.get("input") or {}))
        case {"type": str(kind)} if kind not in ("text", "tool_use", "tool_result"):
            return Opaque(ORIGIN, as_text(block))
    part = _from_block(block)
    return part if isinstance(part, Text) else Text(f"[{part.media_type}]")


def anthropic_usage(message: Mapping[str, Any]) -> Usage:
    """The usage in a reply, if it has any. Anthropic's `input_tokens` leaves out what the cache read and wrote."""
    keys = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    fresh, output, cached, written = counts(message.get("usage"), *keys)
    return Usage(fresh + cached + written, output, cached, written)


def anthropic_finish(message: Mapping[str, Any]) -> Finish:
    """How a reply ended."""
    return _FINISHES.get(str(message.get("stop_reason")), "stop")


def _to_block(part: Part) -> Json:
    if isinstance(part, Media):
        source = {"type": "base64", "media_type": part.media_type, "data": base64.b64encode(part.data).decode()}
        return {"type": "image" if part.media_type.startswith("image/") else "document", "source": source}
    if isinstance(part, ToolCall):
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments_object(part)}
    return {"type": "text", "text": part.text}


_SHAPES = Shapes(ORIGIN, _to_block)


def to_anthropic(events: Iterable[Event]) -> list[Json]:
    """Convert events to Anthropic messages. What `from_anthropic` read comes back as it went in.

    Args:
        events: A log or a view. Events that are not messages are left out, and so is thinking from any other API.

    Returns:
        Messages in which a reply's results stand together, right after it. A system message has the role `system`:
        take it out of the list, and send its `content` as the request's `system`.
    """
    converted: list[Json] = []
    after_result = False
    for message in in_request_order(events):
        envelope = _SHAPES.fact(message, "envelope")
        if isinstance(message, AssistantMessage):
            converted.append(fill_content(envelope or {"role": "assistant", "content": []}, _reply_blocks(message)))
        elif isinstance(message, ToolResult):
            if envelope or not after_result:
                converted.append(fill_content(envelope or {"role": "user", "content": []}, []))
            block = fill_content(_SHAPES.fact(message, "block", _usual_result(message)), _SHAPES.blocks(message))
            converted[-1]["content"].append({**block, "tool_use_id": message.call_id})
        elif after_result and _SHAPES.fact(message, "follows_results"):
            converted[-1]["content"] += _SHAPES.blocks(message)
        else:
            usual = {"role": "system" if message.kind == "system" else "user", "content": HOLE}
            converted.append(fill_content(envelope or usual, _SHAPES.blocks(message)))
        after_result = isinstance(message, ToolResult)
    return converted


def _reply_blocks(reply: AssistantMessage) -> list[Json]:
    blocks: list[Json] = []
    visible = iter(_SHAPES.blocks(reply))
    for part in reply.parts:
        if isinstance(part, Text):
            blocks.append(next(visible))
        elif isinstance(part, ToolCall):
            blocks.append({**next(visible), "id": part.id})
        elif part.origin == ORIGIN and part.data:
            block = msgspec.json.decode(part.data)
            blocks.append({**block, "thinking": part.text} if isinstance(part, Thinking) else block)
    return blocks
