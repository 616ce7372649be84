"""Turns events into the rows that a store keeps: encoded, chained and labelled."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import msgspec

from foldline.kernel.errors import EventRefused
from foldline.kernel.stores.base import Blob, Head, Row
from foldline.runtime.log.chain import MAX_EVENT_BYTES, decode_event, encode_event, link, media_of
from foldline.runtime.log.events import (
    AgentConfigured,
    ApprovalRequested,
    CheckpointRecorded,
    Event,
    Redacted,
    ResultRequested,
    ResultsPruned,
    Rewound,
    SubagentStarted,
    TurnEnded,
    TurnStarted,
    UserMessage,
)

_LABELS: dict[type, str] = {
    CheckpointRecorded: "checkpoint",
    AgentConfigured: "agent",
    SubagentStarted: "child",
    Rewound: "rewind",
    Redacted: "redaction",
}


def label_of(event: Event) -> str | None:
    """The label under which the store can find this event without a scan. Few events have one."""
    match event:
        case UserMessage():
            return steer_label(event.delivery_id) if event.delivery_id else None
        case TurnStarted():
            return turn_label(event.turn_id)
        case TurnEnded():
            return turn_label(event.turn_id) if event.outcome else None  # A fold by hand has no start.
        case ResultsPruned():
            return "prune" if event.stubs else None
        case ApprovalRequested(unique=True) | ResultRequested():
            return call_label(event.call_id)
    return _LABELS.get(type(event))


def turn_label(turn_id: str) -> str:
    return f"turn:{turn_id}"


def steer_label(delivery_id: str) -> str:
    return f"steer:{delivery_id}"


def call_label(call_id: str) -> str:
    """A model chose the id, so it may be of any length and hold any character."""
    return f"call:{hashlib.sha256(call_id.encode()).hexdigest()[:16]}"


def seal(events: Sequence[Event], head: Head) -> tuple[list[Row], list[Blob]]:
    """Encode and chain numbered events. Raises `EventRefused` for one that could not be read back."""
    rows: list[Row] = []
    blobs: list[Blob] = []
    digest = head.digest
    for event in events:
        try:
            body = encode_event(event)
            decode_event(body)
        except (msgspec.MsgspecError, TypeError, UnicodeError, RecursionError) as error:
            raise EventRefused(f"This {event.type} cannot be logged: {error}") from None
        size = len(body)
        for media in media_of(event):
            blobs.append(Blob(event.seq, media.sha256, media.data))
            size += len(media.data)
        if size > MAX_EVENT_BYTES:
            raise EventRefused(f"This {event.type} has {size:,} bytes, and the limit is {MAX_EVENT_BYTES:,}.")
        digest = link(digest, body)
        rows.append(Row(event.seq, digest, body, label_of(event)))
    return rows, blobs
