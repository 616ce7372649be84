"""What format 2 records about a session and format 1 did not, worked out from the bodies that format 1 wrote.

Both stores migrate with these. They read JSON and not today's event classes, so that they go on meaning the same,
and they pass over a damaged body, which is for the hash chain to name.
"""

from __future__ import annotations

from collections.abc import Iterable

import msgspec

# Format 1 wrote an event's type first, so a store can select events without decoding them.
TURN_STARTED_PREFIX = b'{"type":"turn_started"'
TURN_ENDED_PREFIX = b'{"type":"turn_ended"'


class _Fields(msgspec.Struct):
    type: str = ""
    turn_id: str = ""
    status: str = ""
    session_id: str = ""


def _decode(body: bytes) -> _Fields:
    try:
        return msgspec.json.decode(body, type=_Fields)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return _Fields()


def latest_status(newest_first: Iterable[bytes]) -> str:
    """The status of a session's latest turn: `"running"` if it has not ended, and `""` if there is none.

    Args:
        newest_first: The session's bodies, of which only `turn_started` and `turn_ended` matter. They are read no
            further back than the latest `turn_started`.
    """
    endings: dict[str, str] = {}  # By turn, because a manual fold logs an end of its own, with no start.
    for event in map(_decode, newest_first):
        if event.type == "turn_ended" and event.status.isidentifier():
            endings.setdefault(event.turn_id, event.status)
        elif event.type == "turn_started":
            return endings.get(event.turn_id, "running")
    return ""


def subagent_of(parent_id: str, body: bytes) -> str | None:
    """The id of the sub-agent's session that this event of the session `parent_id` started, if it started one.

    A fork has copies of such events, but is not the parent of the sessions that they name.
    """
    event = _decode(body)
    started_here = event.type == "subagent_started" and event.session_id.rpartition("/")[0] == parent_id
    return event.session_id if started_here and "\0" not in event.session_id else None
