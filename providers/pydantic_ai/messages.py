"""Converts between our messages and pydantic-ai's.

All that pydantic-ai knows of a reply beyond its text and calls is kept in thinking and opaque parts, so that it goes
back only to the same model and leaves the view at a fold. An opaque part holds one of three things: the `response`'s
own fields, the `label` of the text or call that follows it, or a whole `part` of a kind that we do not have.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from pydantic import ConfigDict, TypeAdapter
from pydantic_ai import messages as theirs

from foldline.providers.base import NO_TEXT
from foldline.providers.http.media import sendable
from foldline.providers.http.reader import to_json
from foldline.runtime.log.content import Content, Opaque, ReplyPart, Text, Thinking, ToolCall, Usage, clean
from foldline.runtime.log.events import AssistantMessage, Finish, Message, UserMessage
from foldline.runtime.provider import Request

_RESPONSE = TypeAdapter(
    list[theirs.ModelResponse], config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", defer_build=True)
)
_RESPONSE_FIELDS = ("model_name", "provider_name", "provider_url", "provider_details", "canonical_system")
_LABELS = ("id", "provider_name", "provider_details")
_FINISHES: dict[str | None, Finish] = {"length": "length", "content_filter": "refusal", "error": "invalid"}


def history_for(request: Request, origin: str) -> list[theirs.ModelMessage]:
    """The request's messages. Those that an earlier request converted are kept in the memo."""
    converted, history = request.memo.get(origin, (0, []))
    if converted > len(request.messages):
        converted, history = 0, []
    history = list(history)
    for message in request.messages[converted:]:
        if isinstance(message, AssistantMessage):
            history.append(_response(message))
        else:  # The results of one reply, and whatever the user says next, must be one request.
            earlier = history.pop().parts if history and isinstance(history[-1], theirs.ModelRequest) else []
            history.append(theirs.ModelRequest([*earlier, _request_part(sendable(message))]))
    request.memo[origin] = len(request.messages), history
    return list(history)


def _request_part(message: Message) -> theirs.ModelRequestPart:
    assert not isinstance(message, AssistantMessage)
    if isinstance(message, UserMessage):
        return theirs.UserPromptPart(_content(message.parts))
    content = _content(message.parts) or NO_TEXT
    return theirs.ToolReturnPart(
        message.name, content, message.call_id, outcome="failed" if message.is_error else "success"
    )


def _content(parts: tuple[Content, ...]) -> str | list[str | theirs.BinaryContent]:
    items = [
        it.text if isinstance(it, Text) else theirs.BinaryContent(it.data, media_type=it.media_type) for it in parts
    ]
    texts = [item for item in items if isinstance(item, str)]
    return "\n".join(texts) if len(texts) == len(items) else items


def _response(message: AssistantMessage) -> theirs.ModelResponse:
    fields: dict[str, Any] = {}
    label: dict[str, Any] = {}
    parts = []
    for part in message.parts:
        match part:
            case Text():
                parts.append({"part_kind": "text", "content": part.text, **label})
            case ToolCall():
                call = {"tool_name": part.name, "args": part.arguments, "tool_call_id": part.id}
                parts.append({"part_kind": "tool-call", **call, **label})
            case Thinking(data=data) if data:
                parts.append({"part_kind": "thinking", "content": part.text, **json.loads(data)})
            case Opaque():
                state = json.loads(part.data)
                fields |= state.get("response", {})
                parts += [state["part"]] if "part" in state else []
                label = state.get("label", {})
                continue
        label = {}
    return _RESPONSE.validate_json(json.dumps([{**fields, "parts": parts}]))[0]


def reply_from(response: theirs.ModelResponse, origin: str, cap: int | None) -> AssistantMessage:
    spent = response.usage
    usage = Usage(
        spent.input_tokens,
        spent.output_tokens,
        spent.cache_read_tokens,
        spent.cache_write_tokens,
        spent.output_reasoning_tokens,
        cache_write_1h_tokens=spent.cache_write_1h_tokens,
    )
    finish = "pause" if response.state == "suspended" else _FINISHES.get(response.finish_reason, "stop")
    if finish == "length" and 0 < usage.output_tokens < (cap or 0):
        finish = "window"
    return AssistantMessage(tuple(_parts(response, origin)), usage, finish)


def _parts(response: theirs.ModelResponse, origin: str) -> Iterator[ReplyPart]:
    [plain] = _RESPONSE.dump_python([response], mode="json")
    yield Opaque(origin, to_json({"response": _chosen(plain, _RESPONSE_FIELDS)}))
    for part, fields in zip(response.parts, plain["parts"], strict=True):
        if isinstance(part, theirs.ThinkingPart):
            yield Thinking(clean(part.content), origin, to_json(_chosen(fields, (*_LABELS, "signature"))))
        elif not isinstance(part, theirs.TextPart | theirs.ToolCallPart) or not _says_something(part):
            yield Opaque(origin, to_json({"part": fields}))
        else:
            if label := _chosen(fields, _LABELS):
                yield Opaque(origin, to_json({"label": label}))
            if isinstance(part, theirs.TextPart):
                yield Text(clean(part.content))
            else:
                arguments = part.args if isinstance(part.args, str) else to_json(part.args or {})
                yield ToolCall(clean(part.tool_call_id), clean(part.tool_name), clean(arguments) or "{}")


def _says_something(part: theirs.TextPart | theirs.ToolCallPart) -> bool:
    """Empty text would leave the view, but Gemini may put its signature on just such a part."""
    return isinstance(part, theirs.ToolCallPart) or bool(part.content)


def _chosen(fields: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: fields[name] for name in names if fields.get(name) is not None}
