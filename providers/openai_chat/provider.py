"""OpenAI's Chat Completions API, and the many servers that copy it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence

import msgspec

from foldline.providers.base import NO_TEXT, HTTPProvider, Quirk
from foldline.providers.http.body import Json
from foldline.runtime.log.content import Content, Media, Opaque, Text, Thinking
from foldline.runtime.log.events import AssistantMessage, Message, ToolResult, UserMessage
from foldline.runtime.log.openai_chat import chat_call, chat_content
from foldline.runtime.provider import Request

from .stream import ChatReader

_QUIRKS = {
    "alternating_roles": Quirk(r"(?i)unexpected role 'user' after|roles must alternate|successive user", "mistral"),
    "short_call_ids": Quirk(r"(?i)tool call id.{0,80}length (of )?9", "mistral"),
    "no_stream_options": Quirk(r"stream_options", "mistral"),
    "reasoning_required": Quirk(
        r"reasoning_content.{0,40}(passed back|missing)|Missing .reasoning_content", "deepseek"
    ),
    "signature_required": Quirk(r"missing a .?thought_signature", "gemini"),
    "max_completion_tokens": Quirk(r"Use .max_completion_tokens. instead", "openai"),
}
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}  # Google's documented stand-in.


class OpenAIChat(HTTPProvider):
    """A model behind `POST {base_url}/chat/completions`."""

    _home = "openai"
    _path = "chat/completions"
    _array = "messages"
    _reader = ChatReader
    _known_quirks = _QUIRKS

    def _fixed(self, request: Request) -> Json:
        functions = [
            {"name": tool.name, "description": tool.description, "parameters": msgspec.Raw(tool.schema)}
            for tool in request.tools
        ]
        return {"tools": [{"type": "function", "function": function} for function in functions] + self._extra_tools}

    def _opening(self, request: Request) -> list[Json]:
        return [{"role": "system", "content": request.instructions}] if request.instructions else []

    def _settings(self, cap: int | None) -> Json:
        return {
            "max_completion_tokens" if "max_completion_tokens" in self._quirks else "max_tokens": cap,
            "reasoning_effort": self._effort,
            "stream_options": None if "no_stream_options" in self._quirks else {"include_usage": True},
        }

    def _items(self, previous: Message | None, messages: Sequence[Message]) -> Iterator[Json]:
        attachments: list[Content] = []
        for before, message, after in zip([previous, *messages], messages, [*messages[1:], None], strict=False):
            if isinstance(message, AssistantMessage):
                if isinstance(before, AssistantMessage) and "alternating_roles" in self._quirks:
                    yield {"role": "user", "content": "Go on."}
                yield self._assistant(message)
            elif isinstance(message, UserMessage):
                yield from self._user(message.parts, in_turn=before is None or isinstance(before, AssistantMessage))
            else:
                # A tool message holds only text, so media follows the last result of the batch, in a user message.
                text, call_id = message.text, self._call_id(message.call_id)
                if media := [part for part in message.parts if isinstance(part, Media)]:
                    attachments += [Text(f"Attached to the result of tool call {call_id}:"), *media]
                    text = text or "The result is attached below."
                yield {"role": "tool", "tool_call_id": call_id, "content": text or NO_TEXT}
                if attachments and not isinstance(after, ToolResult):
                    yield from self._user(tuple(attachments), in_turn=False)
                    attachments = []

    def _user(self, parts: tuple[Content, ...], *, in_turn: bool) -> Iterator[Json]:
        if not in_turn and "alternating_roles" in self._quirks:
            yield {"role": "assistant", "content": "Noted."}
        texts = [part.text for part in parts if isinstance(part, Text)]
        has_media = len(texts) < len(parts)  # Servers for text-only models may refuse a list.
        yield {"role": "user", "content": chat_content(parts) if has_media else "\n".join(texts)}

    def _assistant(self, message: AssistantMessage) -> Json:
        calls = [chat_call(call) | {"id": self._call_id(call.id)} for call in message.calls]
        item: Json = {"role": "assistant", "content": message.text or (None if calls else NO_TEXT)}
        if calls:
            item["tool_calls"] = calls
            if "signature_required" in self._quirks:
                calls[0]["extra_content"] = _UNSIGNED
        if "reasoning_required" in self._quirks:
            item["reasoning_content"] = ""
        for part in message.parts:
            if isinstance(part, Thinking | Opaque) and part.data:
                match msgspec.json.decode(part.data):
                    case {"field": field} if isinstance(part, Thinking):
                        item[field] = part.text
                    case {"call": number, "extra_content": extra} if number < len(calls):
                        calls[number]["extra_content"] = extra
                    case {"reasoning_details": details}:
                        item["reasoning_details"] = details
        return item

    def _call_id(self, call_id: str) -> str:
        if "short_call_ids" not in self._quirks or (len(call_id) == 9 and call_id.isalnum()):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]
