"""Reads a Messages stream."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from foldline.providers.http.body import Json
from foldline.providers.http.reader import ErrorEvent, Reader, decode, to_json
from foldline.runtime.log.content import NO_USAGE, Opaque, ReplyPart, Text, Thinking, ToolCall, Usage, clean
from foldline.runtime.log.events import Finish
from foldline.runtime.updates import TextDelta, ThinkingDelta

_FINISHES: dict[str, Finish] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "window",
    "refusal": "refusal",
    "pause_turn": "pause",
    "compaction": "pause",
    "schema_enforcement_failed": "invalid",
    "server_timeout": "invalid",
}


class _Delta(Struct, gc=False):
    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
    content: Any = None
    stop_reason: str | None = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: _Delta | None = None
    content_block: Json | None = None
    message: Json | str | None = None
    usage: Json | None = None
    error: Any = None


_EVENT = msgspec.json.Decoder(_Event)


class MessagesReader(Reader):
    def __init__(self, origin: str) -> None:
        super().__init__(origin)
        self._blocks: dict[int, tuple[Json, list[str]]] = {}  # Each as it started, and its streamed pieces.
        self._counts: Json = {}
        self._parts: list[ReplyPart] = []

    def feed(self, data: str) -> None:
        event = decode(_EVENT, data)
        match event.type:
            case "content_block_delta" if event.delta:
                self._extend(*self._blocks[event.index], event.delta)
            case "content_block_start" if block := event.content_block:
                self._blocks[event.index] = block, []
                self._extend(*self._blocks[event.index], _Delta(None, block.get("text"), block.get("thinking")))
            case "message_start" if isinstance(event.message, dict):
                self._count(event.message.get("usage"))
            case "message_delta":
                self._count(event.usage)
                if event.delta and event.delta.stop_reason:
                    self.finish = _FINISHES.get(event.delta.stop_reason, "stop")
            case "message_stop":
                self._close()
            case kind if kind.endswith("error") or (event.error and not kind):
                raise ErrorEvent

    def _extend(self, block: Json, pieces: list[str], delta: _Delta) -> None:
        pieces.append(delta.text or delta.thinking or delta.partial_json or "")
        if delta.text:
            self.show(TextDelta, delta.text)
        elif delta.thinking:
            self.show(ThinkingDelta, delta.thinking)
        elif delta.signature:
            block["signature"] = delta.signature
        elif delta.type == "compaction_delta":
            block["content"] = delta.content

    def _count(self, usage: Json | None) -> None:
        """Figures are running totals, and each event gives only some."""
        self._counts.update({key: value for key, value in (usage or {}).items() if value is not None})

    def _close(self) -> None:
        self._parts = [part for block, pieces in self._blocks.values() for part in self._convert(block, pieces)]
        # A compaction's tokens appear only among the iterations.
        compactions = [it for it in self._counts.get("iterations", ()) if it.get("type") == "compaction"]
        only_compacted = compactions and len(self._parts) == 1
        self.usage = sum(map(_usage, compactions), NO_USAGE) if only_compacted else _usage(self._counts)
        self.closed = True

    def _convert(self, block: Json, pieces: list[str]) -> Iterator[ReplyPart]:
        text = clean("".join(pieces))
        match block["type"]:
            case "text":
                yield from [Text(text)] if text else []
            case "thinking":
                # Anthropic signs all thinking that it finishes. A compatible server may sign none, and want it back.
                replayed = block.get("signature") or self.finish == "stop"
                data = to_json({"signature": "", **block, "thinking": ""}) if replayed else ""
                yield Thinking(text, self.origin, data)
            case "tool_use":
                yield ToolCall(clean(block["id"]), clean(block["name"]), text or to_json(block.get("input") or {}))
            case _:
                with suppress(ValueError):  # A server tool's call that was cut off cannot be sent back.
                    yield Opaque(self.origin, to_json({**block, "input": json.loads(text)} if text else block))

    def parts(self) -> Iterator[ReplyPart]:
        return iter(self._parts)


def _usage(counts: Json) -> Usage:
    def count(key: str) -> int:
        return int(counts.get(key) or 0)

    cached, written = count("cache_read_input_tokens"), count("cache_creation_input_tokens")
    thinking = int((counts.get("output_tokens_details") or {}).get("thinking_tokens") or 0)
    return Usage(count("input_tokens") + cached + written, count("output_tokens"), cached, written, thinking)
