"""A store's main connection, whose advisory locks say which sessions the store owns.

The locks end with the connection, which is how ownership dies with the process. So they also end when a living
process loses its connection. Then it connects again and retakes them, and other workers give it the time to do so
(see `GRACE_SECONDS` in `store`). If another is first all the same, the session's head fences the old owner out.
"""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress

import psycopg
from psycopg import errors

from foldline.kernel.stores.sqlite.ownership import lock_key

from . import statements
from .connections import TICK_SECONDS, Connection, Connections, Link

_CHECK_SECONDS = 2.0  # A server can stop being the primary, or stop answering, and leave the connection open.
_GOODBYE_SECONDS = 1.0  # For the statement that frees all the locks as the store closes.


class Ownership:
    """A thread must be between `take` and `give_back` to use the connection, as the methods that take `db` do.

    Attributes:
        worker: A number that stands for this open store. The connection holds an advisory lock on it.
        address: The same as text, at which signals reach the store.
        wanted: The sessions that the event loop says to own. `lock` and `unlock` make it so.
        held: Those that are locked.
    """

    def __init__(self, connections: Connections, on_loss: Callable[[], None]) -> None:
        self.worker = 1 << 62 | secrets.randbits(62)  # Above the keys of all sessions.
        self.address = f"{self.worker:x}"
        self.wanted: set[str] = set()
        self.held: set[str] = set()
        self._lost: set[str] = set()  # They were held by a connection that has gone, and are to be retaken.
        self._connections = connections
        self._on_loss = on_loss
        self._in_use = threading.Lock()
        self._link: Link | None = None
        self._server = ""
        self._dialing: Future[Link] | None = None
        self._dialed_at = 0.0
        self._used_at = time.monotonic()

    @property
    def connected(self) -> bool:
        return self._link is not None

    @property
    def has_lost_locks(self) -> bool:
        return bool(self._lost)

    def take(self, deadline: float) -> Link:
        """The connection, which is made again if need be. Raises `Late`, or the reason why it cannot be made."""
        self._wait_for_turn(deadline)
        try:
            return self._link or self._reconnect(deadline)
        except BaseException:
            self._in_use.release()
            raise

    def give_back(self, link: Link) -> None:
        if link.db.closed or link.timed_out:
            self._drop()
        self._used_at = time.monotonic()
        self._in_use.release()

    def adopt(self, link: Link, deadline: float) -> None:
        """Make `link` the main connection."""
        self._wait_for_turn(deadline)
        try:
            self._drop()
            self._install(link, deadline)
        finally:
            self._in_use.release()

    def needs_check(self) -> bool:
        """Whether the connection seems to have ended, or has long been idle. This never waits, and sends nothing."""
        if not self._in_use.acquire(blocking=False):
            return False
        try:
            return self._link is not None and (
                self._link.has_news() or time.monotonic() > self._used_at + _CHECK_SECONDS
            )
        finally:
            self._in_use.release()

    def check(self, db: Connection) -> None:
        """Close the connection if it no longer leads to a primary."""
        if db.execute("SHOW transaction_read_only").fetchall() == [("on",)]:
            db.close()

    def retake(self, db: Connection) -> None:
        """Lock those lost sessions that are free."""
        self._lost &= self.wanted
        if self._lost:
            self._lost -= self._lock(db, list(self._lost))

    def is_retaking(self, session_id: str) -> bool:
        return session_id in self._lost and session_id in self.wanted

    def lock(self, db: Connection, session_ids: Iterable[str], is_gone: Callable[[str, int], bool]) -> dict[str, int]:
        """Lock those of these sessions that are wanted and free.

        A free session with an unfinished turn is left free unless `is_gone` says so of the worker that ran the turn.
        The result gives that worker for each such session.
        """
        names = list(self.wanted.intersection(session_ids) - self.held)
        self._lost.difference_update(names)
        if not names:
            return {}
        try:
            found = db.execute(statements.LOCK_AND_FIND_WORKER, (list(map(lock_key, names)), names)).fetchall()
        except psycopg.Error as error:
            if not db.closed and not isinstance(error, errors.LockNotAvailable):  # That comes before the first lock.
                self._unlock(db, names)  # A statement that fails keeps the locks that it has taken so far.
            raise
        workers = {name: worker for name, (locked, worker) in zip(names, found, strict=True) if locked}
        self.held.update(workers)
        doubtful = {name: worker for name, worker in workers.items() if worker and not is_gone(name, worker)}
        self._unlock(db, list(doubtful))
        return doubtful

    def unlock(self, session_ids: Iterable[str], seconds: float) -> None:
        """Unlock those of these sessions that are not wanted, or end the connection if that takes over `seconds`."""
        names = set(session_ids) - self.wanted
        if self._link is None:  # Nothing is locked, and `retake` will pass over what is not wanted.
            return
        with self._in_use:
            self._lost -= names
            if link := self._link:
                link.answer_by = time.monotonic() + seconds
                try:
                    self._unlock(link.db, list(names & self.held))
                except psycopg.Error:
                    self._drop()
                link.answer_by = None

    def close(self) -> None:
        with self._in_use:
            if self._link:
                self._link.answer_by = time.monotonic() + _GOODBYE_SECONDS
                with suppress(psycopg.Error):  # Closing frees the locks too, but only some time after it returns.
                    self._link.db.execute("SELECT pg_advisory_unlock_all()")
            self._drop()
            if self._dialing:
                self._connections.abandon(self._dialing)

    def _lock(self, db: Connection, names: list[str]) -> set[str]:
        try:
            found = db.execute(statements.LOCK, [list(map(lock_key, names))]).fetchall()
        except psycopg.Error:
            db.close()  # Nothing says which of the locks it took.
            raise
        locked = {name for name, (got,) in zip(names, found, strict=True) if got}
        self.held |= locked
        return locked

    def _unlock(self, db: Connection, names: list[str]) -> None:
        if names:
            self.held.difference_update(names)
            try:
                db.execute(statements.UNLOCK, [list(map(lock_key, names))])
            except psycopg.Error:
                db.close()  # That frees them for certain.
                raise

    def _wait_for_turn(self, deadline: float) -> None:
        while not self._in_use.acquire(timeout=TICK_SECONDS):
            self._connections.check(deadline)

    def _reconnect(self, deadline: float) -> Link:
        # Callers share one attempt, and for a moment its failure, so that a crowd of them does not flood the server.
        failed = self._dialing and self._dialing.done() and self._dialing.exception()
        if self._dialing is None or (failed and time.monotonic() > self._dialed_at + TICK_SECONDS):
            self._connections.check(deadline)
            self._dialing, self._dialed_at = self._connections.dial(), time.monotonic()
        self._connections.wait_for(self._dialing, deadline)
        link = self._dialing.result()
        self._dialing = None
        self._install(link, deadline)
        return link

    def _install(self, link: Link, deadline: float) -> None:
        self._link, link.answer_by = link, deadline
        if link.server != self._server:
            self._server = link.server
            self._connections.generation += 1
        try:
            if not link.read_only:
                link.db.execute(statements.END_OLD_CONNECTION, [self.worker])
                link.db.execute("SELECT pg_advisory_lock(%s)", [self.worker])
                self.retake(link.db)
        except BaseException:
            self._drop()
            raise
        link.answer_by = None

    def _drop(self) -> None:
        if self._link:
            self._connections.discard(self._link)
            self._link = None
            self._lost |= self.held
            self.held.clear()
            self._on_loss()
