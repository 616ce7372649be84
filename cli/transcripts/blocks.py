"""Fields and content blocks as Anthropic, Claude Code and pi write them. What is malformed raises `ValueError`."""

from __future__ import annotations

import base64
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec

from foldline.runtime.log.content import Content, Media, ReplyPart, Text, Thinking, ToolCall, as_content

from .transcript import Draft

T = TypeVar("T")
Fields = dict[str, Any]

_KINDS = {str: "text", dict: "an object", list: "a list", int: "a whole number"}


def required(fields: Fields, key: str, kind: type[T]) -> T:
    value = fields.get(key)
    if not isinstance(value, kind):
        raise ValueError(f'"{key}" must be {_KINDS[kind]}' if key in fields else f'"{key}" is missing')
    return value


def optional(fields: Fields, key: str, kind: type[T]) -> T:
    return kind() if fields.get(key) is None else required(fields, key, kind)


def counts(usage: Fields, *keys: str) -> list[int]:
    """A figure that makes no sense is 0, as no message should be refused for its statistics."""
    return [int(n) if isinstance(n := usage.get(key), int | float) and 0 < n < 2**40 else 0 for key in keys]


def time_of(fields: Fields) -> int:
    try:
        moment = datetime.fromisoformat(fields["timestamp"])
    except (KeyError, TypeError, ValueError):
        return 0
    return max(round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000), 0)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def blocks_of(content: Any) -> list[Any]:
    if content is None or isinstance(content, list):
        return content or []
    if isinstance(content, str | dict):
        return [content]
    raise ValueError('"content" must be text or a list')


def unknown(block: Any, draft: Draft) -> str:
    draft.notes["Content blocks of other kinds, kept as JSON text"] += 1
    return as_text(block)


def no_data(kind: str, draft: Draft) -> str:
    draft.notes["Images or documents whose data is missing or damaged, marked in the text"] += 1
    return f"[{kind}: no data]"


def content_of(content: Any, draft: Draft) -> tuple[Content, ...]:
    return as_content(_content(block, draft) for block in blocks_of(content))


def _content(block: Any, draft: Draft) -> str | Media:
    match block:
        case str(text) | {"type": "text", "text": str(text)} | {"source": {"type": "text", "data": str(text)}}:
            return text
        case {"type": "text"} if block.get("text") is None:
            return ""
        case {"source": {"media_type": str(kind), "data": str(data)}} | {"mimeType": str(kind), "data": str(data)}:
            try:
                decoded = base64.b64decode("".join(data.split()), validate=True)
            except ValueError:
                decoded = b""
            return Media(kind, decoded, optional(block, "title", str)) if decoded else no_data(kind, draft)
        case {"type": str(kind), "source": {"url": str(url)}}:
            return f"[{kind}: {url}]"
    return unknown(block, draft)


def reply_of(content: Any, draft: Draft) -> tuple[ReplyPart, ...]:
    """Thinking keeps its text alone: a signature holds only under the request that it was made for."""
    parts: list[ReplyPart] = []
    for block in blocks_of(content):
        match block:
            case {"type": "thinking" | "redacted_thinking"}:
                parts.append(Thinking(optional(block, "thinking", str)))
            case {"type": "tool_use" | "toolCall"}:
                arguments = as_text(block.get("input") or block.get("arguments") or {})
                parts.append(ToolCall(optional(block, "id", str), required(block, "name", str), arguments))
            case _:
                part = _content(block, draft)
                parts.append(Text(part if isinstance(part, str) else f"[{part.media_type}]"))
    return tuple(parts)
