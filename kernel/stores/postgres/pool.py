"""The few connections that serve reads and long writes, so that those never hold up a commit."""

from __future__ import annotations

import threading
import time
from concurrent.futures import Future

from .connections import TICK_SECONDS, Connections, Link

POOL_SIZE = 3
_IDLE_SECONDS = 30.0  # Then a connection goes back to the server, which other workers may be short of.
_FIRST_LINK_SECONDS = 1.0  # How long callers wait for an empty pool's first connection.
_REDIAL_SECONDS = 1.0  # After a refusal.


class Pool:
    """Grows on demand as far as the server lets it. A refusal fails no caller, who uses another connection."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._changed = threading.Condition()
        self._idle: list[tuple[Link, float]] = []  # With when each was last used, oldest first.
        self._size = 0
        self._dialing_since: float | None = None
        self._redial_at = 0.0

    def take(self, deadline: float) -> Link | None:
        """A free connection, or `None` if the pool has none at all and cannot get one now. Raises `Late`."""
        with self._changed:
            while not self._idle:
                self._connections.check(deadline)
                now = time.monotonic()
                if self._dialing_since is None and self._size < POOL_SIZE and now >= self._redial_at:
                    self._dialing_since = now
                    self._connections.dial().add_done_callback(self._dialed)
                elif not self._size and (not self._dialing_since or now > self._dialing_since + _FIRST_LINK_SECONDS):
                    return None
                else:
                    self._changed.wait(TICK_SECONDS)
            return self._idle.pop()[0]

    def give_back(self, link: Link) -> None:
        connections = self._connections
        with self._changed:
            if link.db.closed or link.generation != connections.generation or connections.closing.is_set():
                self._discard(link)
                self.shrink(0)  # Whatever befell this one has most likely befallen them all.
            else:
                self._idle.append((link, time.monotonic()))
            self._changed.notify()

    def shrink(self, idle_seconds: float = _IDLE_SECONDS) -> None:
        """Close the connections that have been idle for this long."""
        with self._changed:
            while self._idle and self._idle[0][1] + idle_seconds <= time.monotonic():
                self._discard(self._idle.pop(0)[0])

    def _discard(self, link: Link) -> None:
        self._size -= 1
        self._connections.discard(link)

    def _dialed(self, dialing: Future[Link]) -> None:
        with self._changed:
            self._dialing_since = None
            if dialing.exception():
                self._redial_at = time.monotonic() + _REDIAL_SECONDS
            else:
                self._size += 1
                self.give_back(dialing.result())
            self._changed.notify_all()
