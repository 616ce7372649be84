"""Reads a Messages stream."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct, structs

from foldline.providers.http.body import Json
from foldline.providers.http.reader import ErrorEvent, StreamReader, decode, to_json
from foldline.runtime.log.content import NO_USAGE, Opaque, ReplyPart, Text, Thinking, ToolCall, Usage, clean
from foldline.runtime.log.events import Finish
from foldline.runtime.updates import TextDelta, TextReset, ThinkingDelta

_FINISHES: dict[str, Finish] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "window",
    "refusal": "refusal",
    "pause_turn": "pause",
    "compaction": "pause",
    "schema_enforcement_failed": "invalid",
    "server_timeout": "invalid",
}
_UNREMARKABLE = (None, {"type": "direct"})


class _Delta(Struct, gc=False):
    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
    content: Any = None
    encrypted_content: str | None = None
    stop_reason: str | None = None
    container: Json | None = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: _Delta | None = None
    content_block: Json | None = None
    message: Json | str | None = None
    usage: Json | None = None
    error: Any = None


_EVENT = msgspec.json.Decoder(_Event)


class MessagesReader(StreamReader):
    """An opaque part is a block to send back as it is, the `label` of the call that follows it, or the `container`."""

    def __init__(self, origin: str, has_tools: bool) -> None:
        super().__init__(origin, has_tools)
        self._id: str | None = None
        self._blocks: dict[int, tuple[Json, list[str]]] = {}  # Each as it started, and its streamed pieces.
        self._counts: Json = {}
        self._container: Json | None = None
        self._parts: list[ReplyPart] = []
        self.compaction_usage = NO_USAGE

    def feed(self, data: str) -> bool:
        event = decode(_EVENT, data)
        match event.type:
            case "content_block_delta" if event.delta:
                self._extend(*self._blocks[event.index], event.delta)
            case "content_block_start" if event.content_block:
                self._start_block(event.index, event.content_block)
            case "message_start" if isinstance(event.message, dict):
                self._start_message(event.message)
            case "message_delta":
                self._count(event.usage)
                if event.delta:
                    self._note(event.delta.stop_reason, event.delta.container)
            case "message_stop":
                self._close()
            case kind if kind.endswith("error") or (event.error and not kind):
                raise ErrorEvent
        return event.type != "ping"

    def _start_message(self, message: Json) -> None:
        """It is usually empty. But when the model's own code calls a tool, the whole reply comes here."""
        if self._blocks and message.get("id") != self._id:  # A gateway has started over.
            self._blocks.clear()
            self.deltas.append(TextReset())
        self._id = message.get("id")
        self._count(message.get("usage"))
        self._note(message.get("stop_reason"), message.get("container"))
        for index, block in enumerate(message.get("content") or ()):
            self._start_block(index, block)

    def _start_block(self, index: int, block: Json) -> None:
        self._blocks[index] = block, []
        if block["type"] in ("text", "thinking"):
            self._extend(*self._blocks[index], _Delta(None, block.get("text"), block.get("thinking")))

    def _note(self, stop_reason: str | None, container: Json | None) -> None:
        self._container = container or self._container
        if stop_reason:
            self.finish = _FINISHES.get(stop_reason, "stop")

    def _extend(self, block: Json, pieces: list[str], delta: _Delta) -> None:
        pieces.append(delta.text or delta.thinking or delta.partial_json or "")
        if delta.text:
            self.show(TextDelta, delta.text)
        elif delta.thinking:
            self.show(ThinkingDelta, delta.thinking)
        elif delta.signature:
            block["signature"] = delta.signature
        elif delta.type == "compaction_delta":
            block["content"] = delta.content  # It replaces, and does not append.
            if delta.encrypted_content:
                block["encrypted_content"] = delta.encrypted_content

    def _count(self, usage: Json | None) -> None:
        """Figures are running totals, and each event gives only some."""
        self._counts.update({key: value for key, value in (usage or {}).items() if value is not None})

    def _close(self) -> None:
        self._parts = [part for block, pieces in self._blocks.values() for part in self._convert(block, pieces)]
        if self._container and self._container.get("id"):
            self._parts.insert(0, Opaque(self.origin, to_json({"container": self._container["id"]})))
        # A compaction's tokens appear only among the iterations. They are paid for, but are no part of the context.
        compactions = [it for it in self._counts.get("iterations", ()) if it.get("type") == "compaction"]
        apart = self.compaction_usage = sum(map(_usage, compactions), NO_USAGE)
        self.usage = structs.replace(
            _usage(self._counts),
            summarizer_input_tokens=apart.input_tokens,
            summarizer_output_tokens=apart.output_tokens,
        )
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
                # A caller refers to a server tool's block, so it must leave the view when that does.
                label = {key: block[key] for key in ("caller", "toolset_name") if block.get(key) not in _UNREMARKABLE}
                if label:
                    yield Opaque(self.origin, to_json({"label": label}))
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
    for_an_hour = int((counts.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0)
    prompt = count("input_tokens") + cached + written
    return Usage(prompt, count("output_tokens"), cached, written, thinking, cache_write_1h_tokens=for_an_hour)
