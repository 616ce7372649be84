"""Turns what a tool returned into the content that is logged and shown to the model."""

from __future__ import annotations

import ipaddress
import math
import numbers
import os
import re
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence, Set, ValuesView
from contextlib import suppress
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import msgspec

from foldline.runtime.log.chain import MAX_EVENT_BYTES
from foldline.runtime.log.content import Content, Media, Text, as_content, clean

MAX_YIELDED_ITEMS = 1_000_000
"""A generator that has not ended by then is taken to be endless."""

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "application/pdf": re.compile(rb"%PDF-"),
}
MEDIA_TYPES = frozenset(_SIGNATURES)
"""What models can read."""

# msgspec writes NaN and infinity to JSON as null. In MessagePack they are doubles with every bit of the exponent set.
_NOT_FINITE = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")

# Values whose `str()` is all that there is to them.
_TEXTUAL = (
    PurePath,
    numbers.Number,
    ipaddress.IPv4Address,
    ipaddress.IPv6Address,
    ipaddress.IPv4Network,
    ipaddress.IPv6Network,
)


def as_result(value: object) -> tuple[Content, ...]:
    """The content for a tool's return value.

    Text and `Media`, alone or in a list, stay as they are. Anything else becomes JSON. `Media` from inside such a value
    follows the JSON, which has a note in its place.

    Raises:
        TypeError: The value, or something in it, has no JSON form.
        ValueError: The value is endless, contains itself, or holds empty `Media`.
    """
    if value is None:
        return (Text("Done."),)
    if isinstance(value, Iterator):
        value = collect(value)
    if isinstance(value, bytes | bytearray | memoryview):
        value = _read_bytes(bytes(value))
    items: Sequence[object] = [value]
    if isinstance(value, list | tuple) and {Text, Media} & set(map(type, value)):
        items = value
    try:
        return as_content([part for item in items for part in _parts(item)])
    except RecursionError:
        raise ValueError("it contains itself, or is nested too deeply") from None


def collect(items: Iterator[object]) -> list[object]:
    """Run a generator to its end. Raises `ValueError` if it seems to have none."""
    collected = _Collected()
    for item in items:
        collected.add(item)
    return collected.items


async def collect_async(items: AsyncIterator[object]) -> list[object]:
    """As `collect`, for an async generator."""
    collected = _Collected()
    try:
        async for item in items:
            collected.add(item)
    finally:
        if hasattr(items, "aclose"):
            await items.aclose()
    return collected.items


class _Collected:
    def __init__(self) -> None:
        self.items: list[object] = []
        self._length = 0

    def add(self, item: object) -> None:
        self.items.append(item)
        self._length += len(item) if isinstance(item, str | bytes) else 0
        if len(self.items) > MAX_YIELDED_ITEMS or self._length > MAX_EVENT_BYTES:
            raise ValueError(f"it yields over {MAX_YIELDED_ITEMS:,} items or {MAX_EVENT_BYTES:,} characters")


def _read_bytes(data: bytes) -> str | bytes | Media:
    for media_type, signature in _SIGNATURES.items():
        if signature.match(data):
            return Media(media_type, data)
    try:
        return data.decode()
    except UnicodeError:
        return data


def _parts(value: object) -> list[str | Content]:
    if isinstance(value, str):
        return [str.__str__(value)]  # Exactly a str, whatever an enum or another subclass makes of `str()`.
    if isinstance(value, Text | Media):
        return [value]
    plain = msgspec.to_builtins(value, builtin_types=[bytes, bytearray, msgspec.Raw], enc_hook=_simplify)
    with suppress(TypeError, ValueError, OverflowError):  # Most values need no tidying, which is slow.
        encoded = msgspec.json.encode(plain)
        has_lost_a_number = b"null" in encoded and _NOT_FINITE.search(msgspec.msgpack.encode(plain))
        if b'"type":"media"' not in encoded and not has_lost_a_number:
            return [encoded.decode()]
    media: list[Media] = []
    return [msgspec.json.encode(_tidy(plain, media)).decode(), *media]


def _tidy(value: Any, media: list[Media]) -> Any:
    """Make builtin values fit for JSON, and move what was `Media` to `media`."""
    kind = type(value)
    if kind is str:
        return clean(value)
    if kind is dict:
        if value.get("type") == "media" and isinstance(value.get("data"), bytes | bytearray) and "media_type" in value:
            media.append(Media(value["media_type"], bytes(value["data"]), value.get("name", "")))
            return f"[attachment {len(media)}: {value['media_type']}]"
        return {_key(key): _tidy(item, media) for key, item in value.items()}
    if kind is list or kind is tuple:
        return [_tidy(item, media) for item in value]
    if kind is float and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value


def _key(key: object) -> str:
    return clean(key) if isinstance(key, str) else msgspec.json.encode(key).decode().strip('"')


def _simplify(value: Any) -> object:
    """A simpler form of a value that msgspec does not know."""
    if hasattr(type(value), "model_dump"):
        try:
            return value.model_dump(mode="json")
        except ValueError:  # It holds something, such as Media, that pydantic does not know.
            return value.model_dump()
    if hasattr(type(value), "__get_pydantic_core_schema__"):
        import pydantic

        return pydantic.TypeAdapter(type(value)).dump_python(value, mode="json")
    if hasattr(type(value), "tolist"):  # numpy's arrays and numbers.
        return value.tolist()
    match value:
        case str():
            return str.__str__(value)
        case int() | float():
            return int(value) if isinstance(value, int) else float(value)
        case _ if isinstance(value, _TEXTUAL):
            return str(value)
        case os.PathLike():
            return os.fsdecode(value)
        case SimpleNamespace():
            return vars(value)
        case _ if hasattr(value, "_asdict"):  # SQLAlchemy's rows.
            return value._asdict()
        case _ if isinstance(value, Mapping) or (isinstance(value, Sequence) and hasattr(value, "keys")):
            return dict(value)  # sqlite3's rows too.
        case Iterator() | Sequence() | Set() | ValuesView():
            return collect(iter(value))
        case _ if hasattr(type(value), "to_dict"):  # A data frame, and the objects of many SDKs.
            return value.to_dict()
    raise TypeError(f"{type(value).__name__} has no JSON form")
