"""Reads a Responses stream. Deltas are only shown: the reply is made of the finished items."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from foldline.providers.http.body import Json
from foldline.providers.http.reader import ErrorEvent, StreamReader, decode, to_json
from foldline.providers.openai_chat.stream import TokenDetails, openai_usage
from foldline.runtime.log.content import Opaque, ReplyPart, Text, Thinking, ToolCall, Usage, clean
from foldline.runtime.log.events import Finish
from foldline.runtime.updates import TextDelta, ThinkingDelta

_SHOWN: dict[str, type[TextDelta | ThinkingDelta]] = {
    "response.output_text.delta": TextDelta,
    "response.refusal.delta": TextDelta,
    "response.reasoning_summary_text.delta": ThinkingDelta,
    "response.reasoning_text.delta": ThinkingDelta,
}
_ENDINGS = ("response.completed", "response.incomplete", "response.done")  # The last is OpenRouter's.
_FAILURES = ("error", "response.error", "response.failed")
_INCOMPLETE: dict[str | None, Finish] = {"max_output_tokens": "length", None: "length", "content_filter": "refusal"}

# What a message or a call must say of itself whenever it is sent back, even after a fold.
LASTING_LABELS = ("phase", "namespace")


class ResponsesUsage(Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None

    def read(self) -> Usage:
        details = self.input_tokens_details, self.output_tokens_details
        return openai_usage(self.input_tokens, self.output_tokens, *details)


class _Response(Struct, gc=False):
    status: str | None = None
    output: list[Json] | None = None
    usage: ResponsesUsage | None = None
    incomplete_details: Json | None = None


class _Event(Struct, gc=False):
    type: str = ""
    delta: Any = None
    summary_index: int | None = None
    item: Json | None = None
    response: _Response | None = None
    error: Any = None


_EVENT = msgspec.json.Decoder(_Event)


class ResponsesReader(StreamReader):
    def __init__(self, origin: str, has_tools: bool) -> None:
        super().__init__(origin, has_tools)
        self._items: list[Json] = []
        self._parts: list[ReplyPart] = []

    def feed(self, data: str) -> bool:
        if data.startswith("[DONE]"):  # Some gateways add it. Only the closing event makes a reply whole.
            return False
        event = decode(_EVENT, data)
        if kind := _SHOWN.get(event.type):
            self.show(kind, event.delta)
        elif event.type == "response.reasoning_summary_part.added" and event.summary_index:
            self.show(ThinkingDelta, "\n\n")
        elif event.type == "response.output_item.done" and event.item:
            self._items.append(event.item)  # The copy in `added` may lack part of its encrypted content.
        elif event.type in _FAILURES or (event.error and not event.type):
            raise ErrorEvent
        elif event.type in _ENDINGS and event.response:
            if event.response.status == "failed":
                raise ErrorEvent
            self._close(event.response, "incomplete" not in (event.response.status, event.type.partition(".")[2]))
        return event.type not in ("keepalive", "ping")

    def _close(self, response: _Response, complete: bool) -> None:
        # Some servers give the items only one by one, and some only at the end. Either copy may lack a field.
        if len(response.output or ()) >= len(self._items):
            streamed = {item["id"]: item for item in self._items if item.get("id")}
            self._items = [streamed.get(item.get("id"), {}) | _without_nulls(item) for item in response.output or ()]
        self._parts = list(self._convert())
        self.usage = (response.usage or ResponsesUsage()).read()
        if not complete:
            self.finish = _INCOMPLETE.get((response.incomplete_details or {}).get("reason"), "invalid")
        elif any(map(_is_refusal, self._items)):
            self.finish = "refusal"
        else:
            self.finish = "length" if self._parts and _is_cut_call(self._parts[-1]) else "stop"
        self.closed = True

    def _convert(self) -> Iterator[ReplyPart]:
        reasoned = False
        for item in self._items:
            match item:
                case {"type": "reasoning"}:
                    # With neither of these it is only an id, and nothing was stored under that.
                    whole = bool(item.get("encrypted_content") or item.get("content"))
                    reasoned |= whole
                    text = "\n\n".join(texts_of(item, "summary") or texts_of(item, "content"))
                    yield Thinking(clean(text), self.origin, to_json(_without_nulls(item)) if whole else "")
                    continue
                case {"type": "message"} if (text := clean("".join(texts_of(item, "content")))).strip():
                    part: ReplyPart = Text(text, _labels(item))
                case {"type": "message"} if not (reasoned or _labels(item)):
                    continue
                case {"type": "function_call", "call_id": call_id, "name": name}:
                    arguments = item.get("arguments") or "{}"
                    arguments = clean(arguments) if isinstance(arguments, str) else to_json(arguments)
                    part = ToolCall(clean(call_id), clean(name), arguments, _labels(item))
                case _:  # Server tools and the like. Also a blank message that the reasoning before it needs.
                    yield Opaque(self.origin, to_json(_without_nulls(item)))
                    continue
            # These refer to reasoning and to opaque items, so they must leave the view when those do.
            bound = ("id", "caller", "async") if reasoned else ("caller", "async")
            if label := {key: item[key] for key in bound if item.get(key)}:
                yield Opaque(self.origin, to_json({"label": label}))
            yield part

    def parts(self) -> Iterator[ReplyPart]:
        return iter(self._parts)


def texts_of(item: Json, field: str) -> list[str]:
    parts = item.get(field) or ()
    if isinstance(parts, str):
        return [parts]
    return [text for part in parts if (text := part.get("text") or part.get("refusal"))]


def _labels(item: Json) -> str:
    labels = {key: item[key] for key in LASTING_LABELS if item.get(key)}
    return to_json(labels) if labels else ""


def _is_refusal(item: Json) -> bool:
    parts = item.get("content") if item.get("type") == "message" else None
    return isinstance(parts, list) and any(part.get("refusal") for part in parts)


def _is_cut_call(part: ReplyPart) -> bool:
    """llama.cpp marks a call `completed` even when it has only the first half of its JSON."""
    try:
        msgspec.json.decode(part.arguments if isinstance(part, ToolCall) else "{}")
    except msgspec.DecodeError as error:
        return "truncated" in str(error)
    return False


def _without_nulls(item: Json) -> Json:
    return {key: value for key, value in item.items() if value is not None}
