"""Lets a message in some API's format come back from the log as it went in.

An event holds what a message means: its text, media and calls. The rest is its *shape*: keys that mean nothing here,
and which of several equivalent forms it took. A shape is the original JSON with a hole wherever the event holds the
value, so nothing is stored twice:

    given    {"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}
    part     Text("Hello")
    shape    {"type": "text", "text": HOLE, "cache_control": {"type": "ephemeral"}}

Shapes are kept in the event's `extra`, and only where they differ from the format's usual one. The view may clip or
prune a message, and a part that has changed is then written in the usual shape.
"""

from __future__ import annotations

import base64
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from .content import Content, Media, Text, ToolCall
from .events import Message
from .foreign import Json, data_url

M = TypeVar("M", bound=Message)
Part = Content | ToolCall

SHAPES = "$shapes"  # The key in an event's `extra`.
HOLE = "\ufffc"  # Unicode's object replacement character.


def _values(part: Part) -> Json:
    """What the part holds, under each key that some format gives it."""
    if isinstance(part, Text):
        return dict.fromkeys(("text", "refusal", "content", "data"), part.text)
    if isinstance(part, Media):
        urls = dict.fromkeys(("url", "image_url", "file_data"), data_url(part))
        return {**urls, "data": base64.b64encode(part.data).decode()}
    values = {"id": part.id, "call_id": part.id, "name": part.name, "arguments": part.arguments}
    return {**values, "input": arguments_object(part)}


def arguments_object(call: ToolCall) -> Json:
    """The call's arguments, or none if the model wrote something other than a JSON object."""
    try:
        return msgspec.json.decode(call.arguments, type=Json)
    except (msgspec.MsgspecError, RecursionError):
        return {}


def _hollow(value: Any, values: Json) -> Any:
    if isinstance(value, dict):
        return {k: HOLE if k in values and v == values[k] else _hollow(v, values) for k, v in value.items()}
    return [_hollow(item, values) for item in value] if isinstance(value, list) else value


def _fill(shape: Any, values: Json) -> Any:
    if isinstance(shape, dict):
        return {k: values[k] if k in values and v == HOLE else _fill(v, values) for k, v in shape.items()}
    return [_fill(item, values) for item in shape] if isinstance(shape, list) else shape


def _length(part: Part) -> int:
    """Tells a text that the view has changed from the one that a shape was made for."""
    return len(part.text) if isinstance(part, Text) else 0


def hollow_content(fields: Mapping[str, Any], key: str = "content") -> Json:
    """`fields`, with no more of what is under `key` than whether it was a string, a list, null or absent."""
    content = fields.get(key)
    if content is None:
        return dict(fields)
    return {**fields, key: HOLE if isinstance(content, str) else []}


def fill_content(shape: Mapping[str, Any], blocks: list[Json], key: str = "content") -> Json:
    """The reverse of `hollow_content`. Content that was no list becomes one only if a string cannot hold it."""
    # A copy, so that a caller who changes it does not change the event.
    fields = {name: value if isinstance(value, str) else _fill(value, {}) for name, value in shape.items()}
    if shape.get(key) == []:
        return fields | {key: blocks}
    if not blocks:
        return fields | {key: ""} if shape.get(key) == HOLE else fields
    is_plain_text = len(blocks) == 1 and blocks[0].keys() == {"type", "text"}
    return fields | {key: blocks[0]["text"] if is_plain_text else blocks}


class Shapes(Struct, frozen=True):
    """Keeps and restores the shapes of one format. `usual` writes a part as that format does by default."""

    format: str
    usual: Callable[[Part], Json]

    def keep(self, message: M, read: Iterable[tuple[Part, Any]], **facts: Any) -> M:
        """`message`, remembering the block that each part was `read` from, and each of `facts` that is not None."""
        by_kind: defaultdict[str, list[Any]] = defaultdict(list)
        for part, block in read:
            is_usual = not isinstance(block, dict) or block == self.usual(part)
            by_kind[type(part).__name__].append(None if is_usual else [_length(part), _hollow(block, _values(part))])
        kept = {kind: shapes for kind, shapes in by_kind.items() if any(shapes)}
        kept |= {name: fact for name, fact in facts.items() if fact is not None}
        return replace(message, extra={**(message.extra or {}), SHAPES: {self.format: kept}}) if kept else message

    def fact(self, message: Message, name: str, default: Any = None) -> Any:
        """What `keep` was given under `name`."""
        return message.extra.get(SHAPES, {}).get(self.format, {}).get(name, default) if message.extra else default

    def blocks(self, message: Message, parts: Sequence[Part] | None = None) -> list[Json]:
        """A block for each text, piece of media and call of `message`, or for each of `parts`."""
        parts = [part for part in message.parts if isinstance(part, Part)] if parts is None else parts
        blocks = [self.usual(part) for part in parts]
        if not message.extra:
            return blocks
        # Shapes are matched kind by kind, so that a call keeps its own when the view drops a blank text before it.
        for kind in (Text, Media, ToolCall):
            shapes = self.fact(message, kind.__name__, ())
            places = [place for place, part in enumerate(parts) if isinstance(part, kind)] if shapes else ()
            for place, kept in zip(places, shapes, strict=True) if len(places) == len(shapes) else ():
                if kept and kept[0] == _length(parts[place]):
                    blocks[place] = _fill(kept[1], _values(parts[place]))
        return blocks
