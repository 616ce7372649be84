"""What every wire format shares in turning a stream's events into a reply."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from foldline.runtime.log.content import NO_USAGE, ReplyPart, clean
from foldline.runtime.log.events import Finish
from foldline.runtime.updates import Delta, TextDelta, ThinkingDelta

T = TypeVar("T")


class ErrorEvent(Exception):
    """The event just fed is the server's report of a failure."""


class Reader(ABC):
    """Reads one attempt's stream."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.usage = NO_USAGE
        self.finish: Finish | None = None
        self.closed = False  # The format's closing event has come.
        self.deltas: list[Delta] = []  # Read, and not yet passed on.

    @abstractmethod
    def feed(self, data: str) -> None:
        """Take one event's data. Ignore what is unknown, and raise `ErrorEvent` for a failure."""

    @abstractmethod
    def parts(self) -> Iterator[ReplyPart]: ...

    @property
    def whole(self) -> bool:
        return self.closed

    def show(self, kind: type[TextDelta | ThinkingDelta], text: str) -> None:
        if text:
            self.deltas.append(kind(clean(text)))


def decode(decoder: msgspec.json.Decoder[T], data: str) -> T:
    try:
        return decoder.decode(data)
    except msgspec.DecodeError:
        # A server may split an emoji between two events, as halves of a surrogate pair, which msgspec refuses.
        value: T = msgspec.convert(json.loads(data), decoder.type)
        return value


def to_json(value: Any) -> str:
    return clean(json.dumps(value, ensure_ascii=False, separators=(",", ":")))
