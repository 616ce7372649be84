"""Which events a log's rewinds have taken back."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from .events import Event, Rewound


def taken_back(events: Iterable[Event]) -> list[range]:
    """The ranges of `seq` that the `Rewound`s among `events` took back, in order. No range includes its own `Rewound`.

    A rewind that is itself taken back no longer counts, so going back to a point on an abandoned branch restores it.
    """
    ranges: list[range] = []
    for rewind in reversed([event for event in events if isinstance(event, Rewound)]):
        if not ranges or rewind.seq < ranges[-1].start:
            ranges.append(range(rewind.first, rewind.seq))
    return ranges[::-1]


def is_taken_back(seq: int, ranges: Sequence[range]) -> bool:
    """Whether `seq` is in one of `ranges`, which are in order."""
    place = bisect_right(ranges, seq, key=lambda taken: taken.start)
    return place > 0 and seq in ranges[place - 1]


def remaining_events(events: Sequence[Event]) -> Sequence[Event]:
    """The events of a whole log that no rewind has taken back."""
    ranges = taken_back(events)
    return [event for event in events if not is_taken_back(event.seq, ranges)] if ranges else events


def remaining_ranges(first: int, last: int, ranges: Sequence[range]) -> list[tuple[int, int]]:
    """The first and last `seq` of each run of events from `first` to `last` that is outside `ranges`."""
    runs = []
    for taken in ranges:
        runs.append((first, min(taken.start - 1, last)))
        first = max(first, taken.stop)
    return [(start, end) for start, end in (*runs, (first, last)) if start <= end]
