"""Decides what a ledger keeps when not all of it fits. All sizes here are in characters.

The user's short requests come first, word for word. The rest of the room is divided by `_SHARES`, and what one part
does not need goes to the others. The shares keep any one part from crowding out those after it: a hundred failures
must not cost the reader the list of files that were changed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from foldline.runtime.log.ledger import Entry, Failure, Ledger, Source, Tally

from .excerpts import gist, shorten

T = TypeVar("T")

# If all the short requests fit in `_ALL_REQUESTS` of the room, all are kept. If not, the oldest are lost in any case,
# and are worth less than the state of the work. Requests then get all of the room but `_STATE_OF_WORK` characters, or
# `_LATEST_REQUESTS` of it if that is more, and share in the rest.
_ALL_REQUESTS, _LATEST_REQUESTS = 0.8, 0.45
_STATE_OF_WORK = 5000
_SHARES = {
    "asks": 25,
    "long_asks": 22,
    "failures": 9,
    "changed": 7,
    "actions": 6,
    "calls": 2,
    "tallies": 2,
    "replies": 26,  # With remarks, which get a quarter of it, or all that replies leave.
    "names": 95,
}
_MOST_NAMES = 8000  # Names beyond these are seldom wanted, so a larger page tells more of what happened instead.
_WEIGHTY = 40  # A name of less weight was only seen in passing. It gets room that nothing else wants.
_NUMBER = 7  # What `#1234 ` and a line's end add to an entry.
_SPEAKER = len("  assistant: ")
_NARROWEST = 160  # An excerpt that is shorter says too little, so older entries are dropped instead.
_LEAST_FOR_LONG_ASKS = 800  # However many short requests there are, the first or the latest may be a long one.
_LATEST_WIDTHS = 3  # The latest entry is what the work goes on from, so it may be this many times as long.


def fit(ledger: Ledger, room: int) -> Ledger:
    """The ledger, cut down so that it leaves its names their part of `room`.

    Its `sources` are then only the changed files that fit. Which names to keep is for the caller to say.
    """
    changed = [source for source in ledger.sources if source.kind == "changed"]
    replies_size, remarks_size = (sum(map(_reply_size, said)) for said in (ledger.replies, ledger.remarks))
    wanted = {
        "long_asks": sum(map(entry_size, ledger.long_asks)),
        "failures": sum(map(_failure_size, ledger.failures)),
        "changed": sum(map(_file_size, changed)),
        "actions": sum(map(entry_size, ledger.actions)),
        "calls": sum(map(entry_size, ledger.calls)),
        "tallies": sum(map(_tally_size, ledger.tallies)),
        "replies": replies_size + remarks_size,
        "names": min(_size_of_weighty_names(ledger.sources), _MOST_NAMES),
    }
    reserved = min(wanted["long_asks"], _LEAST_FOR_LONG_ASKS, room // 2)
    wanted["long_asks"] -= reserved
    all_asks = sum(map(entry_size, ledger.asks))
    assured = all_asks
    if all_asks + reserved > room * _ALL_REQUESTS:
        assured = min(all_asks, max(int(room * _LATEST_REQUESTS), room - reserved - _STATE_OF_WORK))
    wanted["asks"] = all_asks - assured
    rooms = _divide(room - reserved - assured, wanted)

    # On a small page a share may hold no line at all. The latest line of these parts is worth more than any name.
    latest_lines = {
        "failures": sum(map(_failure_size, ledger.failures[-1:])),
        "changed": sum(map(_file_size, changed[-1:])),
        "actions": sum(map(entry_size, ledger.actions[-1:])),
        "replies": min(sum(map(_reply_size, ledger.replies[-1:])), _NARROWEST),
    }
    for part, size in latest_lines.items():
        if 0 < (lacking := size - rooms[part]) <= rooms["names"]:
            rooms[part], rooms["names"] = size, rooms["names"] - lacking

    remarks_room = min(remarks_size, max(rooms["replies"] // 4, rooms["replies"] - replies_size))
    if remarks_room < min(remarks_size, _NARROWEST) and ledger.replies:
        remarks_room = 0

    return replace(
        ledger,
        asks=fit_requests(ledger.asks, assured + rooms["asks"]),
        long_asks=_fit_excerpts(ledger.long_asks, rooms["long_asks"] + reserved, _NUMBER, shorten, keep_first=True),
        failures=_newest(ledger.failures, rooms["failures"], _failure_size),
        actions=_newest(ledger.actions, rooms["actions"], entry_size),
        calls=_newest(ledger.calls, rooms["calls"], entry_size),
        tallies=tuple(take(ledger.tallies, rooms["tallies"], _tally_size)),
        replies=_fit_excerpts(ledger.replies, rooms["replies"] - remarks_room, _NUMBER + _SPEAKER, gist),
        remarks=_fit_excerpts(ledger.remarks, remarks_room, _NUMBER + _SPEAKER, gist),
        sources=_newest(changed, rooms["changed"], _file_size),
    )


def take(items: Iterable[T], room: int, size: Callable[[T], int]) -> list[T]:
    """The first of `items`, for as long as they fit. The rest are not even made, if `items` is lazy."""
    taken = []
    for item in items:
        if (room := room - size(item)) < 0:
            break
        taken.append(item)
    return taken


def _size_of_weighty_names(sources: Iterable[Source]) -> int:
    names = (name for source in sources for name in source.names)
    return sum(len(name.text) + 1 for name in names if name.recent + name.lasting >= _WEIGHTY)


def _file_size(source: Source) -> int:
    return len(source.label) + _NUMBER


def entry_size(entry: Entry) -> int:
    """The characters that an entry takes on the page."""
    return len(entry.text) + _NUMBER


def _reply_size(entry: Entry) -> int:
    return entry_size(entry) + _SPEAKER


def _failure_size(failure: Failure) -> int:
    return len(failure.call) + len(failure.error) + _NUMBER + len(" ->  (worked at #1234)")


def _tally_size(tally: Tally) -> int:
    return len(f"{tally.tool} {tally.calls}, ") + len(" (1 failed)") * bool(tally.failures)


def _divide(room: int, wanted: Mapping[str, int]) -> dict[str, int]:
    """Give each part its share of `room`, or what it wants if that is less."""
    rooms, shares = {}, sum(_SHARES.values())
    for part in sorted(_SHARES, key=lambda part: wanted[part] / _SHARES[part]):
        rooms[part] = min(wanted[part], max(room, 0) * _SHARES[part] // shares)
        room, shares = room - rooms[part], shares - _SHARES[part]
    return rooms


def _newest(items: Sequence[T], room: int, size: Callable[[T], int]) -> tuple[T, ...]:
    return tuple(reversed(take(reversed(items), room, size)))


def _by_priority(entries: Sequence[Entry], keep_first: bool) -> list[Entry]:
    """From new to old, except that the first request, which usually states the task, comes second."""
    return [entries[-1], entries[0], *entries[-2:0:-1]] if keep_first and len(entries) > 1 else list(reversed(entries))


def fit_requests(asks: Sequence[Entry], room: int) -> tuple[Entry, ...]:
    """Whole requests. Only on a page too small for the latest and the first are those two shortened."""
    ranked = _by_priority(asks, keep_first=True)
    kept = take(ranked, room, entry_size)
    if len(kept) < len(ranked[:2]):
        return _fit_excerpts(ranked[1::-1], room, _NUMBER, shorten, keep_first=True)
    return tuple(sorted(kept, key=lambda entry: entry.seq))


def _fit_excerpts(
    entries: Sequence[Entry], room: int, overhead: int, cut: Callable[[str, int], str], keep_first: bool = False
) -> tuple[Entry, ...]:
    """As many entries as fit at the narrowest, with the longest of them cut to the one width that fills `room`."""
    ranked = _by_priority(entries, keep_first)
    favoured = 2 if keep_first else 1

    def widths(width: int) -> Iterable[int]:
        for place, entry in enumerate(ranked):
            yield min(len(entry.text), width * _LATEST_WIDTHS if place < favoured else width)

    ranked = ranked[: max(len(take(widths(_NARROWEST), room, lambda width: width + overhead)), favoured)]
    narrow, wide = 0, room
    while narrow < wide:
        middle = (narrow + wide + 1) // 2
        fits = sum(widths(middle)) + overhead * len(ranked) <= room
        narrow, wide = (middle, wide) if fits else (narrow, middle - 1)
    if narrow * _LATEST_WIDTHS < _NARROWEST // 5 and any(len(entry.text) > narrow * _LATEST_WIDTHS for entry in ranked):
        return _fit_excerpts(ranked[:1], room, overhead, cut) if len(ranked) > 1 else ()
    kept = (
        entry if len(entry.text) <= width else Entry(entry.seq, cut(entry.text, width))
        for entry, width in zip(ranked, widths(narrow), strict=True)
    )
    return tuple(sorted(kept, key=lambda entry: entry.seq))
