"""Anthropic's Messages API."""

from __future__ import annotations

import base64
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import msgspec
from msgspec import structs

from foldline.providers.base import NO_TEXT, HTTPProvider
from foldline.providers.http.body import Json
from foldline.providers.http.discovery import Served
from foldline.providers.schemas import portable, strict
from foldline.runtime.errors import ProviderError
from foldline.runtime.log.checkpoint import NativeState
from foldline.runtime.log.content import (
    NO_USAGE,
    Content,
    Media,
    Opaque,
    ReplyPart,
    Text,
    Thinking,
    ToolCall,
    ToolSpec,
    Usage,
)
from foldline.runtime.log.events import AssistantMessage, Message, ToolResult
from foldline.runtime.provider import Emit, Request
from foldline.runtime.sizing.tokens import count_tokens

from .stream import MessagesReader

_VERSION = "2026-10-21"
_VERSION_WITH_SAMPLING = "2023-06-01"  # The newer one refuses these fields, even for the models that take them.
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k")
_COMPACTION_BETA = "compact-2026-09-04"

# The API requires a cap. The default leaves room for long thinking, but takes at most a share of a small window.
_DEFAULT_CAP = 32_000
_WINDOW_PER_CAP = 8
_SHOWN_THINKING = {"type": "adaptive", "display": "summarized"}
_LEAST_THINKING = 1024  # The smallest fixed budget that the API takes.

# The API's limits on all of a request's strict schemas together.
_MOST_STRICT_TOOLS = 20
_MOST_STRICT_UNIONS = 16

# These shape a reply, and a request for compaction is refused if it has them.
_REPLY_FIELDS = ("stop_sequences", "tool_choice", "context_management", "output_config")
_FOCUS = (
    "Summarize this conversation so that the work can go on from the summary alone: the goal, what is done, "
    "the decisions made, what comes next, and the exact names, paths and figures in play. Keep above all: "
)
_LONGEST_INSTRUCTIONS = 16_384


