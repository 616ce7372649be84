"""Cuts messages into entries, the pieces that the index lists and numbers from 0, in the order of the log.

Nearly every message is one entry. A very long one is several, so that no step of indexing or ranking ever has to go
through more than a little text.
"""

from __future__ import annotations

import math
from bisect import bisect
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import pairwise

from msgspec import Struct

from foldline.runtime.log.events import Event, Message
from foldline.runtime.view.text import is_recalled, plain_text, role_of

from .query import LONGEST_QUERY

_STRIDE = 32_000  # Characters from the start of one entry to that of the next in the same message.
ENTRY_LENGTH = _STRIDE + LONGEST_QUERY  # Entries overlap, so that any phrase is whole in one of them.
SHORT = 40  # Words. Up to here, an entry's length does not count against it.


class Trait(IntEnum):
    """What ranking needs to know about an entry. The index lists entries under these as it does under keys."""

    FROM_USER = 0
    FROM_TOOL = 1
    ASKS = 2  # It has a question, which the next entry may answer.
    SIZE_1 = 3  # The binary digits of its size class.
    SIZE_2 = 4
    SIZE_4 = 5
    SIZE_8 = 6


SIZE_DIGITS = (Trait.SIZE_1, Trait.SIZE_2, Trait.SIZE_4, Trait.SIZE_8)
SIZE_CLASSES = [SHORT * math.sqrt(2) ** size for size in range(2 ** len(SIZE_DIGITS))]  # The typical words in each.
_SIZE_LIMITS = [math.sqrt(smaller * larger) for smaller, larger in pairwise(SIZE_CLASSES)]
_SIZE_TRAITS = [
    [trait for digit, trait in enumerate(SIZE_DIGITS) if size >> digit & 1] for size in range(len(SIZE_CLASSES))
]
_ROLE_TRAITS = {"user": [Trait.FROM_USER], "tool": [Trait.FROM_TOOL]}


class Entry(Struct, frozen=True, gc=False):
    """The `text` that begins `start` characters into the plain text of the event `seq`."""

    seq: int
    start: int
    role: str
    text: str

    def traits(self, words: int) -> list[Trait]:
        """Its traits, given how many words it has."""
        traits = _SIZE_TRAITS[bisect(_SIZE_LIMITS, words)] + _ROLE_TRAITS.get(self.role, [])
        if self.role != "tool" and ("?" in self.text or "？" in self.text or "؟" in self.text):
            traits.append(Trait.ASKS)
        return traits


def entries_of(events: Iterable[Event]) -> Iterator[Entry]:
    """The entries of the messages among `events`. What the recall tools repeated has none."""
    for event in events:
        if isinstance(event, Message) and not is_recalled(event) and (text := plain_text(event)):
            for start in range(0, max(len(text) - LONGEST_QUERY, 1), _STRIDE):
                yield Entry(event.seq, start, role_of(event), text[start : start + ENTRY_LENGTH])
