"""Keeps a session's search index in its store: brings it up to date, reads it, and builds it again if it is damaged.

The index is derived from the log, so anyone may write it, with no need to own the session. Each write names the
manifest that it follows and the head of the log that it was made from. The store refuses it if another worker got there
first, or if the session was deleted or redacted meanwhile, and the writer then starts from what it finds.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import TypeVar
from weakref import WeakValueDictionary

import anyio
from msgspec import Struct

from foldline.kernel.stores.base import Head, StoreError
from foldline.runtime.search import bitmaps, segments
from foldline.runtime.search.batch import Batch
from foldline.runtime.search.entries import entries_of
from foldline.runtime.search.pages import ENTRIES_IN_TABLE, MANIFEST, MARKS_IN_PAGE, BadPage, Manifest, Table
from foldline.runtime.search.query import Query

from .reader import LogReader

_T = TypeVar("_T")

_FRUITLESS_TRIES = 10  # One is enough to mend damage. The rest are for a session that others keep changing.
_BUILD_BYTES = 8  # Of the log's digest when a build began, which name that build.
_RUN = 16  # Neighbouring entries whose marks are looked through together.

# Searches of one session in this process take turns to index it, since all but the first would work for nothing.
_indexing: WeakValueDictionary[tuple[int, str], anyio.Lock] = WeakValueDictionary()


class _Overtaken(Exception):
    """The store refused a write, because the index or the log had changed."""


class Place(Struct, frozen=True, gc=False):
    """Where an entry is: its event, its start in that event's plain text, and its marks among all marks."""

    seq: int
    start: int
    first_mark: int
    stop_mark: int


async def off_the_loop(work: Callable[..., _T], *arguments: object) -> _T:
    """Run `work` in a thread. If the caller is cancelled, the thread finishes unheeded."""
    return await anyio.to_thread.run_sync(partial(work, *arguments), abandon_on_cancel=True)


async def indexed_through(log: LogReader) -> int:
    """How many of the log's events are indexed, for showing progress."""
    return (await Index.open(log)).manifest.through


async def with_index(log: LogReader, use: Callable[[Index], Awaitable[_T]]) -> _T:
    """Call `use` with an index of all that is logged now, and again with a sound one if a page lets it down."""
    goal = (await log.head()).count
    tries = seen = 0
    while tries < _FRUITLESS_TRIES:
        index = None
        try:
            async with _indexing.setdefault((id(log.store), log.session_id), anyio.Lock(fast_acquire=True)):
                index = await Index.open(log)
                tries = 0 if index.manifest.entries > seen else tries + 1  # Another worker's progress is fruit too.
                seen = index.manifest.entries
                if index.manifest.through < min(goal, index.head.count):
                    await index.extend()
            return await use(index)
        except _Overtaken:
            continue
        except BadPage:
            assert index is not None
            await index.discard()
    raise StoreError(f"The search index of session {log.session_id!r} keeps changing or being lost. Try again.")


