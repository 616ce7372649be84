"""OpenAI's Responses API, used statelessly: the server stores nothing, and reasoning travels encrypted."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import anyio.to_thread
import msgspec
from msgspec import Struct, structs

from foldline.providers.base import HTTPProvider
from foldline.providers.http.body import Json
from foldline.providers.http.reader import StreamReader, to_json
from foldline.providers.schemas import portable, strict
from foldline.runtime.errors import ProviderError
from foldline.runtime.log.checkpoint import NativeState
from foldline.runtime.log.content import Content, Opaque, Text, Thinking, ToolCall, ToolSpec, Usage
from foldline.runtime.log.events import AssistantMessage, Finish, Message, UserMessage
from foldline.runtime.log.foreign import data_url
from foldline.runtime.provider import Request
from foldline.runtime.sizing.tokens import count_tokens

from .stream import LASTING_LABELS, ResponsesReader, ResponsesUsage, texts_of

_SMALLEST_CAP = 16  # OpenAI refuses a lower one.
_COMPACT_FIELDS = ("model", "reasoning", "service_tier", "prompt_cache_key", "safety_identifier")


class _Compacted(Struct):
    output: list[Json]
    usage: ResponsesUsage | None = None


class OpenAIResponses(HTTPProvider):
    """A model behind `POST {base_url}/responses`. It takes the arguments of `HTTPProvider`."""

    path = "responses"
    reader = ResponsesReader
    history_field = "input"
    setting_fields: ClassVar[Mapping[str, str]] = {
        "temperature": "temperature",
        "top_p": "top_p",
        "reasoning_effort": "reasoning",
    }

    _home = "openai"

    async def compact(self, request: Request, focus: str | None) -> tuple[NativeState, Usage]:
        """Have the server compact all of `request`. Cancelling it changes nothing.

        Args:
            request: The history to compact.
            focus: What to keep above all.

        Returns:
            Encrypted state that stands in for the history, and the tokens that making it took.

        Raises:
            ProviderError: The server refused, or gave no state.
        """
        instructions = request.instructions
        if focus:
            instructions = f"{instructions}\n\nWhen you compact this conversation, keep above all: {focus}".lstrip()
        # Instructions among the input would be kept in the state, and so be sent twice from then on.
        body = self._body(structs.replace(request, instructions="", memo={}))
        fields = {key: value for key, value in self._fields(request).items() if key in _COMPACT_FIELDS}
        if instructions:
            fields["instructions"] = instructions
        compacted = await self._endpoint.fetch("responses/compact", _Compacted, body.close(fields))
        if not any(item.get("encrypted_content") for item in compacted.output):
            raise ProviderError(f"{self.name}: The server's compaction holds no compacted state.")
        usage = (compacted.usage or ResponsesUsage()).read()
        # Some messages are kept whole beside the encrypted item, whose size is known only as the output's.
        kept = "\n".join(text for item in compacted.output for text in texts_of(item, "content"))
        tokens = usage.output_tokens + await anyio.to_thread.run_sync(count_tokens, kept)
        return NativeState(self.name, to_json(compacted.output), tokens), usage

    def fixed_fields(self, request: Request) -> Json:
        tools = [self._tool(tool) for tool in request.tools] + self._extra_tools
        return {"instructions": "" if self._instructs_in_input(request) else request.instructions, "tools": tools}

    def _tool(self, tool: ToolSpec) -> Json:
        schema = strict(tool.schema) if self._profile.strict_tools else None
        return {
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": schema or portable(tool.schema),
            "strict": schema is not None,  # Left unsaid, it can mean strict, which makes every parameter required.
        }

    def _instructs_in_input(self, request: Request) -> bool:
        """The server may drop whatever precedes a compaction item, so then the instructions keep their own field."""
        compacts = request.native or "context_management" in self._extra_body
        return bool(request.instructions) and self._profile.instructions_in_input and not compacts

    def opening_items(self, request: Request) -> Sequence[Any]:
        if self._instructs_in_input(request):
            return [{"type": "message", "role": "developer", "content": request.instructions}]
        return msgspec.json.decode(request.native.data, type=list[msgspec.Raw]) if request.native else []

    def request_fields(self, request: Request) -> Json:
        effort, cap = self._settings(request).get("reasoning_effort"), request.max_output_tokens
        reasoning = {"effort": effort} if effort else {}
        if self._profile.hides_thinking and self._is_reasoning(effort):
            reasoning["summary"] = "auto"
        schema = self._native_schema(request)
        return {
            "store": False,
            "include": ["reasoning.encrypted_content"] if self._profile.encrypts_reasoning else None,
            "max_output_tokens": cap and max(cap, _SMALLEST_CAP),
            "reasoning": reasoning or None,
            "text": schema and {"format": {"type": "json_schema", "name": "answer", "strict": True, "schema": schema}},
            "prompt_cache_key": self._cache_key(request),
            "cache_control": self._moving_breakpoint(request) if self._profile.cache_control else None,
        }

    def history_items(self, previous: Message | None, messages: Sequence[Message]) -> Iterator[Any]:
        reply = list(_output_items(previous)) if isinstance(previous, AssistantMessage) else []
        for message in messages:
            if isinstance(message, AssistantMessage):
                yield from (reply := list(_output_items(message)))
            elif isinstance(message, UserMessage):
                yield {"type": "message", "role": "user", "content": _content(message.parts)}
            else:
                item = {"type": "function_call_output", "call_id": message.call_id, "output": _content(message.parts)}
                # The result of a call that the model's own program made must say so too.
                callers = (it["caller"] for it in reply if "caller" in it and it.get("call_id") == message.call_id)
                yield item | {"caller": caller} if (caller := next(callers, None)) else item

    def _finish(self, reader: StreamReader, cap: int | None) -> Finish:
        """llama.cpp says `completed` of a reply that it cut off, so the figures have to tell."""
        spent = reader.usage
        if reader.finish == "stop" and (spent.output_tokens >= (cap or math.inf) or spent.total_tokens == self._window):
            reader.finish = "length"
        return super()._finish(reader, cap)


def _output_items(message: AssistantMessage) -> Iterator[Json]:
    """A reply as the items that it came in.

    OpenAI refuses reasoning without the item that followed it, and that item's id without the reasoning. So reasoning
    waits here for its item, and ids are kept in opaque parts, which leave the view when thinking does.
    """
    waiting: list[Json] = []
    label: Json = {}
    for part in message.parts:
        match part:
            case Thinking(data=data):
                waiting += [msgspec.json.decode(data)] if data else []
                continue
            case Opaque(data=data):
                item = msgspec.json.decode(data)
                if "label" in item:
                    label = item["label"]
                    continue
            case ToolCall():
                item = {"type": "function_call", "call_id": part.id, "name": part.name, "arguments": part.arguments}
            case Text(text=text) if "id" in label:
                content = [{"type": "output_text", "text": text, "annotations": []}]
                item = {"type": "message", "role": "assistant", "status": "completed", "content": content}
            case Text(text=text):
                item = {"type": "message", "role": "assistant", "content": text}
        if isinstance(part, Text | ToolCall) and part.labels:
            lasting = msgspec.json.decode(part.labels)
            item |= {key: lasting[key] for key in LASTING_LABELS if key in lasting}
        yield from waiting
        yield item | label
        waiting, label = [], {}


def _content(parts: tuple[Content, ...]) -> str | list[Json]:
    texts = [part.text for part in parts if isinstance(part, Text)]
    return "\n".join(texts) if len(texts) == len(parts) else [_part(part) for part in parts]


def _part(part: Content) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if part.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
    return {"type": "input_file", "file_data": data_url(part), "filename": part.name or "document.pdf"}
