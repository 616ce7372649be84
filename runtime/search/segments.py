"""Writes, reads and merges segments, which say for each key which entries have it.

Each addition to the index is a new segment, so it costs only what is new. A lookup reads one page of every segment,
so small ones are merged as they pile up, until they reach a size that is still quick to write in one go.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from operator import itemgetter

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from .pages import Manifest, Segment

# The entries that have one key, counted from the segment's origin: their numbers, or a bitmap if there are many.
Postings = list[int] | bytes

MOST_ENTRIES = 2**16  # In a segment. Its largest bitmap is then the size of a page.
_MOST_BYTES = 6_000_000  # In a merged segment, before compression.
_PAGE_BYTES = 8192
_LONGEST_LIST = 128  # A list is read one number at a time, and a bitmap at once.
_FEWEST_MERGED = 4  # Fewer would copy each entry more often, and more would leave more segments to read.
_KEY_BYTES, _NUMBER_BYTES = 6, 3  # As msgpack writes them.

_BIT = [1 << place for place in range(8)]
_POSTINGS: msgspec.msgpack.Decoder[Postings] = msgspec.msgpack.Decoder(Postings)


def origin_of(first: int) -> int:
    """Where the numbering starts in a segment that begins with the entry `first`: at a whole byte of a bitmap."""
    return first - first % 8


def _mark_in(bitmap: bytearray, postings: Postings, origin: int) -> None:
    """Add postings that count from `origin`. They must come after all that the bitmap has."""
    start = origin // 8
    if isinstance(postings, bytes):
        shared = bitmap[start]  # The segment before may end in this byte.
        bitmap[start : start + len(postings)] = postings
        bitmap[start] |= shared
    else:
        for number in [origin + number for number in postings] if origin else postings:
            bitmap[number >> 3] |= _BIT[number & 7]


def _joined(parts: list[tuple[int, Postings]], length: int) -> Postings:
    """One key's postings for `length` entries, from consecutive parts, each with its origin."""
    numbers: list[int] = []
    for origin, postings in parts:
        if isinstance(postings, bytes) or len(numbers) + len(postings) > _LONGEST_LIST:
            return bytes(_bitmap(parts, length))
        numbers += [origin + number for number in postings] if origin else postings
    return numbers


