"""The stored form of a session's index: compressed pages under whole numbers, which mean nothing to the store.

| Page | Holds |
|---|---|
| The manifest, page 0 | How far the index has got, and its segments. Every write replaces it |
| Table pages | Where each entry is in the log, and where its marks are. They only grow |
| Mark pages | The marks of all entries, end to end. They only grow |
| Segment pages | For a stretch of entries, which of them have each key |

Each page starts with a stamp that says what it is and which build of the index it is from, and zlib adds a checksum.
So a page that is damaged, misplaced or replaced since the manifest was read is never taken for the one wanted.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import TypeVar

import msgspec
from msgspec import Struct

VERSION = 1  # Raise this with any change to pages, entries, keys or marks. Stored indexes are then built again.

ENTRIES_IN_TABLE = 128
MARKS_IN_PAGE = 8192  # Bytes.
_COMPRESSION = 1  # The fastest. Hashes gain little from more.
_TABLES, _MARKS, _SEGMENTS = (kind << 56 for kind in (1, 2, 3))  # The top byte of a page's key says its kind.

_T = TypeVar("_T")


class BadPage(Exception):
    """A page is missing, or is not the one that the manifest promised."""


class Address(Struct, frozen=True, gc=False):
    """The `key` of a page in the store, and the `stamp` that it must have."""

    key: int
    stamp: bytes

    def pack(self, content: object) -> bytes:
        """The page that holds `content` at this address."""
        return zlib.compress(self.stamp + msgspec.msgpack.encode(content), _COMPRESSION)

    def unpack(self, pages: Mapping[int, bytes], kind: type[_T]) -> _T:
        """The content of this page among `pages`. Raises `BadPage`."""
        try:
            data = zlib.decompress(pages[self.key])
            if data.startswith(self.stamp):
                return msgspec.msgpack.decode(data[len(self.stamp) :], type=kind)
        except (KeyError, zlib.error, msgspec.DecodeError):
            pass
        raise BadPage(f"Page {self.key:#x} of the search index is missing or changed.")


MANIFEST = Address(0, b"search index %d;" % VERSION)


class Table(Struct, array_like=True):
    """For consecutive entries: each one's event and start, and where its marks begin and end (`bounds[n : n + 2]`)."""

    seqs: list[int]
    starts: list[int]
    bounds: list[int]


class Segment(Struct, frozen=True, array_like=True, gc=False):
    """Lists the entries from `first` up to `stop`, in `pages` pages of about `size` bytes in all, uncompressed."""

    first: int
    stop: int
    pages: int
    size: int

    def page_of(self, key: int) -> int:
        """Keys are hashes of 32 bits, so equal ranges of them fill the pages evenly."""
        return key * self.pages >> 32


class Manifest(Struct, frozen=True, array_like=True):
    """What an index holds.

    Attributes:
        build: Tells this index from an earlier one of the session, such as the one before a redaction.
        through: Every event up to this one is indexed.
        latest: The event and start of the last entry. It is past `through` while a long message is half indexed.
        marks: The length of all the marks, in bytes.
        table_seqs: The event of the first entry in each table page.
        segments: From the oldest entries to the newest.
    """

    build: bytes
    through: int = 0
    latest: tuple[int, int] = (0, 0)
    marks: int = 0
    table_seqs: tuple[int, ...] = ()
    segments: tuple[Segment, ...] = ()

    @property
    def entries(self) -> int:
        """How many entries there are."""
        return self.segments[-1].stop if self.segments else 0

    def table_page(self, number: int) -> Address:
        return self._address(_TABLES | number)

    def mark_page(self, number: int) -> Address:
        return self._address(_MARKS | number)

    def segment_page(self, slot: int, number: int) -> Address:
        """Keys follow a segment's place in the list, so that a new build overwrites whatever a damaged one left."""
        segment = self.segments[slot]
        return self._address(
            _SEGMENTS | slot << 24 | number, b"%d-%d/%d" % (segment.first, segment.stop, segment.pages)
        )

    def segment_pages(self, slot: int) -> list[Address]:
        return [self.segment_page(slot, number) for number in range(self.segments[slot].pages)]

    def _address(self, key: int, detail: bytes = b"") -> Address:
        return Address(key, b"%b %x %b;" % (self.build, key, detail))

    def table(self, pages: Mapping[int, bytes], number: int) -> Table:
        """One table page, as it was when this manifest was written. Raises `BadPage`."""
        table = self.table_page(number).unpack(pages, Table)
        length = min(self.entries - number * ENTRIES_IN_TABLE, ENTRIES_IN_TABLE)
        if len(table.seqs) < length:
            raise BadPage("A table of the search index is out of date.")
        return Table(table.seqs[:length], table.starts[:length], table.bounds[: length + 1])

    def marks_in(self, pages: Mapping[int, bytes], number: int) -> bytes:
        """One mark page, as it was when this manifest was written. Raises `BadPage`."""
        marks = self.mark_page(number).unpack(pages, bytes)
        length = min(self.marks - number * MARKS_IN_PAGE, MARKS_IN_PAGE)
        if len(marks) < length:
            raise BadPage("The marks of the search index are out of date.")
        return marks[:length]
