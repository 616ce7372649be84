"""Reads a ledger that an earlier release stored."""

from __future__ import annotations

import re
from collections.abc import Iterable

from foldline.runtime.log.ledger import Entry, Failure, Ledger, Name, Source
from foldline.runtime.secrets import mask_secrets

VERSION = 2
LONGEST_SHORT_ASK = 600  # Characters. Above this, a request is mostly something that was pasted into it.

_READ_FILE = (0, 100)  # The weights of a path that was used once, a while ago.
_FAILED_CALL = re.compile(r"FAILED (.*?\)) -> (.*)")


def upgraded(ledger: Ledger) -> Ledger:
    """The ledger in today's form. Version 1 masked nothing, and did not record where a file or a name came from."""
    if ledger.version >= VERSION:
        return ledger
    asks, calls = _masked(ledger.asks), _masked(ledger.calls)
    failed = ((call.seq, _FAILED_CALL.fullmatch(call.text)) for call in calls)
    names = tuple(
        name for name in ledger.names if mask_secrets(name.text) == name.text and name.text not in ledger.read
    )
    read = [path for path in ledger.read if mask_secrets(path) == path]
    return Ledger(
        version=VERSION,
        asked=ledger.asked,
        asks=tuple(ask for ask in asks if len(ask.text) <= LONGEST_SHORT_ASK),
        long_asks=tuple(ask for ask in asks if len(ask.text) > LONGEST_SHORT_ASK),
        replies=_masked(ledger.replies),
        calls=calls,
        failures=tuple(Failure(seq, found[1], found[2], 1, 0) for seq, found in failed if found),
        tallies=ledger.tallies,
        sources=(
            Source(0, "earlier", "other", names),
            *(Source(0, path, "read", (Name(path, *_READ_FILE),)) for path in reversed(read)),
            *(Source(0, mask_secrets(path), "changed", ()) for path in reversed(ledger.changed)),
        ),
    )


def _masked(entries: Iterable[Entry]) -> tuple[Entry, ...]:
    return tuple(Entry(entry.seq, mask_secrets(entry.text)) for entry in entries)
