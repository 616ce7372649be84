"""Sets of entries as Python integers, in which bit `n` stands for entry `n`.

One `&` then intersects a million entries in some microseconds, and a shift moves a set onto its neighbours. That is
how a search can weigh the whole of a long log without visiting its entries one by one.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import islice

_SET_BYTES = re.compile(rb"[^\0]")
_BITS_OF = [[bit for bit in reversed(range(8)) if byte >> bit & 1] for byte in range(256)]


def between(start: int, stop: int) -> int:
    """The entries from `start` up to `stop`."""
    return (1 << stop) - (1 << start)


def without(entries: int, others: int) -> int:
    """`entries & ~others`, without a negative number, which is slow."""
    return entries ^ (entries & others)


def newest_first(entries: int) -> Iterator[int]:
    """The number of each entry, from the highest down."""
    data = entries.to_bytes((entries.bit_length() + 7) // 8, "big")
    for found in _SET_BYTES.finditer(data):
        base = 8 * (len(data) - found.end())
        for bit in _BITS_OF[data[found.start()]]:
            yield base + bit


def spread(entries: int, reach: int) -> int:
    """`entries`, and all within `reach` of one."""
    covered = 0
    while covered < reach:
        step = min(covered + 1, reach - covered)
        entries |= entries << step | entries >> step
        covered += step
    return entries


class Neighbourhoods:
    """Reads a few bits at any place in a set. Shifting the integer itself would copy it for each."""

    def __init__(self, entries: int, reach: int) -> None:
        self._data = (entries << reach).to_bytes((entries.bit_length() + reach + 7) // 8, "little")
        self._mask = between(0, 2 * reach + 1)
        self._length = (2 * reach + 15) // 8

    def around(self, entry: int) -> int:
        """The bits of the entries within reach of `entry`, with the earliest as bit 0."""
        start = entry >> 3
        return int.from_bytes(self._data[start : start + self._length], "little") >> (entry & 7) & self._mask


class Totals:
    """A whole number for every entry at once: `_digits[d]` is the set of entries whose number has binary digit `d`."""

    def __init__(self, weighted: Iterable[tuple[int, int]]) -> None:
        """Give each entry the sum of the weights of the sets that it is in."""
        self._digits: dict[int, int] = {}
        for entries, weight in weighted:
            for digit in newest_first(weight):
                self._add(entries, digit)

    def _add(self, carry: int, digit: int) -> None:
        while carry:
            before = self._digits.get(digit, 0)
            self._digits[digit], carry = before ^ carry, before & carry
            digit += 1

    def highest(self, among: int, count: int) -> list[int]:
        """The `count` entries of `among` with the highest totals, in no order. Of equals, the newest are taken."""
        above, tied = 0, among
        for digit in sorted(self._digits, reverse=True):
            ahead = tied & self._digits[digit]
            if ahead.bit_count() > count:
                tied = ahead
            elif ahead:
                above, tied, count = above | ahead, tied ^ ahead, count - ahead.bit_count()
        return [*newest_first(above), *islice(newest_first(tied), count)]
