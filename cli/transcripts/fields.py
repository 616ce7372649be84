"""Reads the fields of a JSON object. What is malformed raises `ValueError`, with words that a user can act on."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any, TypeVar

T = TypeVar("T")
Fields = dict[str, Any]

_KINDS = {str: "text", dict: "an object", list: "a list", int: "a whole number"}
# As seconds this is in the year 5138, and as milliseconds in 1973. So a larger number can only be milliseconds.
_MOST_SECONDS = 10**11


def required(fields: Fields, key: str, kind: type[T]) -> T:
    """The value under `key`, which must be of this `kind`."""
    value = fields.get(key)
    if not isinstance(value, kind):
        raise ValueError(f'"{key}" must be {_KINDS[kind]}' if key in fields else f'"{key}" is missing')
    return value


def optional(fields: Fields, key: str, kind: type[T]) -> T:
    """The same, or an empty value if it is null or absent."""
    return kind() if fields.get(key) is None else required(fields, key, kind)


def objects(fields: Fields, key: str) -> list[Fields]:
    """The list of objects under `key`, if there is one."""
    items = optional(fields, key, list)
    if not all(isinstance(item, dict) for item in items):
        raise ValueError(f'each item of "{key}" must be an object')
    return items


def first_of(fields: Fields, *keys: str) -> Any:
    """The value under the first of `keys` that has one."""
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def texts_in(content: Any) -> list[str]:
    """The text of each block in `content`, stripped. It is for comparing messages, and refuses nothing."""
    blocks = content if isinstance(content, list) else [content]
    texts = [block.get("text") if isinstance(block, dict) else block for block in blocks]
    return [text.strip() for text in texts if isinstance(text, str)]


def time_of(value: Any) -> int:
    """Milliseconds since 1970, from ISO 8601 or from a number of seconds or milliseconds. Anything else gives 0."""
    if isinstance(value, int | float):
        return round(value * 1000 if value < _MOST_SECONDS else value) if 0 < value < _MOST_SECONDS * 1000 else 0
    try:
        moment = datetime.fromisoformat(value)
    except (TypeError, ValueError):
        return 0
    return max(round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000), 0)
