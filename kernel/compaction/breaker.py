"""Keeps a session from paying again and again for a summarizer that does not work."""

from __future__ import annotations

import anyio


class Breaker:
    """Opens after three failures in a row, of any kind. A probe is let through after a growing wait or some turns."""

    def __init__(self) -> None:
        self._failures = self._turns_left = 0
        self._probe_at = 0.0
        self._hung = False

    def allows(self, urgent: bool) -> bool:
        if urgent and self._hung and self._failures > 1:
            return False  # No user should wait out a deadline only to find out.
        return self._failures < 3 or self._turns_left <= 0 or anyio.current_time() >= self._probe_at

    def turn_began(self) -> None:
        self._turns_left -= 1

    def record(self, reason: str | None) -> None:
        self._failures = self._failures + 1 if reason else 0
        self._hung = reason == "deadline"
        self._turns_left = 2 ** min(max(self._failures - 2, 0), 3)
        self._probe_at = anyio.current_time() + 30 * self._turns_left
