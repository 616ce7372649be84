"""Moves events between a session's log and its store: sealed on the way in, checked link by link on the way out."""

from __future__ import annotations

import hashlib
from collections.abc import AsyncIterator, Sequence

import msgspec
from msgspec.structs import replace

from foldline.kernel.errors import NotFound
from foldline.kernel.stores.base import Blob, Head, Row, Store
from foldline.runtime.errors import CorruptLog, FoldlineError
from foldline.runtime.log.chain import GENESIS, MAX_EVENT_BYTES, decode_event, encode_event, link, media_of
from foldline.runtime.log.checkpoint import ContextCompactionOutcome
from foldline.runtime.log.content import Media
from foldline.runtime.log.events import (
    AgentConfigured,
    CheckpointRecorded,
    Event,
    Rewound,
    SubagentStarted,
    ThinkingDropped,
    ToolResult,
    TurnEnded,
    TurnStarted,
    UserMessage,
)
from foldline.runtime.log.rewind import taken_back

PAGE = 1000  # Events read at a time, so that a long log never holds the event loop or the store for long.


class EventRefused(FoldlineError, ValueError):
    """An event is too large or malformed, so nothing was logged."""


def label_of(event: Event) -> str | None:
    """The label under which the store can find this event without a scan."""
    match event:
        case TurnStarted() | TurnEnded(outcome=ContextCompactionOutcome()):
            return f"turn:{event.turn_id}"
        case CheckpointRecorded():
            return "checkpoint"
        case AgentConfigured():
            return "agent"
        case SubagentStarted():
            return "child"
        case Rewound():
            return "rewind"
    return None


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
        media = media_of(event)
        if (size := len(body) + sum(len(part.data) for part in media)) > MAX_EVENT_BYTES:
            raise EventRefused(f"This {event.type} has {size:,} bytes, and the limit is {MAX_EVENT_BYTES:,}.")
        digest = link(digest, body)
        rows.append(Row(event.seq, digest, body, label_of(event)))
        blobs += [Blob(event.seq, part.sha256, part.data) for part in media]
    return rows, blobs


class LogReader:
    """Reads one session's stored events. Whatever is missing or changed raises `CorruptLog`.

    The exception is a damaged checkpoint, which holds no history. Unless `strict`, it reads as a plain reset.
    """

    def __init__(self, store: Store, session_id: str, *, strict: bool = False) -> None:
        self.store = store
        self.strict = strict
        self.session_id = session_id

    async def head(self) -> Head:
        return await self.store.head(self.session_id)

    async def head_at(self, seq: int) -> Head:
        """The head as it was when the log had `seq` events."""
        if not seq:
            return Head(0, GENESIS)
        rows = await self.store.read(self.session_id, seq, seq)
        if not rows:
            raise await self._missing(seq)
        return Head(seq, rows[0].digest)

    async def locate(self, label: str, last: int, limit: int = 1) -> list[int]:
        return await self.store.locate(self.session_id, label, last, limit)

    async def taken_back(self, last: int) -> list[range]:
        """The ranges of `seq` that the rewinds up to the event `last` took back, in order."""
        return taken_back([await self.event(seq) for seq in reversed(await self.locate("rewind", last, 1_000_000))])

    async def pages(self, first: int, last: int) -> AsyncIterator[list[tuple[Row, Event]]]:
        """Events `first` to `last`, which must exist, each with its row. Their media has no data yet."""
        for start in range(first, last + 1, PAGE):
            yield await self.page(start, min(start + PAGE - 1, last))

    async def page(self, first: int, last: int) -> list[tuple[Row, Event]]:
        found = {row.seq: row for row in await self.store.read(self.session_id, max(first - 1, 1), last)}
        if gap := next((seq for seq in range(max(first - 1, 1), last + 1) if seq not in found), None):
            if gap > first:
                await self.page(first, gap - 1)  # Damage before the gap is named first.
            raise await self._missing(gap)
        digest = GENESIS if first == 1 else found[first - 1].digest
        page: list[tuple[Row, Event]] = []
        for seq in range(first, last + 1):
            row = found[seq]
            digest = link(digest, row.body)
            if digest != row.digest and row.label == "checkpoint" and not self.strict:
                digest = row.digest
                page.append((row, ThinkingDropped(seq=seq)))
                continue
            if digest != row.digest:
                raise CorruptLog(self.session_id, seq, "its bytes do not match the hash chain")
            try:
                page.append((row, decode_event(row.body)))
            except msgspec.MsgspecError as error:
                raise CorruptLog(self.session_id, seq, f"it is no event that this release knows ({error})") from None
        return page

    async def _missing(self, seq: int) -> FoldlineError:
        if not (await self.head()).count:
            return NotFound(f"Session {self.session_id!r} has been deleted.")
        return CorruptLog(self.session_id, seq, "it is missing")

    async def read(self, first: int, last: int) -> list[Event]:
        """Events `first` to `last`, which must exist. Their media has no data until `with_media` fetches it."""
        return [event async for page in self.pages(first, last) for _, event in page]

    async def read_whole(self, after: int = 0, limit: int | None = None) -> list[Event]:
        """Up to `limit` of the events that there are after `after`, with their media."""
        last = (await self.head()).count
        events = await self.read(after + 1, last if limit is None else min(last, after + limit))
        return [await self.with_media(event) if media_of(event) else event for event in events]

    async def event(self, seq: int) -> Event:
        return (await self.page(seq, seq))[0][1]

    async def with_media(self, event: Event) -> Event:
        if not (isinstance(event, UserMessage | ToolResult) and media_of(event)):
            return event
        parts = [await self._fetch(part, event.seq) if isinstance(part, Media) else part for part in event.parts]
        return replace(event, parts=tuple(parts))

    async def _fetch(self, media: Media, seq: int) -> Media:
        data = media.data or await self.store.read_blob(media.sha256)
        if data is None or hashlib.sha256(data).hexdigest() != media.sha256:
            raise CorruptLog(self.session_id, seq, f"its {media.media_type} is missing or changed")
        return replace(media, data=data)
