"""Recomputes everything that opening a session takes on trust."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from msgspec import Struct

from foldline.runtime.errors import CorruptLog
from foldline.runtime.log.chain import GENESIS, encode_event, link, media_of
from foldline.runtime.log.events import CheckpointRecorded, Event

from .reader import LogReader, label_of
from .replay import existing_head


class Audit(Struct, frozen=True):
    """A log that verified. Keep `digest` somewhere else, and it also proves later that no one rewrote these events."""

    session_id: str
    events: int
    checkpoints: int
    digest: str

    def __str__(self) -> str:
        events, checkpoints = (
            f"{count:,} {noun}{'s' * (count != 1)}"
            for count, noun in ((self.events, "event"), (self.checkpoints, "checkpoint"))
        )
        return f"{events} and {checkpoints} verified, up to digest {self.digest[:16]}."


async def audit(log: LogReader) -> Audit:
    head, session_id = await existing_head(log), log.session_id
    known: set[str | None] = {None}
    checkpoints = 0
    digest = GENESIS
    async for page in log.pages(1, head.count):
        for row, event in page:
            digest = row.digest
            if event.seq != row.seq or row.label != label_of(event):
                raise CorruptLog(session_id, row.seq, "it is filed under the wrong number or label")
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
    return Audit(session_id, head.count, checkpoints, digest.hex())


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
