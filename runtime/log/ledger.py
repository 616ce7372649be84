"""The stored form of a checkpoint's ledger. `foldline.runtime.ledger` writes and shows it."""

from __future__ import annotations

from msgspec import Struct


class Entry(Struct, frozen=True, gc=False, array_like=True):
    """One line about the event `seq`."""

    seq: int
    text: str


class Tally(Struct, frozen=True, gc=False, array_like=True):
    tool: str
    calls: int
    failures: int


class Name(Struct, frozen=True, gc=False, array_like=True):
    """`recent` and `lasting` both weigh its mentions. The first fades quickly and the second slowly."""

    text: str
    recent: int
    lasting: int


class Ledger(Struct, frozen=True, gc=False, omit_defaults=True):
    """An account of all that has been folded. Entries run from old to new, and the rest from most to least wanted."""

    asks: tuple[Entry, ...] = ()
    asked: int = 0  # How many requests there were, kept or not.
    replies: tuple[Entry, ...] = ()
    calls: tuple[Entry, ...] = ()
    tallies: tuple[Tally, ...] = ()
    changed: tuple[str, ...] = ()
    read: tuple[str, ...] = ()
    names: tuple[Name, ...] = ()
