"""Reads a Chat Completions stream. Servers send null for almost any field, so every field allows it."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from foldline.providers.http.body import Json
from foldline.providers.http.reader import ErrorEvent, Reader, decode, to_json
from foldline.runtime.log.content import Opaque, ReplyPart, Text, Thinking, ToolCall, Usage, clean
from foldline.runtime.log.events import Finish
from foldline.runtime.updates import TextDelta, ThinkingDelta

_FINISHES: dict[str, Finish] = {
    "length": "length",
    "model_length": "window",
    "model_context_window_exceeded": "window",
    "content_filter": "refusal",
}
_FAILURES = ("error", "abort", "network_error", "insufficient_system_resource")


class TokenDetails(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


def openai_usage(prompt: int | None, output: int | None, *details: TokenDetails | None) -> Usage:
    """Both of OpenAI's APIs break their two totals down in the same way."""
    read, written = (detail or TokenDetails() for detail in details)
    cached = read.cached_tokens or 0
    return Usage(prompt or 0, output or 0, cached, read.cache_write_tokens or 0, written.reasoning_tokens or 0)


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None
    prompt_cache_hit_tokens: int | None = None  # DeepSeek
    cached_tokens: int | None = None  # Kimi

    def read(self) -> Usage:
        prompt = self.prompt_tokens_details or TokenDetails(self.prompt_cache_hit_tokens or self.cached_tokens)
        # Some servers count reasoning in the total alone.
        rest = self.total_tokens - self.prompt_tokens if self.total_tokens and self.prompt_tokens else 0
        output = max(self.completion_tokens or 0, rest)
        return openai_usage(self.prompt_tokens, output, prompt, self.completion_tokens_details)


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | Json | None = None


class _CallDelta(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None  # Gemini's thought signature.


class _Delta(Struct, gc=False):
    content: str | list[Json] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[Json] | None = None
    tool_calls: list[_CallDelta] | None = None


class _Choice(Struct, gc=False):
    index: int | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None
    usage: _Usage | None = None  # Moonshot


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


class _Call(Struct, gc=False):
    id: str
    name: str = ""
    arguments: list[str] = []
    extra_content: Any = None


_CHUNK = msgspec.json.Decoder(_Chunk)


class ChatReader(Reader):
    def __init__(self, origin: str) -> None:
        super().__init__(origin)
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._thinking_field = ""
        self._ending: Finish = "stop"
        self._details: list[Json] = []
        self._calls: list[_Call] = []
        self._call_at: dict[int | None, _Call] = {}

    @property
    def whole(self) -> bool:
        return self.closed or self.finish is not None  # Some servers never send [DONE].

    def feed(self, data: str) -> None:
        if data.startswith("[DONE]"):
            self.closed = True
            return
        chunk = decode(_CHUNK, data)
        if chunk.error or chunk.object == "error":
            raise ErrorEvent
        for choice in chunk.choices or ():
            if choice.index:
                continue
            if choice.delta:
                self._take(choice.delta)
            if choice.finish_reason in _FAILURES:
                raise ErrorEvent
            if choice.finish_reason:
                self.finish = self.finish or _FINISHES.get(choice.finish_reason, self._ending)
            chunk.usage = chunk.usage or choice.usage
        if chunk.usage:
            self.usage = chunk.usage.read()

    def _take(self, delta: _Delta) -> None:
        if thought := delta.reasoning_content or delta.reasoning:
            self._thinking_field = "reasoning_content" if delta.reasoning_content else "reasoning"
            self._think(thought)
        if isinstance(delta.content, str):
            self._say(delta.content)
        else:
            for piece in delta.content or ():  # Mistral's reasoning models send lists.
                self._say(piece.get("text", ""))
                for thinking in piece.get("thinking", ()):
                    self._think(thinking.get("text", ""))
        if delta.refusal:
            self._say(delta.refusal)
            self._ending = "refusal"
        for detail in delta.reasoning_details or ():
            self._add_detail(detail)
        for call in delta.tool_calls or ():
            self._add_call(call)

    def _say(self, text: str) -> None:
        self._text.append(text)
        self.show(TextDelta, text)

    def _think(self, text: str) -> None:
        self._thinking.append(text)
        self.show(ThinkingDelta, text)

    def _add_detail(self, detail: Json) -> None:
        """OpenRouter streams a block of reasoning in pieces, signs the last, and wants the block back whole."""
        last = self._details[-1] if self._details else {}
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(detail.get("type", ""))
        if field and all(last.get(key) == detail.get(key) for key in ("type", "index")) and not last.get("signature"):
            joined = (last.get(field) or "") + (detail.get(field) or "")
            last.update({key: value for key, value in detail.items() if value}, **{field: joined})
        else:
            self._details.append(detail)

    def _add_call(self, delta: _CallDelta) -> None:
        function = delta.function or _Function()
        call = self._call_at.get(delta.index)
        # Gemini gives parallel calls one index or none, and tells them apart only by their ids or names.
        if call is None or (function.name and call.name and (delta.id != call.id if delta.id else delta.index is None)):
            call = self._call_at[delta.index] = _Call("")
            self._calls.append(call)
        call.id = call.id or delta.id or ""
        call.name = call.name or function.name or ""
        call.extra_content = call.extra_content or delta.extra_content
        if arguments := function.arguments:
            call.arguments.append(arguments if isinstance(arguments, str) else to_json(arguments))

    def parts(self) -> Iterator[ReplyPart]:
        if thinking := "".join(self._thinking):
            replayed = self._thinking_field and not self._details
            yield Thinking(clean(thinking), self.origin, to_json({"field": self._thinking_field}) if replayed else "")
        if self._details:
            yield Opaque(self.origin, to_json({"reasoning_details": self._details}))
        if text := "".join(self._text):
            yield Text(clean(text))
        for number, call in enumerate(self._calls):
            if call.extra_content:
                yield Opaque(self.origin, to_json({"call": number, "extra_content": call.extra_content}))
            call_id = call.id or f"call_{secrets.token_hex(8)}"
            yield ToolCall(clean(call_id), clean(call.name), clean("".join(call.arguments)) or "{}")
