"""What a client can ask for, in no protocol's terms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from foldline.kernel import Turn
from foldline.runtime import Media, Text

from . import ids
from .asgi import Refusal
from .transcript import Parts

MAX_ITEMS = 1000  # The parts of a message, or the answers in a request.
MAX_DEPTH = 100  # Of a result, or of edited arguments.


@dataclass(frozen=True)
class Say:
    """A user's message.

    Attributes:
        message_id: The client's id for it.
        parts: Its text and media.
        redo: Whether a turn that already answers this message is taken back, with all that came after it.
        attempt: The request's own id, if the protocol has one.
        reply_id: The reply that is to be written anew, if the client says.
        previous_id: The user's message before this one, as far as the client knows.
    """

    message_id: str
    parts: Parts
    redo: Literal["never", "if_edited", "always"]
    attempt: str = ""
    reply_id: str = ""
    previous_id: str = ""

    def __post_init__(self) -> None:
        ids.checked(self.message_id, "message id")
        if not any(isinstance(part, Media) or part.text.strip() for part in self.parts):
            raise Refusal(422, "The message is empty.")


@dataclass(frozen=True)
class Verdict:
    approval_id: str
    approved: bool
    reason: str = ""
    arguments: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        _check_depth(self.arguments)


@dataclass(frozen=True)
class Result:
    """What came of an external call. `value` is anything that a tool may return."""

    call_id: str
    value: object
    error: str | None = None

    def __post_init__(self) -> None:
        _check_depth(self.value)


@dataclass(frozen=True)
class Answer:
    """Answers to what the last turn waits for. If the request ends in a user's message, that is `message_id`."""

    verdicts: Sequence[Verdict]
    results: Sequence[Result]
    message_id: str = ""


@dataclass(frozen=True)
class Rejoin:
    """Asks only to see the session."""


Command = Say | Answer | Rejoin


@dataclass(frozen=True)
class Outcome:
    """The turn that the response shows.

    Attributes:
        turn: `None` if the session has no turn.
        seen: The last of its events that the client has. 0 is none of them, and `None` is all.
        is_new: This request has added the turn to the conversation, and has changed nothing before it.
    """

    turn: Turn[Any] | None
    seen: int | None = 0
    is_new: bool = False


def as_parts(items: Sequence[str | Text | Media]) -> Parts:
    """Blank text is left out, since clients send it beside attachments."""
    parts = (Text(item) if isinstance(item, str) else item for item in items)
    return tuple(part for part in parts if isinstance(part, Media) or part.text.strip())


def check_count(items: Sequence[object], what: str) -> None:
    if len(items) > MAX_ITEMS:
        raise Refusal(413, f"A request may have {MAX_ITEMS:,} {what} at most.")


def _check_depth(value: object) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = (
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        )
        if not (level := [inner for container in containers for inner in container]):
            return
    raise Refusal(422, f"A result or an argument is nested more than {MAX_DEPTH} deep.")
