"""Chooses which idle sessions stay in memory.

The one that has been idle for longest goes first, with one exception. If sessions are visited in turn and do not all
fit, that rule alone drops each just before it is needed, and every turn starts cold. So a session that has come back
after a longer absence than any other's so far is expected to stay away as long again, and is the next to go. Those that
fit then stay, and only the surplus starts cold. This is the idea of the LIRS cache policy.
"""

from __future__ import annotations

from collections import OrderedDict
from itertools import count
from typing import NamedTuple

_ALWAYS_KEPT = 4  # Sessions, however large they are.
_REMEMBERED = 16_384  # Sessions whose last use is known. Each takes about 200 bytes.


class _Idle(NamedTuple):
    size: int  # Bytes.
    rank: int  # When it came to rest, or for one that was put first, the rank of the one that it was put before.


class IdleSessions:
    """Keeps at most `max_count` sessions, which take at most `max_bytes`."""

    def __init__(self, max_bytes: int, max_count: int) -> None:
        self._max_bytes, self._max_count = max_bytes, max_count
        self._kept: OrderedDict[str, _Idle] = OrderedDict()  # The next to go is first.
        self._bytes = 0
        self._clock = count()  # It ticks whenever a session comes to rest.
        self._last_used: OrderedDict[str, int] = OrderedDict()  # Dropped sessions are among them.

    def add(self, session_id: str, size: int) -> list[str]:
        """Take in a session that has come to rest, and give the others that have to go."""
        self.remove(session_id)
        kept, now = self._kept, next(self._clock)
        kept[session_id] = _Idle(size, now)
        self._bytes += size
        surplus = []
        while len(kept) > self._max_count or (self._bytes > self._max_bytes and len(kept) > _ALWAYS_KEPT):
            surplus.append(next(iter(kept)))
            self.remove(surplus[-1])
        oldest = next(iter(kept.values())).rank
        if self._note_use(session_id, now) < oldest and surplus:
            kept[session_id] = _Idle(size, oldest)
            kept.move_to_end(session_id, last=False)
        return surplus

    def remove(self, session_id: str) -> bool:
        """Take out a session that is in use again, or gone. False if it was not here."""
        idle = self._kept.pop(session_id, None)
        self._bytes -= idle.size if idle else 0
        return idle is not None

    def _note_use(self, session_id: str, now: int) -> int:
        """Gives the time of the use before, or `now` if none is known."""
        before = self._last_used.pop(session_id, now)
        self._last_used[session_id] = now
        if len(self._last_used) > _REMEMBERED:
            self._last_used.popitem(last=False)
        return before
