"""Anthropic's Messages API."""

from __future__ import annotations

import base64
import itertools
from collections.abc import Iterator, Sequence

import msgspec
from msgspec import structs

from foldline.providers.base import NO_TEXT, HTTPProvider, Quirk
from foldline.providers.http.body import Json
from foldline.providers.http.discovery import Served
from foldline.providers.vendors import vendor_at
from foldline.runtime.errors import ProviderError
from foldline.runtime.log.checkpoint import NativeState
from foldline.runtime.log.content import Content, Media, Opaque, ReplyPart, Text, Thinking, ToolCall, Usage
from foldline.runtime.log.events import AssistantMessage, Message, ToolResult
from foldline.runtime.provider import Emit, Request
from foldline.runtime.sizing.tokens import count_tokens

from .stream import MessagesReader

_VERSION = "2026-10-21"
_COMPACTION_BETA = "compact-2026-09-04"
_DEFAULT_CAP = 32_000
_LEAST_THINKING = 1024
_CACHE = {"type": "ephemeral"}
_QUIRKS = {"no_automatic_cache": Quirk(r"(?<!\.)cache_control\W+(Extra inputs|is not|unknown|unsupported)")}

# These shape a reply, and a request for compaction is refused if it has them.
_REPLY_FIELDS = ("stop_sequences", "tool_choice", "context_management", "output_config")
_FOCUS = (
    "Summarize this conversation so that the work can go on from the summary alone: the goal, what is done, "
    "the decisions made, what comes next, and the exact names, paths and figures in play. Keep above all: "
)
_LONGEST_INSTRUCTIONS = 16_384


class Anthropic(HTTPProvider):
    """A model behind `POST {base_url}/messages`. A base URL that does not end in `/v1` gets that added."""

    _home = "anthropic"
    _path = "messages"
    _array = "messages"
    _reader = MessagesReader
    _known_quirks = _QUIRKS

    async def generate(self, request: Request, emit: Emit) -> AssistantMessage:
        if not request.max_output_tokens:
            request = structs.replace(request, max_output_tokens=await self._required_cap())
        return await super().generate(request, emit)

    async def compact(self, request: Request, focus: str | None) -> tuple[NativeState, Usage]:
        fields = self._fields(self._settings(request.max_output_tokens or await self._required_cap()))
        fields = {key: value for key, value in fields.items() if key not in _REPLY_FIELDS}
        fields["compaction"] = {"type": "summarize"}
        if focus:
            fields["compaction"]["instructions"] = (_FOCUS + focus)[:_LONGEST_INSTRUCTIONS]
        reader = await self._stream(request, fields, lambda delta: None)
        for part in reader.parts():
            if isinstance(part, Opaque):
                match msgspec.json.decode(part.data):
                    case {"type": "compaction", "content": str(summary)} if summary:
                        return NativeState(self.name, part.data, count_tokens(summary), summary), reader.usage
        raise ProviderError(f"{self.name}: The server's compaction holds no summary.")

    async def _required_cap(self) -> int | None:
        return self._cap or (await self.limits()).max_output_tokens

    def _default_cap(self, served: Served) -> int:
        return min(_DEFAULT_CAP, served.max_output_tokens or _DEFAULT_CAP, max(served.window // 8, 1))

    def _root(self, path: str) -> str:
        """Vendors publish their base URLs for Anthropic's SDK, which adds the version itself."""
        return path if path.endswith("/v1") else f"{path}/v1"

    def _fields(self, settings: Json) -> Json:
        """A fixed budget for thinking must be below the cap, which is lower for a summary or in a full window."""
        fields = super()._fields(settings)
        match fields:
            case {"thinking": {"budget_tokens": int(budget)}, "max_tokens": cap} if budget >= cap:
                thinking = fields.pop("thinking")
                if cap > _LEAST_THINKING:
                    fields["thinking"] = {**thinking, "budget_tokens": max(cap // 2, _LEAST_THINKING)}
        return fields

    def _base_headers(self, key: str) -> dict[str, str]:
        headers = {**super()._base_headers(key), "anthropic-version": _VERSION}
        if key and vendor_at(self._base_url) != "anthropic":  # Some compatible servers know only the older header.
            headers["x-api-key"] = key
        return headers

    def _request_headers(self, request: Request, fields: Json) -> dict[str, str]:
        if not (request.native or "compaction" in fields):
            return {}
        return {"anthropic-beta": ",".join(filter(None, (self._headers.get("anthropic-beta"), _COMPACTION_BETA)))}

    def _fixed(self, request: Request) -> Json:
        tools: list[Json] = [
            {"name": tool.name, "description": tool.description, "input_schema": msgspec.Raw(tool.schema)}
            for tool in request.tools
        ]
        system = _blocks([Text(request.instructions)])
        # The top-level breakpoint follows the history's end. This one outlives a fold, and serves other sessions too.
        if (stable := system or tools) and (cache := self._extra_body.get("cache_control", _CACHE)):
            stable[-1]["cache_control"] = _CACHE | cache
        return {"tools": self._extra_tools + tools, "system": system}

    def _opening(self, request: Request) -> list[Json]:
        return [{"role": "assistant", "content": [msgspec.Raw(request.native.data)]}] if request.native else []

    def _settings(self, cap: int | None) -> Json:
        return {
            "max_tokens": cap,
            "cache_control": None if "no_automatic_cache" in self._quirks else _CACHE,
            "output_config": {"effort": self._effort} if self._effort else None,
        }

    def _items(self, previous: Message | None, messages: Sequence[Message]) -> Iterator[Json]:
        """The API joins neighbouring messages of one role, so only a reply's results need to be put together."""
        for are_results, run in itertools.groupby(messages, lambda message: isinstance(message, ToolResult)):
            if are_results:
                yield {"role": "user", "content": [_result(it) for it in run if isinstance(it, ToolResult)]}
                continue
            for message in run:
                blocks = _blocks(message.parts)
                if not blocks or blocks[-1]["type"] in ("thinking", "redacted_thinking"):
                    blocks.append({"type": "text", "text": NO_TEXT})
                yield {"role": "assistant" if isinstance(message, AssistantMessage) else "user", "content": blocks}


def _result(result: ToolResult) -> Json:
    content = _blocks(result.parts) or [{"type": "text", "text": NO_TEXT}]
    block = {"type": "tool_result", "tool_use_id": result.call_id, "content": content}
    return {**block, "is_error": True} if result.is_error else block


def _blocks(parts: Sequence[Content | ReplyPart]) -> list[Json]:
    """Blank text and unsigned thinking are left out, since the API refuses both."""
    blocks: list[Json] = []
    for part in parts:
        match part:
            case Text(text=text) if text.strip():
                blocks.append({"type": "text", "text": text})
            case ToolCall():
                blocks.append(
                    {"type": "tool_use", "id": part.id, "name": part.name, "input": msgspec.Raw(part.arguments)}
                )
            case Thinking(data=data) if data:
                blocks.append({**msgspec.json.decode(data), "thinking": part.text})
            case Opaque(data=data):
                blocks.append(msgspec.json.decode(data))
            case Media(media_type=media_type):
                source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(part.data).decode()}
                blocks.append({"type": "image" if media_type.startswith("image/") else "document", "source": source})
    return blocks
