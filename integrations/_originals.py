"""Lets a framework's message come back from the log as it went in.

An event holds what a message means: its text, media and calls. The message's own JSON is kept beside that, in the
event's `extra`, with a hole wherever one of the event's parts has the value, so that nothing is stored twice.
"""

from __future__ import annotations

import base64
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from foldline.runtime import Media, Message, Opaque, Text, Thinking, ToolCall, UserMessage

M = TypeVar("M", bound=Message)
Part = Text | Media | Thinking | Opaque | ToolCall
Path = list[str | int]

_SHAPES = "$shapes"  # The key in `extra` that no export shows.
_SHORTEST_HOLE = 40  # Characters. A shorter text takes less room than the note of where it belongs.


class Originals:
    """Keeps and restores the messages of the framework called `name`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def keep(self, message: M, original: Any, identity: str, **facts: Any) -> M:
        """`original` is JSON. `identity` tells the message from any other that says the same."""
        holes: list[tuple[Path, int, str]] = []
        count = len(message.parts)
        # Parts are counted from the end, since a result that answers no call is logged with a line before it.
        values = [(at - count, *form) for at, part in enumerate(message.parts) for form in _forms(part)]

        def hollow(value: Any, path: Path) -> Any:
            if isinstance(value, dict | list) or (isinstance(value, str) and len(value) >= _SHORTEST_HOLE):
                for place, form, held in values:
                    if value == held and (isinstance(value, str) or _encode(value) == _encode(held)):  # As 1 == 1.0.
                        holes.append((path, place, form))
                        return None
            if isinstance(value, dict):
                return {key: hollow(item, [*path, key]) for key, item in value.items()}
            return [hollow(item, [*path, at]) for at, item in enumerate(value)] if isinstance(value, list) else value

        key = f"{identity}:{_checksum(message)}"
        shape = {"json": [hollow(storable(original), [0])], "holes": holes, "key": key, **facts}
        return replace(message, extra={_SHAPES: {self.name: msgspec.json.decode(_encode(shape))}})

    def fact(self, message: Message, name: str) -> Any:
        """What `keep` was given under `name`, or the `key`. It is `None` for a message from anywhere else."""
        return (message.extra or {}).get(_SHAPES, {}).get(self.name, {}).get(name)

    def original(self, message: Message) -> Any:
        """The JSON of a message in the log, or `None` if it came from elsewhere or has been redacted out of shape."""
        if not (shape := self.fact(message, "json")):
            return None
        filled = msgspec.to_builtins(shape)  # A copy.
        try:
            for (*path, last), place, form in self.fact(message, "holes"):
                holder = filled
                for step in path:
                    holder = holder[step]
                holder[last] = dict(_forms(message.parts[place]))[form]
        except (LookupError, TypeError):
            return None
        return filled[0]

    def logged(self, history: Iterable[Message]) -> Iterator[tuple[Message, Any]]:
        """Each message with its JSON, if it has any. Pins and notices of Foldline's own are left out."""
        for message in history:
            original = self.original(message)
            if original or not isinstance(message, UserMessage) or message.kind in ("request", "steer"):
                yield message, original

    def shown(self, view: Iterable[Message]) -> Iterator[tuple[Message, Any]]:
        """Each message with its JSON, unless the view has changed it. The framework's system prompt is left out."""
        for message in view:
            if not (key := self.fact(message, "key")):
                yield message, None
            elif not is_system_prompt(message):
                yield message, self.original(message) if key.endswith(f":{_checksum(message)}") else None


def is_system_prompt(message: Message) -> bool:
    """A system message at the head of a framework's list. The framework sends that itself, whatever is folded."""
    return isinstance(message, UserMessage) and message.kind == "system"


def _checksum(message: Message) -> str:
    """Of what the message says. It only has to tell a message from an edit of itself."""
    total = zlib.crc32(_encode(getattr(message, "call_id", "")))
    for part in message.parts:
        total = zlib.crc32(part.data if isinstance(part, Media) else _encode(part), total)
    return f"{total:08x}"


def _forms(part: Part) -> Iterator[tuple[str, Any]]:
    """The ways in which a framework may write what this part holds."""
    if isinstance(part, Media):
        encoded = base64.b64encode(part.data).decode()
        yield "base64", encoded
        yield "base64url", encoded.replace("+", "-").replace("/", "_")
        yield "url", f"data:{part.media_type};base64,{encoded}"
        return
    text = part.arguments if isinstance(part, ToolCall) else part.data if isinstance(part, Opaque) else part.text
    yield "text", text
    if len(text) >= _SHORTEST_HOLE and text.startswith(("{", "[")):
        with suppress(msgspec.MsgspecError, RecursionError):
            yield "json", msgspec.json.decode(text)


def _encode(value: object) -> bytes:
    return msgspec.json.encode(value)


def storable(value: Any) -> Any:
    """JSON without the halves of surrogate pairs, which a Python string can hold and UTF-8 cannot."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {storable(str(key)): storable(item) for key, item in value.items()}
    return [storable(item) for item in value] if isinstance(value, list | tuple) else value


def json_text(value: object) -> str:
    return _encode(storable(value)).decode()


def texts(*values: str) -> list[Text]:
    """A part for each that is not blank, since the view would drop a blank one."""
    return [Text(storable(value)) for value in values if value.strip()]
