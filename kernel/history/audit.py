"""Recomputes everything that opening a session takes on trust."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from msgspec import Struct

from foldline.runtime.errors import CorruptLog
from foldline.runtime.log.chain import GENESIS, encode_event, link, media_of
from foldline.runtime.log.events import CheckpointRecorded, Event, Redacted

from .reader import LogReader
from .seal import label_of


class Audit(Struct, frozen=True):
    """A log that verified. `str()` gives a notice fit to show a user.

    Attributes:
        session_id: The session.
        events: How many events it has.
        checkpoints: How many of them are checkpoints.
        digest: The hash chain's last value, in hex. Kept somewhere else, it proves later that nobody rewrote the log.
        redactions: How often text has been redacted. Each time changes the digests from the first event that held it.
    """

    session_id: str
    events: int
    checkpoints: int
    digest: str
    redactions: int = 0

    def __str__(self) -> str:
        events, checkpoints, redactions = (
            f"{count:,} {noun}{'s' * (count != 1)}"
            for count, noun in (
                (self.events, "event"),
                (self.checkpoints, "checkpoint"),
                (self.redactions, "redaction"),
            )
        )
        verified = f"{events} and {checkpoints} verified, up to digest {self.digest[:16]}."
        return f"{verified} The log records {redactions}." if self.redactions else verified


async def audit(log: LogReader) -> Audit:
    head, session_id = await log.existing_head(), log.session_id
    known: set[str | None] = {None}
    checkpoints = redactions = 0
    digest = GENESIS
    async for page in log.pages(1, head.count):
        for row, event in page:
            digest = row.digest
            if event.seq != row.seq or row.label != label_of(event):
                raise CorruptLog(session_id, row.seq, "it is filed under the wrong number or label")
            redactions += isinstance(event, Redacted)
            if media_of(event):
                await log.with_media(event)
            if isinstance(event, CheckpointRecorded):
                checkpoint, boundary = event.checkpoint, event.checkpoint.coverage.boundary
                if not 0 < boundary < row.seq or (await log.head_at(boundary)).digest.hex() != checkpoint.source_digest:
                    raise CorruptLog(session_id, row.seq, "its checkpoint does not match the events that it covers")
                if checkpoint.previous_checkpoint_id not in known:
                    raise CorruptLog(session_id, row.seq, "its checkpoint follows one that is not in the log")
                known.add(checkpoint.checkpoint_id)
                checkpoints += 1
    if digest != head.digest:
        raise CorruptLog(session_id, head.count, "it does not match the session's head")
    if await log.store.read(session_id, head.count + 1, head.count + 1) and await log.head() == head:
        raise CorruptLog(session_id, head.count + 1, "it lies beyond the session's head")
    return Audit(session_id, head.count, checkpoints, digest.hex(), redactions)


def check_whole_log(events: Sequence[Event]) -> None:
    """Raise `ValueError` unless these are a log's events from its first, as its checkpoints remember them."""
    digests = [GENESIS]
    for seq, event in enumerate(events, 1):
        if event.seq != seq or not event.at:
            raise ValueError(f"Event {seq} of the log is missing or out of place.")
        if not all(hashlib.sha256(media.data).hexdigest() == media.sha256 for media in media_of(event)):
            raise ValueError(f"The media of event {seq} is missing or changed.")
        if isinstance(event, CheckpointRecorded):
            boundary = event.checkpoint.coverage.boundary
            if not 0 < boundary < seq or digests[boundary].hex() != event.checkpoint.source_digest:
                raise ValueError(f"The checkpoint in event {seq} does not match the events that it covers.")
        digests.append(link(digests[-1], encode_event(event)))
