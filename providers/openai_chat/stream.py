"""Reads a Chat Completions stream. Servers send null for almost any field, so every field allows it."""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from foldline.providers.http.body import Json
from foldline.providers.http.reader import ErrorEvent, StreamReader, decode, to_json
from foldline.runtime.log.content import Opaque, ReplyPart, Text, Thinking, ToolCall, Usage, clean
from foldline.runtime.log.events import Finish
from foldline.runtime.updates import ThinkingDelta

from .calls import CallDelta, Calls, Function, arguments_of
from .think_tags import ThinkTags

_FINISHES: dict[str, Finish] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "window",
    "model_context_window_exceeded": "window",
    "content_filter": "refusal",
    "refusal": "refusal",
    "malformed_function_call": "invalid",  # Gemini
}
_FAILURES = ("error", "abort", "network_error", "insufficient_system_resource")

# Groq checks the model's calls, and reports a wrong one as an error with one of these codes.
_WRONG_CALL = ("tool_use_failed", "output_parse_failed")
_LONGEST_COMPLAINT = 1_000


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
    num_cached_tokens: int | None = None  # Mistral

    def read(self) -> Usage:
        prompt = self.prompt_tokens_details or TokenDetails()
        elsewhere = self.prompt_cache_hit_tokens or self.cached_tokens or self.num_cached_tokens
        prompt.cached_tokens = prompt.cached_tokens or elsewhere
        # Some servers count reasoning in the total alone.
        rest = self.total_tokens - self.prompt_tokens if self.total_tokens and self.prompt_tokens else 0
        output = max(self.completion_tokens or 0, rest)
        return openai_usage(self.prompt_tokens, output, prompt, self.completion_tokens_details)


class _Delta(Struct, gc=False):
    content: str | list[Json] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[Json] | None = None
    tool_calls: list[CallDelta] | None = None


class _Choice(Struct, gc=False):
    index: int | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None
    usage: _Usage | None = None  # Moonshot


class _Groq(Struct, gc=False):
    usage: _Usage | None = None
    error: Any = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None
    x_groq: _Groq | None = None


_CHUNK = msgspec.json.Decoder(_Chunk)


class ChatReader(StreamReader):
    """The `data` of each thinking or opaque part says how it came, so that it can go back in the same way."""

    def __init__(self, origin: str, has_tools: bool) -> None:
        super().__init__(origin, has_tools)
        self._content = ThinkTags(self.deltas.append)
        self._thinking: list[str] = []
        self._thinking_form: Json = {}
        self._ending: Finish = "stop"
        self._details: list[Json] = []
        self._calls = Calls()

    def feed(self, data: str) -> bool:
        if data.startswith("[DONE]"):
            self._close()
            return True
        chunk, progressed = decode(_CHUNK, data), False
        if chunk.error or chunk.object == "error" or (chunk.x_groq and chunk.x_groq.error):
            raise ErrorEvent
        usage = chunk.usage or (chunk.x_groq.usage if chunk.x_groq else None)
        for choice in chunk.choices or ():
            if choice.index:
                continue
            if choice.delta:
                progressed |= self._take(choice.delta)
            if reason := (choice.finish_reason or "").lower():
                if reason in _FAILURES:
                    raise ErrorEvent
                self.finish, progressed = self.finish or _FINISHES.get(reason, self._ending), True
            usage = usage or choice.usage
        if usage and (usage.prompt_tokens or usage.completion_tokens):
            self.usage = usage.read()
        return progressed

    def end(self) -> None:
        if self.finish:  # Some servers never send [DONE].
            self._close()

    def _close(self) -> None:
        self._content.close(thought_elsewhere=bool(self._thinking))
        self.closed = True

    def salvage(self, error: str) -> bool:
        """The model is shown its wrong call. If it had no tools, there is no call to correct, so it is asked again."""
        if not self.has_tools:
            return False
        with suppress(ValueError, RecursionError):
            match json.loads(error):
                case {"error": {"code": code, "message": str(message)} as report} if code in _WRONG_CALL:
                    self.finish, self.complaint = "invalid", clean(message[:_LONGEST_COMPLAINT])
                    self._close()
                    match json.loads(str(report.get("failed_generation"))):
                        case {"name": str(name), "arguments": arguments}:
                            self._calls.add(CallDelta(len(self._calls.all), None, Function(name, arguments)))
        return self.closed

    def _take(self, delta: _Delta) -> bool:
        if thought := delta.reasoning_content or delta.reasoning:
            self._thinking_form = {"field": "reasoning_content" if delta.reasoning_content else "reasoning"}
            self._think(thought)
        if isinstance(delta.content, str):
            self._content.feed(delta.content)
        else:
            for chunk in delta.content or ():
                self._take_chunk(chunk)
        if delta.refusal:
            self._content.feed(delta.refusal)
            self._ending = "refusal"
        for detail in delta.reasoning_details or ():
            self._add_detail(detail)
        for call in delta.tool_calls or ():
            self._calls.add(call)
        return bool(delta.content or thought or delta.refusal or delta.reasoning_details or delta.tool_calls)

    def _take_chunk(self, chunk: Json) -> None:
        """Mistral's reasoning models send their content as a list."""
        self._content.feed(chunk.get("text") or "")
        if (thinking := chunk.get("thinking")) is not None:
            signed = {"signature": chunk["signature"]} if chunk.get("signature") else {}
            self._thinking_form = {"chunk": self._thinking_form.get("chunk", {}) | signed}
            self._think(thinking if isinstance(thinking, str) else "".join(it.get("text") or "" for it in thinking))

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

    def parts(self) -> Iterator[ReplyPart]:
        if thinking := "".join(self._thinking):
            yield Thinking(clean(thinking), self.origin, "" if self._details else to_json(self._thinking_form))
        if (tagged := "".join(self._content.thinking)).strip():
            # What Gemini puts between its tags is a summary for people, and no state of the model's.
            yield Thinking(clean(tagged), self.origin, '{"tag":"think"}' if self._content.opening == "<think>" else "")
        if self._details:
            yield Opaque(self.origin, to_json({"reasoning_details": self._details}))
        if text := "".join(self._content.answer):
            yield Text(clean(text))
        for number, call in enumerate(self._calls.all):
            if call.extra_content:
                yield Opaque(self.origin, to_json({"call": number, "extra_content": call.extra_content}))
            call_id = call.id or f"call_{secrets.token_hex(8)}"
            yield ToolCall(clean(call_id), clean(call.name), clean(arguments_of(call.pieces)))
