"""OpenAI's Responses API, used statelessly: the server stores nothing, and reasoning travels encrypted."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import anyio.to_thread
import msgspec
from msgspec import Struct, structs

from foldline.providers.base import HTTPProvider, Quirk
from foldline.providers.http.body import Json
from foldline.providers.http.reader import Reader, to_json
from foldline.runtime.errors import ProviderError
from foldline.runtime.log.checkpoint import NativeState
from foldline.runtime.log.content import Content, Opaque, Text, Thinking, ToolCall, Usage
from foldline.runtime.log.events import AssistantMessage, Finish, Message, UserMessage
from foldline.runtime.log.openai_chat import data_url
from foldline.runtime.provider import Request
from foldline.runtime.sizing.tokens import count_tokens

from .stream import ResponsesReader, ResponsesUsage, texts_of

_SMALLEST_CAP = 16
_COMPACT_FIELDS = ("model", "reasoning", "service_tier", "prompt_cache_key", "safety_identifier")
_QUIRKS = {"no_encrypted_reasoning": Quirk(r"Encrypted content is not supported")}


class _Compacted(Struct):
    output: list[Json]
    usage: ResponsesUsage | None = None


class OpenAIResponses(HTTPProvider):
    """A model behind `POST {base_url}/responses`."""

    _home = "openai"
    _path = "responses"
    _array = "input"
    _reader = ResponsesReader
    _known_quirks = _QUIRKS

    async def compact(self, request: Request, focus: str | None) -> tuple[NativeState, Usage]:
        if focus:
            instructions = f"{request.instructions}\n\nWhen you compact this conversation, keep above all: {focus}"
            request = structs.replace(request, instructions=instructions.lstrip(), memo={})
        fields = {key: value for key, value in self._fields(self._settings(None)).items() if key in _COMPACT_FIELDS}
        compacted = await self._endpoint.fetch("responses/compact", _Compacted, self._body(request).close(fields))
        if not any(item.get("encrypted_content") for item in compacted.output):
            raise ProviderError(f"{self.name}: The server's compaction holds no compacted state.")
        usage = (compacted.usage or ResponsesUsage()).read()
        # Some messages are kept whole beside the encrypted item, whose size is known only as the output's.
        kept = "\n".join(text for item in compacted.output for text in texts_of(item, "content"))
        tokens = usage.output_tokens + await anyio.to_thread.run_sync(count_tokens, kept)
        return NativeState(self.name, to_json(compacted.output), tokens), usage

    def _fixed(self, request: Request) -> Json:
        tools = [
            {
                "type": "function",
                "name": tool.name,
                "description": tool.description,
                "parameters": msgspec.Raw(tool.schema),
                "strict": False,  # Strict mode would make every optional parameter required.
            }
            for tool in request.tools
        ]
        return {"instructions": request.instructions, "tools": tools + self._extra_tools}

    def _opening(self, request: Request) -> list[msgspec.Raw]:
        return msgspec.json.decode(request.native.data, type=list[msgspec.Raw]) if request.native else []

    def _settings(self, cap: int | None) -> Json:
        return {
            "store": False,
            "include": None if "no_encrypted_reasoning" in self._quirks else ["reasoning.encrypted_content"],
            "max_output_tokens": cap and max(cap, _SMALLEST_CAP),
            "reasoning": {"effort": self._effort} if self._effort else None,
        }

    def _items(self, previous: Message | None, messages: Sequence[Message]) -> Iterator[Any]:
        for message in messages:
            if isinstance(message, AssistantMessage):
                yield from _output_items(message)
            elif isinstance(message, UserMessage):
                yield {"type": "message", "role": "user", "content": _content(message.parts)}
            else:
                yield {"type": "function_call_output", "call_id": message.call_id, "output": _content(message.parts)}

    def _finish(self, reader: Reader, cap: int | None) -> Finish:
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
