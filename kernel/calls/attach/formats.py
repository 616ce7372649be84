"""The three APIs that an attached loop may speak: how its replies, usage and tools are read, and requests written.

The runtime's converters give a message back exactly as it came. A request needs more: it must be valid even if a
message was stored as a whole response, or came from another API.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from foldline.runtime.log import anthropic_messages, openai_chat, openai_responses
from foldline.runtime.log.content import Media, Text, ToolSpec, Usage
from foldline.runtime.log.events import AssistantMessage, Event, Finish, Message, ToolResult, UserMessage
from foldline.runtime.log.foreign import Json, as_text, counts, plain

FormatName = Literal["chat", "responses", "anthropic"]

ORIGINS = (openai_chat.ORIGIN, openai_responses.ORIGIN, anthropic_messages.ORIGIN)

_FINISHES: dict[object, Finish] = {"length": "length", "max_output_tokens": "length", "content_filter": "refusal"}
_SCHEMA_KEYS = ("parameters", "input_schema")


class Format(Struct, frozen=True):
    convert: Callable[[Iterable[Any]], list[Message]]
    write: Callable[[Sequence[Message]], list[Json]]
    write_tool: Callable[[ToolSpec], Json]
    has_system_role: bool = True

    def read(self, items: Sequence[Any]) -> list[Message]:
        """A whole response stands for its reply, with its usage."""
        messages = self.convert(each for item in items for each in _unwrapped(item))
        if other := next((each for each in messages if not isinstance(each, Message)), None):
            raise ValueError(f"Only messages can be appended, and not a {other.type} event.")
        return messages


def as_items(given: Any) -> list[Any]:
    """One message, or several."""
    if isinstance(given, Mapping | Event) or hasattr(given, "model_dump"):
        return [given]
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise TypeError(f"A message is a dict, such as {{'role': 'user', 'content': 'Hi'}}, not {given!r:.80}.")
    return list(given)


def _unwrapped(item: Any) -> list[Any]:
    fields = item if isinstance(item, Mapping) else getattr(item, "__dict__", {})
    if "role" in fields or "type" in fields or not fields.keys() & {"choices", "output"}:
        return [item]
    match response := plain(item):
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            messages, reason = openai_chat.from_chat([message]), choice.get("finish_reason")
        case {"output": list(output)}:
            messages = openai_responses.from_responses(output)
            reason = (response.get("incomplete_details") or {}).get("reason")
        case _:
            return [item]
    usage, finish = usage_from(response.get("usage") or {}), _FINISHES.get(reason, "stop")
    return [replace(m, usage=usage, finish=finish) if isinstance(m, AssistantMessage) else m for m in messages]


def usage_from(given: object) -> Usage:
    """Any of the three APIs' `usage`, which its keys tell apart."""
    if isinstance(given, Usage):
        return given
    if not isinstance(given, Mapping) and not hasattr(given, "model_dump"):
        raise TypeError(f"usage is a response's usage, or a Usage, not {given!r:.80}.")
    usage = plain(given)
    if usage.keys() & {"cache_read_input_tokens", "cache_creation_input_tokens"} and "prompt_tokens" not in usage:
        return anthropic_messages.anthropic_usage({"usage": usage})
    sent, received = ("prompt", "completion") if "prompt_tokens" in usage else ("input", "output")
    input_tokens, output_tokens = counts(usage, f"{sent}_tokens", f"{received}_tokens")
    cached, cache_written = counts(usage.get(f"{sent}_tokens_details"), "cached_tokens", "cache_write_tokens")
    [reasoning] = counts(usage.get(f"{received}_tokens_details"), "reasoning_tokens")
    return Usage(input_tokens, output_tokens, cached, cache_written, reasoning)


def spec_of(tool: object) -> ToolSpec:
    """A tool's definition in any of the three APIs. One that the server runs has only a type and its options."""
    if isinstance(tool, ToolSpec):
        return tool
    if not isinstance(tool, Mapping):
        raise TypeError(f"A tool is given as the dict that its API takes, or as a ToolSpec, not {tool!r:.80}.")
    fields = plain(tool["function"] if isinstance(tool.get("function"), Mapping) else tool)
    if not (name := fields.get("name") or fields.get("type")):
        raise ValueError(f"A tool has neither a name nor a type: {tool!r:.80}")
    options = {key: value for key, value in fields.items() if key not in ("name", "description")}
    schema = next((fields[key] for key in _SCHEMA_KEYS if key in fields), options)
    return ToolSpec(as_text(name), as_text(fields.get("description") or ""), as_text(schema))


def _function(tool: ToolSpec, schema_key: str = "parameters") -> Json:
    return {"name": tool.name, "description": tool.description, schema_key: msgspec.json.decode(tool.schema)}


def _chat_request(messages: Sequence[Message]) -> list[Json]:
    """Many servers take only a string as a result, and OpenAI refuses the empty list of calls that some send."""
    written = openai_chat.to_chat(_with_media_after_results(messages))
    for message in written:
        if message["role"] == "tool" and isinstance(blocks := message.get("content"), list):
            message["content"] = "\n".join(block.get("text", "") for block in blocks)
        if not message.get("tool_calls", True):
            del message["tool_calls"]
    return written


def _with_media_after_results(messages: Sequence[Message]) -> Iterator[Message]:
    for message in messages:
        if isinstance(message, ToolResult) and (media := [part for part in message.parts if isinstance(part, Media)]):
            yield replace(message, parts=(Text(message.text or "(The result follows.)"),))
            # `to_chat` puts this after the last of the reply's results.
            yield UserMessage((Text(f"From the result of {message.call_id}:"), *media), "notice")
        else:
            yield message


def _anthropic_request(messages: Sequence[Message]) -> list[Json]:
    """A stored response has an id and usage, which a request may not. Nor may its messages have the role `system`."""
    return [
        {"role": "assistant" if message["role"] == "assistant" else "user", "content": message["content"]}
        for message in anthropic_messages.to_anthropic(messages)
    ]


FORMATS: dict[str, Format] = {
    "chat": Format(
        openai_chat.from_chat, _chat_request, lambda tool: {"type": "function", "function": _function(tool)}
    ),
    "responses": Format(
        openai_responses.from_responses,
        openai_responses.to_responses,
        lambda tool: {"type": "function", **_function(tool), "strict": False},
    ),
    "anthropic": Format(
        anthropic_messages.from_anthropic,
        _anthropic_request,
        lambda tool: _function(tool, "input_schema"),
        has_system_role=False,
    ),
}
