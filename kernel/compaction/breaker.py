"""Keeps a session from paying again and again for a summarizer that does not work."""

from __future__ import annotations

import anyio

_FAILURES_TO_OPEN = 3
_MOST_TURNS_BETWEEN_PROBES = 8
_SECONDS_PER_TURN = 30  # One long turn must not put the next probe off for ever.


class Breaker:
    """Opens after three failures in a row, of any kind. It then lets one attempt through after 2, 4 and 8 turns."""

    def __init__(self) -> None:
        self._failures = self._turns_to_wait = 0
        self._probe_at = 0.0
        self._timed_out = False

    def allows(self, urgent: bool) -> bool:
        if urgent and self._timed_out and self._failures > 1:
            return False  # No user should wait out a deadline only to find out.
        if self._failures < _FAILURES_TO_OPEN:
            return True
        return self._turns_to_wait <= 0 or anyio.current_time() >= self._probe_at

    def turn_began(self) -> None:
        self._turns_to_wait -= 1

    def record(self, failure: str | None) -> None:
        """`failure` is the reason why a summary failed, or `None` for one that succeeded."""
        self._failures = self._failures + 1 if failure else 0
        self._timed_out = failure == "deadline"
        self._turns_to_wait = min(2 ** max(self._failures - _FAILURES_TO_OPEN + 1, 0), _MOST_TURNS_BETWEEN_PROBES)
        self._probe_at = anyio.current_time() + _SECONDS_PER_TURN * self._turns_to_wait
