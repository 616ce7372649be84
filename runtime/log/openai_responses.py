"""Converts between logged messages and the items of OpenAI's Responses API."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from .content import Content, Media, Opaque, ReplyPart, Text, Thinking, ToolCall
from .events import AssistantMessage, Event, Message, ToolResult, UserMessage
from .foreign import (
    Json,
    as_id,
    as_text,
    blocks_of,
    data_url,
    from_data_url,
    from_url,
    in_request_order,
    naming,
    plain,
    refuse_misplaced_text,
)
from .shapes import HOLE, Part, Shapes, fill_content, hollow_content

ORIGIN = "openai-responses"

_USUAL_RESULT = {"type": "function_call_output", "call_id": HOLE, "output": HOLE}
_RESULTS_WITH_CONTENT = ("function_call_output", "custom_tool_call_output")
_LABELS = ("type", "id", "call_id", "status")  # An item's keys that say nothing of what a tool did.


def from_responses(items: Iterable[Mapping[str, Any] | Message]) -> list[Message]:
    """Convert Responses items to events.

    Each run of the model's own items (reasoning, messages and calls) makes one reply, so convert a response's
    `output` in one go. Reasoning keeps its encrypted content. It has the origin `"openai-responses"`, as do the items
    of tools that the server runs. Keys that mean nothing here are kept, and `to_responses` gives them back.

    Args:
        items: Dicts, or the OpenAI SDK's objects. An event is passed on as it is.

    Raises:
        ValueError: An item is malformed, is in some other API's format, or has its text under an unknown key.
            The error gives its number, from 1.
    """
    converted: list[Message] = []
    run: list[tuple[ReplyPart, Json]] = []
    for number, item in enumerate(items, 1):
        with naming(f"Item {number}", "an OpenAI Responses item"):
            read = item if isinstance(item, Message) else _from_item(given := plain(item))
        if isinstance(read, Message):
            converted += [_reply(run), read] if run else [read]
            run = []
        else:
            run.append((read, given))
    return [*converted, _reply(run)] if run else converted


def _from_item(item: Json) -> Message | ReplyPart:
    match item.get("type") or "message", item:
        case "message", _:
            return _from_message(item)
        case "reasoning", _:
            texts = _texts(item.get("summary")) or _texts(item.get("content"))
            return Thinking("\n\n".join(texts), ORIGIN, as_text(item))
        case "function_call", _:
            return ToolCall(as_id(item["call_id"]), as_text(item["name"]), as_text(item.get("arguments", "{}")))
        case "custom_tool_call", _:
            return ToolCall(as_id(item["call_id"]), as_text(item["name"]), as_text({"input": item["input"]}))
        case str(kind), {"call_id": str(call_id)} if kind.endswith("_call"):  # A shell, a patch, a computer.
            return ToolCall(call_id, kind.removesuffix("_call"), as_text(_payload(item)))
        case str(kind), _ if kind in _RESULTS_WITH_CONTENT:
            return _from_result(as_id(item["call_id"]), item)
        case (str(kind), {"call_id": str(call_id)}) | ("local_shell_call_output" as kind, {"id": str(call_id)}) if (
            kind.endswith("_output")
        ):
            return _from_result(call_id, item)
    return Opaque(ORIGIN, as_text(item))


def _payload(item: Json) -> Json:
    return {key: value for key, value in item.items() if key not in _LABELS}


def _from_message(item: Json) -> Message | ReplyPart:
    if (role := item["role"]) not in ("user", "assistant", "system", "developer"):
        raise ValueError(f"the role {role!r} is unknown")
    if item.get("tool_calls") or item.get("tool_call_id"):
        raise ValueError("it has a call or a result in the form of Chat Completions")
    refuse_misplaced_text(item, ("role",))
    read = [(_from_block(block), block) for block in blocks_of(item.get("content"))]
    if role == "assistant":
        text = "".join(part.text if isinstance(part, Text) else f"[{part.media_type}]" for part, _ in read)
        # A blank text would leave the view, and its id would fall to the next item.
        return Text(text) if text.strip() else Opaque(ORIGIN, as_text(item))
    message = UserMessage(tuple(part for part, _ in read), "request" if role == "user" else "system")
    envelope = hollow_content(item)
    return _SHAPES.keep(message, read, envelope=None if envelope == _usual_envelope(message) else envelope)


def _usual_envelope(message: UserMessage) -> Json:
    return {"role": "system" if message.kind == "system" else "user", "content": HOLE}


def _from_block(block: Any) -> Content:
    match block:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return Text(text)
        case {"image_url": str(url)}:
            return from_url(url, "image")
        case {"file_data": str(url)}:
            return from_data_url(url, block.get("filename") or "")
        case {"file_url": str(where)} | {"file_id": str(where)}:
            return Text(f"[file: {where}]")
        case {"type": "tool_use" | "tool_result" as kind}:
            raise ValueError(f"a content part of type {kind!r} is Anthropic's")
    return Text(as_text(block))


def _texts(blocks: Any) -> list[str]:
    return [part.text for part in map(_from_block, blocks_of(blocks)) if isinstance(part, Text) and part.text]


def _from_result(call_id: str, item: Json) -> ToolResult:
    output, failed = item.get("output"), item.get("status") == "failed"
    if isinstance(output, str) or (item["type"] in _RESULTS_WITH_CONTENT and isinstance(output, list)):
        read = [(_from_block(block), block) for block in blocks_of(output)]
        result = ToolResult(call_id, tuple(part for part, _ in read), is_error=failed)
        envelope = hollow_content({**item, "call_id": HOLE} if "call_id" in item else item, "output")
        return _SHAPES.keep(result, read, envelope=None if envelope == _USUAL_RESULT else envelope)
    # This tool's results have a structure of their own, so the whole item is the shape of one part.
    part = _from_block(output) if isinstance(output, dict) else Text(as_text(_payload(item)))
    return _SHAPES.keep(ToolResult(call_id, (part,), is_error=failed), [(part, item)])


def _reply(run: list[tuple[ReplyPart, Json]]) -> AssistantMessage:
    """OpenAI refuses an item's id without the reasoning before it.

    So after reasoning, an id is kept in an opaque part, which leaves the view when the reasoning does.
    """
    parts: list[ReplyPart] = []
    read: list[tuple[Part, Json]] = []
    reasoned = False
    for part, item in run:
        reasoned |= isinstance(part, Thinking)
        if isinstance(part, Part):
            if reasoned and item.get("id"):
                parts.append(Opaque(ORIGIN, as_text({"label": {"id": item.pop("id")}})))
            read.append((part, item))
        parts.append(part)
    return _REPLY_SHAPES.keep(AssistantMessage(tuple(parts)), read)


def _to_block(part: Part) -> Json:
    if isinstance(part, ToolCall):
        return {"type": "function_call", "call_id": part.id, "name": part.name, "arguments": part.arguments}
    if isinstance(part, Media) and part.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
    if isinstance(part, Media):
        return {"type": "input_file", "file_data": data_url(part), "filename": part.name or "document.pdf"}
    return {"type": "input_text", "text": part.text}


def _to_item(part: Part) -> Json:
    return {"role": "assistant", "content": part.text} if isinstance(part, Text) else _to_block(part)


_SHAPES = Shapes(ORIGIN, _to_block)
_REPLY_SHAPES = Shapes(ORIGIN, _to_item)


def to_responses(events: Iterable[Event]) -> list[Json]:
    """Convert events to Responses items. What `from_responses` read comes back as it went in.

    Args:
        events: A log or a view. Events that are not messages are left out, and so is thinking from any other API.

    Returns:
        Items for a request's `input`. A call of a built-in tool is written as a function's if its result can only be
        written as a function's, as when the view has pruned a screenshot.
    """
    items: list[Json] = []
    calls: dict[str, tuple[int, ToolCall]] = {}  # Those of the latest reply, each with its place in `items`.
    for message in in_request_order(events):
        if isinstance(message, UserMessage):
            envelope = _SHAPES.fact(message, "envelope", _usual_envelope(message))
            items.append(fill_content(envelope, _SHAPES.blocks(message)))
        elif isinstance(message, AssistantMessage):
            for part, item in _reply_items(message):
                if isinstance(part, ToolCall):
                    calls[part.id] = len(items), part
                items.append(item)
        else:
            items.append(_result_item(message))
            if items[-1]["type"] == "function_call_output" and message.call_id in calls:
                place, call = calls.pop(message.call_id)
                if items[place]["type"] == "custom_tool_call":
                    items[-1]["type"] = "custom_tool_call_output"
                elif items[place]["type"] != "function_call":
                    items[place] = _to_block(call)
    return items


def _reply_items(reply: AssistantMessage) -> Iterator[tuple[ReplyPart, Json]]:
    visible = iter(_REPLY_SHAPES.blocks(reply))
    label: Json = {}
    for part in reply.parts:
        if isinstance(part, Part):
            yield part, {**next(visible), **label, **({"call_id": part.id} if isinstance(part, ToolCall) else {})}
            label = {}
        elif part.origin == ORIGIN and part.data:
            item = msgspec.json.decode(part.data)
            if item.keys() == {"label"}:
                label = item["label"]
            else:
                yield part, item


def _result_item(result: ToolResult) -> Json:
    match blocks := _SHAPES.blocks(result):
        case [{"type": str(kind)} as whole] if kind.endswith("_output"):
            item = whole
        case _:
            item = fill_content(_SHAPES.fact(result, "envelope", _USUAL_RESULT), blocks, "output")
    return {**item, "call_id": result.call_id} if "call_id" in item else item