class Anthropic(HTTPProvider):
    """A model behind `POST {base_url}/messages`.

    It takes the arguments of `HTTPProvider`. A base URL that does not end in `/v1` gets that added.
    """

    path = "messages"
    reader = MessagesReader
    setting_fields: ClassVar[Mapping[str, str]] = {
        **{name: name for name in (*_SAMPLING_FIELDS, "stop_sequences")},
        "reasoning_effort": "output_config",
    }

    _home = "anthropic"
    _own_headers: ClassVar[Mapping[str, str]] = {"anthropic-version": _VERSION}

    async def generate(self, request: Request, emit: Emit) -> AssistantMessage:
        """As `HTTPProvider.generate`, with a default cap, since the API requires one."""
        request = await self._capped(request)
        try:
            return await super().generate(request, emit)
        except ProviderError as error:
            # A container expires. The kernel then drops it, together with the other state that is no longer accepted.
            blames_container = "container" in str(error).removeprefix(self.name).lower()
            if error.kind == "bad_request" and blames_container and self._body(request).carried:
                error.kind = "thinking"
            raise

    async def compact(self, request: Request, focus: str | None) -> tuple[NativeState, Usage]:
        """Have the server summarize all of `request`. Cancelling it changes nothing.

        Args:
            request: The history to compact.
            focus: What to keep above all.

        Returns:
            A signed summary that stands in for the history, and the tokens that making it took.

        Raises:
            ProviderError: The server refused, or gave no summary.
        """
        fields = self._fields(await self._capped(request))
        fields = {key: value for key, value in fields.items() if key not in _REPLY_FIELDS}
        fields["compaction"] = {"type": "summarize"}
        if focus:
            fields["compaction"]["instructions"] = (_FOCUS + focus)[:_LONGEST_INSTRUCTIONS]
        reader = await self._stream(request, fields, lambda delta: None)
        assert isinstance(reader, MessagesReader)
        for part in reader.parts():
            if isinstance(part, Opaque):
                match msgspec.json.decode(part.data):
                    case {"type": "compaction", "content": str(summary)} if summary:
                        state = NativeState(self.name, part.data, count_tokens(summary), summary)
                        return state, reader.usage if reader.compaction_usage == NO_USAGE else reader.compaction_usage
        raise ProviderError(f"{self.name}: The server's compaction holds no summary.")

    async def _capped(self, request: Request) -> Request:
        if request.max_output_tokens:
            return request
        return structs.replace(request, max_output_tokens=self._cap or (await self.limits()).max_output_tokens)

    def _default_cap(self, served: Served) -> int:
        return min(_DEFAULT_CAP, served.max_output_tokens or _DEFAULT_CAP, max(served.window // _WINDOW_PER_CAP, 1))

    def _api_root(self, path: str) -> str:
        """Vendors publish their base URLs for Anthropic's SDK, which adds the version itself."""
        return path if path.endswith("/v1") else f"{path}/v1"

    def auth_headers(self, key: str) -> dict[str, str]:
        # Some compatible servers know only the older header. Azure would take a token in it for a wrong key.
        older = self._owner != "anthropic" and not (self._owner == "azure" and self._credentials.renewable)
        return super().auth_headers(key) | ({"x-api-key": key} if older else {})

    def _request_headers(self, request: Request, fields: Json) -> dict[str, str]:
        headers = {}
        if any(name in fields for name in _SAMPLING_FIELDS):
            headers["anthropic-version"] = self._extra_headers.get("anthropic-version", _VERSION_WITH_SAMPLING)
        if request.native or "compaction" in fields:
            betas = filter(None, (self._extra_headers.get("anthropic-beta"), _COMPACTION_BETA))
            headers["anthropic-beta"] = ",".join(betas)
        return headers

    def fixed_fields(self, request: Request) -> Json:
        tools, system = list(self._tools(request.tools)), _blocks([Text(request.instructions)])
        # The top-level breakpoint follows the history's end. This one outlives a fold, and serves other sessions too.
        if (stable := system or tools) and (mark := self._breakpoint()):
            stable[-1]["cache_control"] = mark
        return {"tools": self._extra_tools + tools, "system": system}

    def _tools(self, tools: Sequence[ToolSpec]) -> Iterator[Json]:
        """As many are strict as the API allows. Code that calls tools, which comes as an extra tool, allows none."""
        tools_left = _MOST_STRICT_TOOLS if self._profile.strict_tools and not self._extra_tools else 0
        unions_left = _MOST_STRICT_UNIONS
        for tool in tools:
            item: Json = {"name": tool.name, "description": tool.description, "input_schema": portable(tool.schema)}
            if tools_left and (schema := strict(tool.schema)) and (unions := _unions_in(schema)) <= unions_left:
                item.update(input_schema=schema, strict=True)
                tools_left, unions_left = tools_left - 1, unions_left - unions
            yield item

    def opening_items(self, request: Request) -> list[Json]:
        return [{"role": "assistant", "content": [msgspec.Raw(request.native.data)]}] if request.native else []

    def request_fields(self, request: Request) -> Json:
        output: Json = {}
        if effort := self._settings(request).get("reasoning_effort"):
            output["effort"] = effort
        if schema := self._native_schema(request):
            output["format"] = {"type": "json_schema", "schema": schema}
        return {
            "max_tokens": request.max_output_tokens,
            "cache_control": self._moving_breakpoint(request),
            "output_config": output or None,
            "thinking": _SHOWN_THINKING if self._profile.hides_thinking and self._is_reasoning(effort) else None,
        }

    def _is_reasoning(self, effort: str | None) -> bool:
        """In this API an effort does not turn thinking on."""
        match self._extra_body:
            case {"thinking": {"type": kind}}:
                return kind in ("adaptive", "enabled")
        return self._profile.reasons_by_default

    def _fields(self, request: Request) -> Json:
        """A fixed budget for thinking must be below the cap, which is lower for a summary or in a full window."""
        fields = super()._fields(request)
        match fields:
            case {"thinking": {"budget_tokens": int(budget)}, "max_tokens": cap} if budget >= cap:
                thinking = fields.pop("thinking")
                if cap > _LEAST_THINKING:
                    fields["thinking"] = {**thinking, "budget_tokens": max(cap // 2, _LEAST_THINKING)}
        return fields

    def _carried_fields(self, messages: Sequence[Message]) -> Json:
        """The container in which the server ran the model's code, so that it goes on there."""
        carried: Json = {}
        for part in (part for message in messages for part in message.parts):
            if isinstance(part, Opaque) and part.data.startswith('{"container":'):
                carried = msgspec.json.decode(part.data)
        return carried

    def history_items(self, previous: Message | None, messages: Sequence[Message]) -> Iterator[Json]:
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


def _unions_in(schema: msgspec.Raw) -> int:
    return sum(map(bytes(schema).count, (b'"anyOf":', b'"type":[')))


def _result(result: ToolResult) -> Json:
    content = _blocks(result.parts) or [{"type": "text", "text": NO_TEXT}]
    block = {"type": "tool_result", "tool_use_id": result.call_id, "content": content}
    return {**block, "is_error": True} if result.is_error else block


def _blocks(parts: Sequence[Content | ReplyPart]) -> list[Json]:
    """Blank text and unsigned thinking are left out, since the API refuses both."""
    blocks: list[Json] = []
    label: Json = {}
    for part in parts:
        match part:
            case Text(text=text) if text.strip():
                blocks.append({"type": "text", "text": text})
            case ToolCall():
                call = {"type": "tool_use", "id": part.id, "name": part.name, "input": msgspec.Raw(part.arguments)}
                blocks.append(call | label)
                label = {}
            case Thinking(data=data) if data:
                blocks.append({**msgspec.json.decode(data), "thinking": part.text})
            case Opaque(data=data):
                block = msgspec.json.decode(data)
                if "type" in block:
                    blocks.append(block)
                else:
                    label = block.get("label", {})
            case Media(media_type=media_type):
                source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(part.data).decode()}
                blocks.append({"type": "image" if media_type.startswith("image/") else "document", "source": source})
    return blocks