class Index:
    """One version of a session's index. Any method may raise `BadPage`, so use it through `with_index`.

    Attributes:
        head: The log's head from before any event was read, so that no write can outlive a redaction.
        manifest: What this version holds.
    """

    def __init__(self, log: LogReader, head: Head, manifest: Manifest, stored: bytes | None) -> None:
        self.head = head
        self.manifest = manifest
        self._log = log
        self._stored = stored  # Page 0 as the store has it.
        self._tables: dict[int, Table] = {}

    @classmethod
    async def open(cls, log: LogReader) -> Index:
        """The stored index, or an empty one in place of one that is absent, unreadable or of another version."""
        pages = await log.store.read_index(log.session_id, [MANIFEST.key])
        head = await log.head()
        try:
            manifest = MANIFEST.unpack(pages, Manifest)
        except BadPage:
            manifest = None
        if manifest is None or manifest.through > head.count:
            manifest = Manifest(build=head.digest[:_BUILD_BYTES])
        return cls(log, head, manifest, pages.get(MANIFEST.key))

    async def extend(self) -> None:
        """Index the events up to `head`, a batch at a time."""
        batch = Batch(self.manifest)
        async for page in self._log.pages(self.manifest.through + 1, self.head.count):
            entries = entries_of([event for _, event in page])
            while await off_the_loop(batch.take, entries):
                if batch.is_full:
                    await self._add(batch, None)
                    batch = Batch(self.manifest)
        await self._add(batch, self.head.count)

    async def _add(self, batch: Batch, through: int | None) -> None:
        await self._write(*await off_the_loop(batch.finish, await self._read(batch.pages_to_extend()), through))
        if slots := segments.slots_to_merge(self.manifest):
            old = [address.key for slot in slots for address in self.manifest.segment_pages(slot)]
            manifest, pages = await off_the_loop(segments.merge, self.manifest, slots, await self._read(old))
            await self._write(manifest, {**dict.fromkeys(old), **pages})

    async def _write(self, manifest: Manifest, pages: Mapping[int, bytes | None]) -> None:
        stored, log = MANIFEST.pack(manifest), self._log
        if not await log.store.write_index(log.session_id, self.head, self._stored, {**pages, MANIFEST.key: stored}):
            raise _Overtaken
        self.manifest, self._stored = manifest, stored

    async def discard(self) -> None:
        """Drop this version. If another has replaced it, a bad page was only a newer one, and nothing happens."""
        slots = range(len(self.manifest.segments))
        keys = [MANIFEST.key, *(address.key for slot in slots for address in self.manifest.segment_pages(slot))]
        await self._log.store.write_index(self._log.session_id, self.head, self._stored, dict.fromkeys(keys))

    async def _read(self, keys: Iterable[int]) -> dict[int, bytes]:
        wanted = list(keys)
        return await self._log.store.read_index(self._log.session_id, wanted) if wanted else {}

    async def look_up(self, keys: set[int]) -> dict[int, int]:
        """The entries that have each key, as a bitmap."""
        pages = await self._read(segments.pages_for(self.manifest, keys))
        return await off_the_loop(segments.look_up, self.manifest, keys, pages)

    async def _load_tables(self, numbers: Iterable[int]) -> None:
        missing = set(numbers).difference(self._tables)
        pages = await self._read(self.manifest.table_page(number).key for number in missing)
        self._tables |= {number: self.manifest.table(pages, number) for number in missing}

    async def places(self, entries: Sequence[int]) -> list[Place]:
        """Where each of `entries` is."""
        await self._load_tables(entry // ENTRIES_IN_TABLE for entry in entries)
        return [self._place(entry) for entry in entries]

    def _place(self, entry: int) -> Place:
        table, row = self._tables[entry // ENTRIES_IN_TABLE], entry % ENTRIES_IN_TABLE
        return Place(table.seqs[row], table.starts[row], *table.bounds[row : row + 2])

    async def in_order(self, entries: Sequence[int], query: Query) -> tuple[list[tuple[Place, bytes]], int]:
        """Those of `entries` whose marks may have the phrase, with the marks, and how many pages were read."""
        await self._load_tables({entry // ENTRIES_IN_TABLE for entry in entries})
        runs = [self._run(list(run)) for _, run in groupby(entries, lambda entry: entry // _RUN)]
        numbers = {number for _, start, stop in runs for number in _mark_pages(start, stop)}
        stored = await self._read(self.manifest.mark_page(number).key for number in numbers)
        pages = {number: self.manifest.marks_in(stored, number) for number in numbers}

        def marks(start: int, stop: int) -> bytes:
            skipped = start % MARKS_IN_PAGE
            return b"".join([pages[number] for number in _mark_pages(start, stop)])[skipped : skipped + stop - start]

        # Most runs have no such entry, and one look at all their marks shows it.
        places = [self._place(entry) for run, *span in runs if query.may_be_in(marks(*span)) for entry in run]
        marked = ((place, marks(place.first_mark, place.stop_mark)) for place in places)
        return [(place, its_marks) for place, its_marks in marked if query.may_be_in(its_marks)], len(pages)

    def _run(self, entries: list[int]) -> tuple[list[int], int, int]:
        return entries, self._place(min(entries)).first_mark, self._place(max(entries)).stop_mark

    async def entries_outside(self, hidden: Sequence[range]) -> int:
        """The entries, as a bitmap, whose events are in none of these ranges of `seq`."""
        visible = bitmaps.between(0, self.manifest.entries)
        if not visible:
            return 0
        edges = {seq for seqs in hidden for seq in (seqs.start, seqs.stop)}
        tables = {seq: max(bisect_left(self.manifest.table_seqs, seq) - 1, 0) for seq in edges}
        await self._load_tables(tables.values())
        entry_at = {
            seq: number * ENTRIES_IN_TABLE + bisect_left(self._tables[number].seqs, seq)
            for seq, number in tables.items()
        }
        for seqs in hidden:
            visible = bitmaps.without(visible, bitmaps.between(entry_at[seqs.start], entry_at[seqs.stop]))
        return visible


def _mark_pages(start: int, stop: int) -> range:
    return range(start // MARKS_IN_PAGE, (stop - 1) // MARKS_IN_PAGE + 1)
