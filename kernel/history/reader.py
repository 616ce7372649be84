"""Reads a session's events from its store, and checks the hash chain link by link as it goes."""

from __future__ import annotations

import hashlib
from collections.abc import AsyncIterator, Mapping
from types import MappingProxyType

import msgspec
from msgspec.structs import replace

from foldline.kernel.errors import NotFound
from foldline.kernel.stores.base import EMPTY, Head, Row, Store
from foldline.runtime.errors import CorruptLog, FoldlineError
from foldline.runtime.log.chain import GENESIS, decode_event, has_media, link
from foldline.runtime.log.content import Media
from foldline.runtime.log.events import DamagedCheckpoint, Event, ToolResult, UserMessage
from foldline.runtime.log.rewind import taken_back

# A page ends at either limit, so that a long log never holds the event loop, the store or much memory.
PAGE = 1000
PAGE_BYTES = 4_000_000

_LABELS_AT_ONCE = 64
_NO_STUBS: Mapping[int, Event] = MappingProxyType({})

Page = list[tuple[Row, Event]]


class LogReader:
    """Whatever is missing or changed raises `CorruptLog`.

    The exception is a damaged checkpoint, which holds no history. Unless `strict`, it reads as a `DamagedCheckpoint`.
    """

    def __init__(self, store: Store, session_id: str, *, strict: bool = False) -> None:
        self.store = store
        self.strict = strict
        self.session_id = session_id

    async def head(self) -> Head:
        return await self.store.head(self.session_id)

    async def existing_head(self, at: int | None = None) -> Head:
        """The head now, or as it was after the event `at`. Raises `NotFound` if there is no such session or event."""
        head = await self.head()
        if not head.count:
            raise NotFound(f"There is no session {self.session_id!r}.")
        if at is not None and not 0 < at <= head.count:
            raise NotFound(f"Session {self.session_id!r} has events 1 to {head.count}, not {at}.")
        return head if at is None else await self.head_at(at)

    async def head_at(self, seq: int) -> Head:
        """The head as it was when the log had `seq` events."""
        if not seq:
            return EMPTY
        rows = await self.store.read(self.session_id, seq, seq, None, (seq,))
        if not rows:
            raise await self._missing(seq)
        return Head(seq, rows[0].digest)

    async def is_owned(self) -> bool:
        """Whether some kernel has the session at this moment."""
        return bool(await self.store.owned([self.session_id]))

    async def locate(self, label: str, last: int, limit: int = 1) -> list[int]:
        """The newest `limit` events up to `last` that have this label, newest first."""
        return await self.store.locate(self.session_id, label, last, limit)

    async def locate_all(self, label: str, last: int, after: int = 0) -> list[int]:
        """All the events after `after` and up to `last` that have this label, oldest first."""
        found: list[int] = []
        while last > after:
            some = await self.locate(label, last, _LABELS_AT_ONCE)
            found += (seq for seq in some if seq > after)
            last = some[-1] - 1 if len(some) == _LABELS_AT_ONCE else 0
        return found[::-1]

    async def taken_back(self, last: int, after: int = 0) -> list[range]:
        """The ranges of `seq` that the rewinds up to `last` took back, in order, less those that end by `after`."""
        return taken_back([await self.event(seq) for seq in await self.locate_all("rewind", last, after)])

    async def pages(self, first: int, last: int, stubs: Mapping[int, Event] = _NO_STUBS) -> AsyncIterator[Page]:
        """Events `first` to `last`, which must exist, each with its row. Their media has no data yet.

        An event that has a stand-in among `stubs` is not read, and the stand-in takes its place.
        """
        while first <= last:
            page = await self.page(first, min(first + PAGE - 1, last), stubs)
            first += len(page)
            yield page

    async def page(self, first: int, last: int, stubs: Mapping[int, Event] = _NO_STUBS) -> Page:
        """The event `first`, and as many of those up to `last` as fit in a page."""
        skip = [seq for seq in stubs if first <= seq <= last]
        if first > 1:
            skip.append(first - 1)  # Of the row before, only the digest counts.
        rows = iter(await self.store.read(self.session_id, max(first - 1, 1), last, PAGE_BYTES, skip))
        digest = GENESIS
        if first > 1:
            if not (before := next(rows, None)) or before.seq != first - 1:
                raise await self._missing(first - 1)
            digest = before.digest
        page: Page = []
        for seq, row in enumerate(rows, first):
            if row.seq != seq:
                break  # The next page starts at the gap, and names it.
            page.append((row, stubs[seq] if seq in stubs else self._checked(row, digest)))
            digest = row.digest
        if not page:
            raise await self._missing(first)
        return page

    def _checked(self, row: Row, digest_before: bytes) -> Event:
        if link(digest_before, row.body) != row.digest:
            if row.label == "checkpoint" and not self.strict:
                return DamagedCheckpoint(seq=row.seq)
            raise CorruptLog(self.session_id, row.seq, "its bytes do not match the hash chain")
        try:
            return decode_event(row.body)
        except msgspec.MsgspecError as error:
            raise CorruptLog(self.session_id, row.seq, f"it is no event that this release knows ({error})") from None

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
        return [await self.with_media(event) if has_media(event) else event for event in events]

    async def event(self, seq: int) -> Event:
        return (await self.page(seq, seq))[0][1]

    async def with_media(self, event: Event) -> Event:
        if not (isinstance(event, UserMessage | ToolResult) and has_media(event)):
            return event
        parts = [await self._fetch(part, event.seq) if isinstance(part, Media) else part for part in event.parts]
        return replace(event, parts=tuple(parts))

    async def _fetch(self, media: Media, seq: int) -> Media:
        data = media.data or await self.store.read_blob(media.sha256)
        if data is None or hashlib.sha256(data).hexdigest() != media.sha256:
            raise CorruptLog(self.session_id, seq, f"its {media.media_type} is missing or changed")
        return replace(media, data=data)
