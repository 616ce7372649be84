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
    """`StreamReader.feed` raises this when the event is the server's report of a failure."""


class StreamReader(ABC):
    """Builds one reply from server-sent events. An `HTTPProvider` makes a new one for each attempt.

    Args:
        origin: The provider's name, for the `origin` of thinking and opaque parts.
        has_tools: Whether the request offered the model any tools.

    Attributes:
        usage: The tokens that the server reported.
        finish: Why the reply ended. `None` counts as `stop`.
        closed: Set this when the format's closing event comes. A stream that ends without it is retried.
        complaint: Why the server disowned the reply, if `finish` is `invalid`. The model is told.
    """

    def __init__(self, origin: str, has_tools: bool) -> None:
        self.origin = origin
        self.has_tools = has_tools
        self.usage = NO_USAGE
        self.finish: Finish | None = None
        self.closed = False
        self.complaint = ""
        self.deltas: list[Delta] = []  # Read, and not yet passed on.

    @abstractmethod
    def feed(self, data: str) -> bool | None:
        """Take one event's data, and ignore what is unknown.

        Returns:
            `False` if the event only keeps the connection alive, so that it does not put off `idle_timeout`.

        Raises:
            ErrorEvent: The event reports a failure. Its data goes to `classify_error`.
        """

    @abstractmethod
    def parts(self) -> Iterator[ReplyPart]:
        """The parts of the finished reply."""

    def end(self) -> None:  # noqa: B027
        """Called when the stream ends before `closed` is set. Set it here if the reply is whole all the same."""

    def salvage(self, error: str) -> bool:
        """Given an error's body, say whether it only disowns the model's reply. If so, make that the reply."""
        return False

    def show(self, kind: type[TextDelta | ThinkingDelta], text: str) -> None:
        """Pass `text` on to those who read the turn as it streams."""
        if text:
            self.deltas.append(kind(clean(text)))


def decode(decoder: msgspec.json.Decoder[T], data: str) -> T:
    try:
        return decoder.decode(data)
    except msgspec.DecodeError:
        # msgspec refuses a count that is written as 1.0 or "1", and half of an emoji that was split between events.
        value: T = msgspec.convert(json.loads(data), decoder.type, strict=False)
        return value


def to_json(value: Any) -> str:
    return clean(json.dumps(value, ensure_ascii=False, separators=(",", ":")))