def _bitmap(parts: Iterable[tuple[int, Postings]], length: int) -> bytearray:
    bitmap = bytearray((length + 7) // 8)
    for origin, postings in parts:
        _mark_in(bitmap, postings, origin)
    return bitmap


def _pack(manifest: Manifest, ordered: Iterable[tuple[int, Postings]]) -> tuple[dict[int, bytes], int]:
    """The pages of the manifest's last segment, from its postings in the order of their keys, and their true size."""
    segment, addresses = manifest.segments[-1], manifest.segment_pages(len(manifest.segments) - 1)
    pages, size = {}, 0
    for number, items in groupby(ordered, lambda item: segment.page_of(item[0])):
        content = msgspec.msgpack.encode(dict(items))
        pages[addresses[number].key] = addresses[number].pack(Raw(content))
        size += len(content)
    # An empty page is stored too, so that a missing one always means damage.
    return pages | {address.key: address.pack({}) for address in addresses if address.key not in pages}, size


def _with_segment(
    manifest: Manifest, stop: int, estimate: int, ordered: Iterable[tuple[int, Postings]]
) -> tuple[Manifest, dict[int, bytes]]:
    segment = Segment(manifest.entries, stop, estimate // _PAGE_BYTES + 1, estimate)
    pages, size = _pack(replace(manifest, segments=(*manifest.segments, segment)), ordered)
    return replace(manifest, segments=(*manifest.segments, replace(segment, size=size))), pages


def add_segment(
    manifest: Manifest, stop: int, lists: Iterable[tuple[list[int], Iterable[int]]]
) -> tuple[Manifest, dict[int, bytes]]:
    """The manifest and the new pages, with a segment of the entries up to `stop`.

    `lists` has lists of entries, counted from the segment's origin, each with keys that all of those entries have.
    """
    length = stop - origin_of(manifest.entries)

    def as_bits(numbers: list[int]) -> int:
        return int.from_bytes(_bitmap([(0, numbers)], length), "little")

    listed: defaultdict[int, list[int]] = defaultdict(list)
    mapped: defaultdict[int, int] = defaultdict(int)
    for numbers, keys in lists:
        if len(numbers) > _LONGEST_LIST:
            bits = as_bits(numbers)
            for key in keys:
                mapped[key] |= bits
        else:
            for key in keys:
                listed[key] += numbers

    def postings_of(key: int) -> Postings:
        numbers = listed.get(key, [])
        if key in mapped or len(numbers) > _LONGEST_LIST:
            return (mapped[key] | as_bits(numbers)).to_bytes((length + 7) // 8, "little")
        return sorted(set(numbers)) if len(numbers) > 1 else numbers

    every_key = sorted(listed.keys() | mapped.keys())
    numbers_listed = sum(map(len, listed.values()))
    estimate = _KEY_BYTES * len(every_key) + len(mapped) * length // 8 + _NUMBER_BYTES * numbers_listed
    return _with_segment(manifest, stop, estimate, ((key, postings_of(key)) for key in every_key))


def slots_to_merge(manifest: Manifest) -> range:
    """The newest segments, if enough have piled up that together outweigh the first of them. Otherwise none."""
    segments = manifest.segments
    chosen, newer = len(segments), 0
    for slot, segment in reversed(list(enumerate(segments))):
        if newer + segment.size > _MOST_BYTES or manifest.entries - segment.first > MOST_ENTRIES:
            break
        if segment.size <= newer and len(segments) - slot >= _FEWEST_MERGED:
            chosen = slot
        newer += segment.size
    return range(chosen, len(segments))


def merge(manifest: Manifest, slots: range, pages: Mapping[int, bytes]) -> tuple[Manifest, dict[int, bytes]]:
    """The manifest and the new pages, with one segment in place of the last few. Raises `BadPage`."""
    origin = origin_of(manifest.segments[slots.start].first)

    def read(slot: int) -> Iterator[tuple[int, int, Postings]]:
        shift = origin_of(manifest.segments[slot].first) - origin
        for address in manifest.segment_pages(slot):
            for key, postings in address.unpack(pages, dict[int, Postings]).items():
                yield key, shift, postings

    ordered = (
        (key, _joined([item[1:] for item in items], manifest.entries - origin))
        for key, items in groupby(heapq.merge(*map(read, slots), key=itemgetter(0)), itemgetter(0))
    )
    estimate = sum(manifest.segments[slot].size for slot in slots)
    older = replace(manifest, segments=manifest.segments[: slots.start])
    return _with_segment(older, manifest.entries, estimate, ordered)


def pages_for(manifest: Manifest, keys: Iterable[int]) -> set[int]:
    """The pages that `look_up` needs."""
    return {
        manifest.segment_page(slot, segment.page_of(key)).key
        for key in keys
        for slot, segment in enumerate(manifest.segments)
    }


def look_up(manifest: Manifest, keys: Iterable[int], pages: Mapping[int, bytes]) -> dict[int, int]:
    """The entries that have each key, as a bitmap. Raises `BadPage`."""
    parts: dict[int, list[tuple[int, Postings]]] = {key: [] for key in sorted(keys)}
    for slot, segment in enumerate(manifest.segments):
        for number, wanted in groupby(parts, segment.page_of):
            page = manifest.segment_page(slot, number).unpack(pages, dict[int, Raw])
            for key in page.keys() & wanted:
                parts[key].append((origin_of(segment.first), _POSTINGS.decode(page[key])))
    return {key: int.from_bytes(_bitmap(found, manifest.entries), "little") for key, found in parts.items()}
