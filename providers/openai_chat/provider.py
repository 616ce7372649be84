"""OpenAI's Chat Completions API, and the many servers that copy it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import msgspec

from foldline.providers.base import NO_TEXT, HTTPProvider
from foldline.providers.http.body import Json
from foldline.providers.schemas import portable, strict
from foldline.runtime.log.chain import has_media
from foldline.runtime.log.content import Content, Media, Opaque, Text, Thinking, ToolCall, ToolSpec
from foldline.runtime.log.events import AssistantMessage, Message, ToolResult, UserMessage
from foldline.runtime.log.openai_chat import chat_call, chat_content
from foldline.runtime.provider import Request

from .stream import ChatReader

_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}  # Google's documented stand-in.
_SHOW_THOUGHTS = {"google": {"thinking_config": {"include_thoughts": True}}}
_NOTED = {"role": "assistant", "content": "Noted."}  # Between two user messages, for a server that wants roles in turn.
_SHORT_ID = 9  # Mistral takes only call ids of exactly this many letters and digits.
_SAME_NAMES = ("temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty", "reasoning_effort")


class OpenAIChat(HTTPProvider):
    """A model behind `POST {base_url}/chat/completions`. It takes the arguments of `HTTPProvider`."""

    path = "chat/completions"
    reader = ChatReader
    setting_fields: ClassVar[Mapping[str, str]] = {**{name: name for name in _SAME_NAMES}, "stop_sequences": "stop"}

    _home = "openai"

    def fixed_fields(self, request: Request) -> Json:
        return {"tools": [self._tool(tool) for tool in request.tools] + self._extra_tools}

    def _tool(self, tool: ToolSpec) -> Json:
        function: Json = {"name": tool.name, "description": tool.description, "parameters": portable(tool.schema)}
        if self._profile.strict_tools and (schema := strict(tool.schema)):
            function.update(parameters=schema, strict=True)
        return {"type": "function", "function": function}

    def opening_items(self, request: Request) -> list[Json]:
        text = request.instructions
        if text and self._profile.cache_control and (mark := self._breakpoint()):  # This one outlives a fold.
            return [{"role": "system", "content": [{"type": "text", "text": text, "cache_control": mark}]}]
        return [{"role": "system", "content": text}] if text else []

    def request_fields(self, request: Request) -> Json:
        profile, settings = self._profile, self._settings(request)
        fields: Json = {
            profile.cap_field: request.max_output_tokens,
            "seed": None,
            "stream_options": {"include_usage": True} if profile.stream_options else None,
            "prompt_cache_key": self._cache_key(request),
            "cache_control": self._moving_breakpoint(request) if profile.cache_control else None,
        }
        fields[profile.seed_field] = settings.get("seed")
        if schema := self._native_schema(request):
            described = {"name": "answer", "strict": True, "schema": schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": described}
        # Gemini refuses a request that has both its own thinking options and an effort.
        if profile.thoughts_on_request and "reasoning_effort" not in settings | self._extra_body:
            fields["extra_body"] = _SHOW_THOUGHTS
        return fields

    def history_items(self, previous: Message | None, messages: Sequence[Message]) -> Iterator[Json]:
        attachments: list[Content] = []
        alternate = self._profile.alternating_roles
        for before, message, after in zip([previous, *messages], messages, [*messages[1:], None], strict=False):
            if isinstance(message, AssistantMessage):
                if alternate and isinstance(before, AssistantMessage):
                    yield {"role": "user", "content": "Go on."}
                yield self._assistant(message)
            elif isinstance(message, UserMessage):
                if alternate and before and not isinstance(before, AssistantMessage):
                    yield _NOTED
                yield self._user(message)
            else:
                # A tool message holds only text, so media follows the last result of the batch, in a user message.
                text, call_id = message.text, self._call_id(message.call_id)
                if media := [part for part in message.parts if isinstance(part, Media)]:
                    attachments += [Text(f"Attached to the result of tool call {call_id}:"), *media]
                    text = text or "The result is attached below."
                yield {"role": "tool", "tool_call_id": call_id, "content": text or NO_TEXT}
                if attachments and not isinstance(after, ToolResult):
                    if alternate:
                        yield _NOTED
                    yield self._user(UserMessage(tuple(attachments)))
                    attachments = []

    def _user(self, message: UserMessage) -> Json:
        # Servers for text-only models may refuse a list.
        content = chat_content(message.parts) if has_media(message) else message.text
        if isinstance(content, list) and self._profile.pdf_as_document_url:
            content = [_as_document(part["file"]) if part["type"] == "file" else part for part in content]
        return {"role": "user", "content": content}

    def _assistant(self, message: AssistantMessage) -> Json:
        calls: list[Json] = []
        thoughts: list[Thinking | Opaque] = []
        for part in message.parts:
            if isinstance(part, Text):
                continue
            if isinstance(part, ToolCall):
                calls.append(chat_call(part) | {"id": self._call_id(part.id)})
            elif part.data:
                thoughts.append(part)
        item: Json = {"role": "assistant", "content": message.text or (None if calls else NO_TEXT)}
        if calls:
            item["tool_calls"] = calls
            if self._profile.signature_required:
                calls[0]["extra_content"] = _UNSIGNED
        if self._profile.reasoning_required:
            item["reasoning_content"] = ""
        for part in thoughts:
            match msgspec.json.decode(part.data):
                case {"field": field} if isinstance(part, Thinking):
                    item[field] = part.text
                case {"chunk": signed} if isinstance(part, Thinking):
                    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": part.text}], **signed}
                    answer = [{"type": "text", "text": item["content"]}] if item["content"] else []
                    item["content"] = [thinking, *answer]
                case {"tag": tag} if isinstance(part, Thinking) and not isinstance(item["content"], list):
                    item["content"] = f"<{tag}>{part.text}</{tag}>\n\n{message.text}"
                case {"call": number, "extra_content": extra} if number < len(calls):
                    calls[number]["extra_content"] = extra
                case {"reasoning_details": details}:
                    item["reasoning_details"] = details
        return item

    def _call_id(self, call_id: str) -> str:
        if not self._profile.short_call_ids or (len(call_id) == _SHORT_ID and call_id.isalnum()):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:_SHORT_ID]


def _as_document(file: Json) -> Json:
    return {"type": "document_url", "document_url": file["file_data"], "document_name": file["filename"]}
