"""The ids that clients see. Each follows from the log, so every worker gives the same one, live and after a reload."""

from __future__ import annotations

from .asgi import Refusal

MAX_LENGTH = 200  # Two of a client's ids make a turn's id, which may have 512 characters.

_OURS = "foldline-"
_ATTEMPT = "@attempt:"


def checked(value: str, what: str) -> str:
    """An id that came from a client."""
    if not (0 < len(value) <= MAX_LENGTH and value.isprintable()) or _ATTEMPT in value:
        raise Refusal(422, f"A {what} must be 1 to {MAX_LENGTH} printable characters, without {_ATTEMPT!r}.")
    return value


def turn_id_for(message_id: str, attempt: str) -> str:
    """Each attempt to answer a message is a turn with an id of its own, so that a retry can be told from a new one."""
    return f"{message_id}{_ATTEMPT}{attempt}" if attempt else message_id


def message_id_of(turn_id: str) -> str:
    """The client's own id for the message that started a turn."""
    return turn_id.partition(_ATTEMPT)[0]


def made_up(kind: str, *place: int) -> str:
    """An id for what the client did not name, from its place in the log."""
    return "-".join([_OURS + kind, *map(str, place)])


def is_made_up(value: str) -> bool:
    return value.startswith(_OURS)
