"""Gathers new entries in memory, and turns them into the pages that add them to an index."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from .entries import Entry
from .pages import ENTRIES_IN_TABLE, MARKS_IN_PAGE, Manifest, Table
from .segments import MOST_ENTRIES, add_segment, origin_of
from .terms import MARK_BYTES, Vocabulary, keys_of, new_stemmer

# A batch is full at any of these, which keep it to some 50 MB of memory and a few megabytes of pages.
_MOST_MARK_BYTES = 5_000_000
_MOST_SPELLED = 700_000  # Bytes in the distinct tokens. Their number would say too little of a script without spaces.

_STEP = 200_000  # Characters that one call of `take` goes through: some milliseconds of work.


class Batch:
    """The entries that come next after those in `manifest`. Only one thread may use it at a time."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._vocabulary = Vocabulary()
        self._by_trait: defaultdict[int, list[int]] = defaultdict(list)
        self._number = manifest.entries - origin_of(manifest.entries)  # The next entry's, within the segment.
        self._table = Table([], [], [manifest.marks])
        self._marks = bytearray()

    @property
    def is_full(self) -> bool:
        """Whether it should be written before it takes more."""
        return (
            len(self._table.seqs) >= MOST_ENTRIES
            or len(self._marks) >= _MOST_MARK_BYTES
            or self._vocabulary.size >= _MOST_SPELLED
        )

    def take(self, entries: Iterator[Entry]) -> bool:
        """Add some of `entries`, and say whether there may be more. Any that the index has already is passed over."""
        characters = 0
        for entry in entries:
            if (entry.seq, entry.start) > self._manifest.latest:
                self._add(entry)
            characters += len(entry.text)
            if characters >= _STEP or self.is_full:
                return True
        return False

    def _add(self, entry: Entry) -> None:
        marks = self._vocabulary.add(entry.text, self._number)
        for trait in entry.traits(len(marks) // MARK_BYTES):
            self._by_trait[trait].append(self._number)
        self._number += 1
        self._marks += marks
        self._table.seqs.append(entry.seq)
        self._table.starts.append(entry.start)
        self._table.bounds.append(self._manifest.marks + len(self._marks))

    def pages_to_extend(self) -> list[int]:
        """The table page and the mark page that this batch starts in, which `finish` needs."""
        manifest = self._manifest
        return [
            manifest.table_page(manifest.entries // ENTRIES_IN_TABLE).key,
            manifest.mark_page(manifest.marks // MARKS_IN_PAGE).key,
        ]

    def finish(self, stored: Mapping[int, bytes], through: int | None) -> tuple[Manifest, dict[int, bytes]]:
        """The next manifest, and the pages to write with it.

        Args:
            stored: Those of `pages_to_extend` that exist.
            through: The last event that it was offered, or None if it stopped part of the way through a message.

        Raises:
            BadPage: A page to extend is missing or changed.
        """
        seqs, starts = self._table.seqs, self._table.starts
        manifest = replace(self._manifest, through=seqs[-1] - 1 if through is None else through)
        if not seqs:
            return manifest, {}
        table_seqs, tables = self._table_pages(stored)
        manifest, segment = add_segment(manifest, manifest.entries + len(seqs), self._lists())
        manifest = replace(manifest, latest=(seqs[-1], starts[-1]), marks=self._table.bounds[-1], table_seqs=table_seqs)
        return manifest, tables | self._mark_pages(stored) | segment

    def _lists(self) -> Iterator[tuple[list[int], Iterable[int]]]:
        """Each list of entries, with the keys that they have. A token's keys are worked out only here, and so once."""
        stem = new_stemmer()
        for trait, numbers in self._by_trait.items():
            yield numbers, [int(trait)]
        for spelling, token in self._vocabulary.items():
            yield token.entries, keys_of(spelling, stem)

    def _table_pages(self, stored: Mapping[int, bytes]) -> tuple[tuple[int, ...], dict[int, bytes]]:
        manifest, new = self._manifest, self._table
        first, begun = divmod(manifest.entries, ENTRIES_IN_TABLE)
        old = manifest.table(stored, first) if begun else Table([], [], [])
        seqs, starts, bounds = old.seqs + new.seqs, old.starts + new.starts, old.bounds[:-1] + new.bounds
        pages = {}
        for number, start in enumerate(range(0, len(seqs), ENTRIES_IN_TABLE), first):
            address, stop = manifest.table_page(number), start + ENTRIES_IN_TABLE
            pages[address.key] = address.pack(Table(seqs[start:stop], starts[start:stop], bounds[start : stop + 1]))
        return (*manifest.table_seqs[:first], *seqs[::ENTRIES_IN_TABLE]), pages

    def _mark_pages(self, stored: Mapping[int, bytes]) -> dict[int, bytes]:
        manifest = self._manifest
        first, begun = divmod(manifest.marks, MARKS_IN_PAGE)
        marks = (manifest.marks_in(stored, first) if begun else b"") + self._marks
        pages = {}
        for number, start in enumerate(range(0, len(marks), MARKS_IN_PAGE), first):
            address = manifest.mark_page(number)
            pages[address.key] = address.pack(marks[start : start + MARKS_IN_PAGE])
        return pages
