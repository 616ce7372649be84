"""The stored form of a checkpoint's ledger. `foldline.runtime.ledger` writes and shows it.

These structs are part of the stored format. Those that are stored as arrays can never change. `Ledger` can gain
fields at its end, with defaults, which are not stored.
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

SourceKind = Literal["changed", "read", "other"]


class Entry(Struct, frozen=True, gc=False, array_like=True):
    """What the ledger keeps of the event `seq`."""

    seq: int
    text: str


class Tally(Struct, frozen=True, gc=False, array_like=True):
    """How often a tool was called, and how many of those calls failed."""

    tool: str
    calls: int
    failures: int


class Failure(Struct, frozen=True, gc=False, array_like=True):
    """A call that failed `count` times with the same error, last at `seq`."""

    seq: int
    call: str
    error: str
    count: int
    worked_at: int  # The first later event at which the call succeeded, or 0.


class Name(Struct, frozen=True, gc=False, array_like=True):
    """A path, an identifier or an id. Both figures weigh its mentions: `recent` fades quickly and `lasting` slowly."""

    text: str
    recent: int
    lasting: int


class Source(Struct, frozen=True, gc=False, array_like=True):
    """A file, a call or a speaker, with the names that belong to it. `seq` is 0 if the event is not known."""

    seq: int
    label: str
    kind: SourceKind  # For a file, what was done to it.
    names: tuple[Name, ...]


class Ledger(Struct, frozen=True, gc=False, omit_defaults=True):
    """An account of all that has been folded. Whatever has a `seq` runs from old to new."""

    asks: tuple[Entry, ...] = ()  # The user's short requests, word for word.
    asked: int = 0  # How many requests there were, kept or not.
    replies: tuple[Entry, ...] = ()  # The gist of the answers that ended turns.
    calls: tuple[Entry, ...] = ()  # The last few calls.
    tallies: tuple[Tally, ...] = ()

    # Only version 1 has these three. They became `sources`.
    changed: tuple[str, ...] = ()
    read: tuple[str, ...] = ()
    names: tuple[Name, ...] = ()

    version: int = 1
    long_asks: tuple[Entry, ...] = ()  # The user's other requests, which may have lost their middle.
    remarks: tuple[Entry, ...] = ()  # The gist of what the assistant found out between calls.
    failures: tuple[Failure, ...] = ()
    actions: tuple[Entry, ...] = ()  # Calls that changed something, apart from edits to files.
    sources: tuple[Source, ...] = ()
