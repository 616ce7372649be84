"""Reads a Responses stream. Deltas are only shown: the reply is made of the finished items."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from foldline.providers.http.body import Json
from foldline.providers.http.reader import ErrorEvent, Reader, decode, to_json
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
_INCOMPLETE: dict[str | None, Finish] = {"max_output_tokens": "length", None: "length", "content_filter": "refusal"}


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
    item: Json | None = None
    response: _Response | None = None
    error: Any = None


_EVENT = msgspec.json.Decoder(_Event)


class ResponsesReader(Reader):
    def __init__(self, origin: str) -> None:
        super().__init__(origin)
        self._items: list[Json] = []
        self._parts: list[ReplyPart] = []

    def feed(self, data: str) -> None:
        event = decode(_EVENT, data)
        if kind := _SHOWN.get(event.type):
            self.show(kind, event.delta)
        elif event.type == "response.output_item.done" and event.item:
            self._items.append(event.item)  # The copy in `added` may lack part of its encrypted content.
        elif event.type in ("response.completed", "response.incomplete") and event.response:
            self._close(event.response, event.type == "response.completed" and event.response.status != "incomplete")
        elif event.type in ("error", "response.failed") or (event.error and not event.type):
            raise ErrorEvent

    def _close(self, response: _Response, complete: bool) -> None:
        self._items = self._items or response.output or []
        self._parts = list(self._convert())
        self.usage = (response.usage or ResponsesUsage()).read()
        if not complete:
            self.finish = _INCOMPLETE.get((response.incomplete_details or {}).get("reason"), "invalid")
        elif any(part.get("refusal") for item in self._items for part in item.get("content") or ()):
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
                    yield Thinking(clean(text), self.origin, _without_nulls(item) if whole else "")
                    continue
                case {"type": "message"}:
                    text = clean("".join(texts_of(item, "content")))
                    if not text.strip():  # It would leave the view, and its label would fall to the next item.
                        continue
                    part: ReplyPart = Text(text)
                case {"type": "function_call", "call_id": call_id, "name": name}:
                    part = ToolCall(clean(call_id), clean(name), clean(item.get("arguments") or "{}"))
                case _:
                    yield Opaque(self.origin, _without_nulls(item))
                    continue
            if label := {key: item[key] for key in (("id", "phase") if reasoned else ("phase",)) if item.get(key)}:
                yield Opaque(self.origin, to_json({"label": label}))
            yield part

    def parts(self) -> Iterator[ReplyPart]:
        return iter(self._parts)


def texts_of(item: Json, field: str) -> list[str]:
    parts = item.get(field) or ()
    if isinstance(parts, str):
        return [parts]
    return [text for part in parts if (text := part.get("text") or part.get("refusal"))]


def _is_cut_call(part: ReplyPart) -> bool:
    """llama.cpp marks a call `completed` even when it has only the first half of its JSON."""
    try:
        msgspec.json.decode(part.arguments if isinstance(part, ToolCall) else "{}")
    except msgspec.DecodeError as error:
        return "truncated" in str(error)
    return False


def _without_nulls(item: Json) -> str:
    return to_json({key: value for key, value in item.items() if value is not None})
