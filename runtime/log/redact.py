"""Erases a text from an event, in each of the forms that it can take there."""

from __future__ import annotations

import json
import re
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from .content import Media, Opaque, ReplyPart, Text, Thinking, ToolCall, clean
from .events import (
    ApprovalAnswered,
    ApprovalRequested,
    AssistantMessage,
    Event,
    ResultRequested,
    ToolResult,
    UserMessage,
)

T = TypeVar("T")

MARKER = "[redacted]"

_SHORTEST = 3  # Characters. Anything shorter is in nearly every word.
_TELLING = 6  # Characters. A start or an end of the text that is this long gives some of it away.
_PIECE = 10  # Characters. Any passage of twice this length from its middle holds one whole piece.

# Fields that tie events together or have a fixed set of values. Nothing that a user or a tool wrote is in them.
_STRUCTURAL = frozenset(
    {"turn_id", "call_id", "call_ids", "approval_id", "delivery_id", "session_id", "sha256", "source_digest"}
    | {"checkpoint_id", "previous_checkpoint_id", "kind", "status", "finish", "trigger", "source", "given"}
    | {"origin", "provider", "model", "vendor", "chain", "agent", "author"}
)


_SHORT_ESCAPES = {'"': '"', "'": "'", "\\": "\\", "/": "/", "\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
_ENTITIES = {"&": "amp", "<": "lt", ">": "gt", '"': "quot", "'": "apos"}
_BACKSLASHES = r"\\{1,4}"  # JSON is often found within JSON, and each level doubles them.


def _in_any_spelling(character: str) -> str:
    """A pattern for one character, as itself and as JSON, URLs and HTML escape it. Programs differ in what they do."""
    if character.isascii() and character.isalnum():
        return character
    units = character.encode("utf-16-be").hex(" ", 2).split()
    escapes = [
        "".join(f"{_BACKSLASHES}u{unit}" for unit in units),
        "".join(f"%(?:25)?{byte:02x}" for byte in character.encode()),
        f"&#(?:0*{ord(character)}|x0*{ord(character):x});",
    ]
    if character in _ENTITIES:
        escapes.append(f"&{_ENTITIES[character]};")
    spellings = [f"(?i:{'|'.join(escapes)})"]
    if character in _SHORT_ESCAPES:
        spellings.append(_BACKSLASHES + re.escape(_SHORT_ESCAPES[character]))
    if character == " ":
        spellings.append(r"\+")
    return f"(?:{'|'.join([*spellings, re.escape(character)])})"


class Eraser:
    """Raises `ValueError` if `text` is too short to be told from ordinary words."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str) or len(text.strip()) < _SHORTEST:
            raise ValueError(f"The text to redact must be a str of {_SHORTEST} characters or more.")
        text = clean(text)
        squeezed = " ".join(text.split())
        middle = (squeezed[at : at + _PIECE] for at in range(0, len(squeezed) - _PIECE + 1, _PIECE))
        self._pieces = {squeezed[:_TELLING], squeezed[-_TELLING:], *middle}
        self._pattern = re.compile("".join(map(_in_any_spelling, text)))
        self._marker = "█" if self._pattern.search(MARKER) else MARKER

    def text(self, text: str) -> str:
        return self._pattern.sub(self._marker, text)

    def has_a_piece(self, text: str) -> bool:
        """Whether `text` may hold the text cut short, or with its spaces changed, as a passage of history can."""
        squeezed = " ".join(text.split())
        return any(piece in squeezed for piece in self._pieces)

    def event(self, event: Event) -> Event:
        """The event without the text. If it does not hold the text, the result is equal to it."""
        if isinstance(event, UserMessage | AssistantMessage | ToolResult):
            event = replace(event, parts=self._joined(event.parts), extra=self._numbers(event.extra))
        event = self.value(event)
        if isinstance(event, ToolResult) and event.clip >= len(event.text):
            return replace(event, clip=0)
        return event

    def value(self, value: T) -> T:
        """A copy of any struct, list or dict, with the text erased from each string in it."""
        erased: Any = value
        match value:
            case str():
                erased = self.text(value)
            case ToolCall():
                erased = replace(value, arguments=self._json(value.arguments), name=self.text(value.name))
                erased = replace(erased, labels=self._json(value.labels))
            case ApprovalRequested() | ApprovalAnswered() | ResultRequested() if value.arguments:
                erased = replace(self.value(replace(value, arguments="")), arguments=self._json(value.arguments))
            case Media():
                erased = replace(value, name=self.text(value.name))
            case msgspec.Struct():
                fields = (name for name in value.__struct_fields__ if name not in _STRUCTURAL)
                erased = replace(value, **{name: self.value(getattr(value, name)) for name in fields})
            case dict():
                erased = {self.value(key): self.value(item) for key, item in value.items()}
            case list() | tuple():
                erased = type(value)(map(self.value, value))
        return erased  # type: ignore[no-any-return]

    def _json(self, text: str) -> str:
        """It stays valid JSON, however its strings were escaped, and even if the text was a number in it."""
        try:
            value = msgspec.json.decode(text)
            erased = self._numbers(self.value(value))
        except (msgspec.MsgspecError, RecursionError):
            return self.text(text)
        if erased == value and not (self._pattern.search(text) and _has_repeated_keys(text)):
            return text
        return msgspec.json.encode(erased).decode()

    def _numbers(self, value: Any) -> Any:
        if isinstance(value, dict):  # What is under `$shapes` is Foldline's own, and its numbers are places.
            return {key: item if key == "$shapes" else self._numbers(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._numbers(item) for item in value]
        is_hit = type(value) in (int, float) and self._pattern.search(str(value))
        return self.text(str(value)) if is_hit else value

    def _joined(self, parts: tuple[Any, ...]) -> tuple[Any, ...]:
        """The text may begin in one part and end in the next, which are then made one."""
        texts = [part for part in parts if isinstance(part, Text)]
        for joiner in ("", "\n") if len(texts) > 1 else ():
            if self._pattern.search(joiner.join(self.text(part.text) for part in texts)):
                whole = replace(texts[0], text=joiner.join(part.text for part in texts))
                return tuple(
                    whole if part is texts[0] else part for part in parts if part is texts[0] or part not in texts
                )
        return parts


def _has_repeated_keys(text: str) -> bool:
    """Decoding keeps only a key's last value, so the text could be in an earlier one."""
    repeats: list[bool] = []
    json.loads(text, object_pairs_hook=lambda pairs: repeats.append(len(dict(pairs)) < len(pairs)))
    return any(repeats)


def without_provider_state(reply: AssistantMessage) -> AssistantMessage:
    """Signed or encrypted state cannot be searched, so it goes. Readable thinking stays, for people to read."""
    parts: list[ReplyPart] = []
    for part in reply.parts:
        if isinstance(part, Thinking):
            parts += [Thinking(part.text, part.origin)] if part.text else []
        elif not isinstance(part, Opaque):
            parts.append(part)
    return replace(reply, parts=tuple(parts))
