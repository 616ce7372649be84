"""One open store's dealings with its server. Each method blocks, makes one attempt, and ends by its deadline."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import psycopg
from psycopg import errors

from foldline.kernel.stores.base import Append, StoreError

from . import opening, signals, statements
from .address import Address, is_full, reason
from .attempts import SILENCE, Attempt, Setback, Signal
from .connections import TICK_SECONDS, Connection, Connections, Late, Link, in_background, promised
from .ownership import Ownership
from .pool import Pool

T = TypeVar("T")

_ANSWER_SECONDS = 2.0  # A statement that is sent just before its deadline still has this long.
_BYTES_A_SECOND = 1_000_000  # A large append has longer, as if the network were this slow.
_LISTENER_SECONDS = 2.0  # How long opening waits to be listening. A full server must not keep the store from opening.
_UPKEEP_SECONDS = 25.0  # For the statements that open a store and keep its locks, which have no caller's deadline.
_UNHURRIED_SECONDS = 0.5  # Between attempts to connect again, when no lock and no caller is waiting for one.
_GONE_SECONDS = 60.0  # How long a worker that has had its time to come back is not waited for again.

_BLOCKED = "another client holds a lock on its tables (see pg_stat_activity)"


class Server:
    """Locks, commits and signals use the main connection, which `ownership` keeps. All else uses the pool.

    Attributes:
        writable: Whether the store can be written to. If not, `open(primary=True)` tries to make it so.
    """

    def __init__(self, address: Address, deliver: Callable[[bytes], None]) -> None:
        self._name = address.name
        self._deliver = deliver
        self._connections = Connections(address)
        self._pool = Pool(self._connections)
        # The pool's connections may be dead too, or lead to an old primary, or fill the last slots that the server has.
        self.ownership = Ownership(self._connections, on_loss=lambda: self._pool.shrink(0))
        self.writable = False
        self._found = opening.Found(0, "", writable=False)
        self._gone: dict[int, float] = {}  # Workers, and until when they count as gone.

    # Opening and closing

    def open(self, *, primary: bool = False) -> None:
        """Connect, and prepare the schema. Only a blocked schema is a `Setback`: a server that refuses is an error."""
        if self.writable:
            return
        connections = self._connections
        dialing = promised(lambda: self._prepared_link(primary))
        try:
            connections.wait_for(dialing, float("inf"))  # Each of its steps has a limit of its own.
            link = dialing.result()
            connections.writable = self._found.writable
            self.ownership.adopt(link, time.monotonic() + _UPKEEP_SECONDS)
        except (errors.LockNotAvailable, errors.DeadlockDetected) as error:
            raise Setback(_BLOCKED, blocked=True) from error
        except Late:
            connections.abandon(dialing)
            raise Setback(SILENCE) from None
        if connections.writable:
            self.writable = True
            in_background("foldline-keeper", self._keep_connected)
            listener = signals.Listener(connections, self.ownership, self._found.signal_secret, self._deliver)
            listener.tried.wait(_LISTENER_SECONDS)

    def _prepared_link(self, primary: bool) -> Link:
        connections = self._connections
        link = connections.connect(primary=primary)
        try:
            opening.refuse_transaction_pooling(connections, link)
            connections.configure(link).answer_by = time.monotonic() + _UPKEEP_SECONDS
            self._found = opening.prepare(link, self._name)
        except BaseException as error:
            connections.discard(link)
            if link.timed_out:
                raise StoreError(f"The store {self._name} is unreachable: {SILENCE}.") from error
            raise
        link.answer_by = None
        return link

    def begin_closing(self) -> None:
        """Make every attempt that waits for a connection give up. It does not block."""
        self._connections.closing.set()

    def close(self) -> None:
        self.ownership.close()
        self._pool.shrink(0)

    def cut(self) -> None:
        """Make every attempt that waits for an answer give up. It does not block."""
        self._connections.cut_all()

    # Attempts

    def pooled(self, attempt: Attempt, work: Callable[[Connection], T]) -> T:
        """Call `work` with a connection from the pool, or with the main one if the pool cannot get any.

        A lost main connection is made again first, so that the locks are retaken before anything else is done.
        """
        try:
            link = self._pool.take(attempt.deadline) if self.ownership.connected else None
        except Late:
            raise Setback(SILENCE) from None
        if link is None:
            return self._on_main(attempt, work)
        try:
            return _run(link, attempt, work)
        finally:
            self._pool.give_back(link)

    def _on_main(self, attempt: Attempt, work: Callable[[Connection], T]) -> T:
        try:
            link = self.ownership.take(attempt.deadline)
        except Late:
            raise Setback(SILENCE) from None
        except (psycopg.Error, OSError) as error:
            if is_full(error):
                self._connections.generation += 1  # The listener gives up its connection, to make room for this one.
            raise Setback(reason(error), full=is_full(error)) from error
        try:
            return _run(link, attempt, work)
        finally:
            self.ownership.give_back(link)

    # The writer's thread calls these with all the items that are waiting.

    def append(self, items: list[tuple[Attempt, Append]]) -> list[bool]:
        """Commit the appends together, and say which found the head that they expected."""
        size = sum(sum(len(row.body) for row in one.rows) + sum(len(b.data) for b in one.blobs) for _, one in items)
        attempt = Attempt(min(attempt.deadline for attempt, _ in items), size / _BYTES_A_SECOND)
        return self._on_main(attempt, lambda db: self.append_with(db, items))

    def append_with(self, db: Connection, items: Sequence[tuple[Attempt, Append]]) -> list[bool]:
        arguments = statements.append_arguments(self.ownership.worker, [one for _, one in items])
        return [
            made or (attempt.unsure and statements.has(db, one.session_id, statements.new_head(one)))
            for (attempt, one), (made,) in zip(items, db.execute(statements.APPEND, arguments).fetchall(), strict=True)
        ]

    def lock(self, items: list[tuple[Attempt, str, int | None]]) -> list[tuple[bool, int | None]]:
        """Lock the sessions that are still wanted. For each, say if it is held, or else which worker to wait for.

        Each item names the worker that its caller has waited for already, if any.
        """
        ownership, names = self.ownership, [name for _, name, _ in items]
        awaited = {name: worker for _, name, worker in items}

        def work(db: Connection) -> list[tuple[bool, int | None]]:
            doubtful = ownership.lock(db, names, lambda name, worker: worker == awaited[name] or self.is_gone(worker))
            return [(name in ownership.held, doubtful.get(name)) for name in names]

        return self._on_main(Attempt(min(attempt.deadline for attempt, _, _ in items)), work)

    def unlock(self, names: list[str]) -> list[None]:
        """Unlock the sessions that are still not wanted. It never fails, and never waits for a new connection."""
        self.ownership.unlock(names, _UPKEEP_SECONDS)
        return [None] * len(names)

    def send(self, items: list[Signal]) -> list[None]:
        """Send the signals that are still fresh, if the server can be reached."""
        fresh = [signal for signal in items if signal.deadline > time.monotonic()]
        channels: list[str] = []
        pieces: list[str] = []
        for number, signal in enumerate(fresh):
            pieces += signals.pieces(self.ownership.address, number, signal.message)
            channels += [signals.channel(self._found.signal_secret, signal.to)] * (len(pieces) - len(channels))
        if fresh:
            with suppress(Setback, psycopg.Error):
                self._notice_drop()  # Beforehand, because a signal is never sent twice.
                attempt = Attempt(fresh[-1].deadline, _UPKEEP_SECONDS)
                self._on_main(attempt, lambda db: db.execute(statements.NOTIFY, (channels, pieces)))
        return [None] * len(items)

    # Other workers, and this one's locks

    def is_gone(self, worker: int) -> bool:
        """Whether there is no use in waiting for this worker to retake a lock."""
        return worker == self.ownership.worker or self._gone.get(worker, 0.0) > time.monotonic()

    def give_up_on(self, workers: set[int]) -> None:
        """Do not wait for these workers again for a while, so that a dead one's many sessions cost one wait in all."""
        now = time.monotonic()
        known = {worker: until for worker, until in self._gone.items() if until > now}
        self._gone = known | dict.fromkeys(workers, now + _GONE_SECONDS)

    def _keep_connected(self) -> None:
        """Connect again and retake the locks at once, even if the event loop has nothing to write, or is blocked."""
        ownership, pause = self.ownership, TICK_SECONDS
        while not self._connections.closing.wait(pause):
            self._pool.shrink()
            self._notice_drop()
            if ownership.has_lost_locks or not ownership.connected:
                with suppress(Setback, psycopg.Error):
                    self._on_main(Attempt(time.monotonic() + _UPKEEP_SECONDS), ownership.retake)
            pause = TICK_SECONDS if ownership.connected or ownership.has_lost_locks else _UNHURRIED_SECONDS

    def _notice_drop(self) -> None:
        """Find out if the main connection ended while it was idle."""
        if self.ownership.needs_check():
            with suppress(Setback, psycopg.Error):
                self._on_main(Attempt(time.monotonic() + _UPKEEP_SECONDS), self.ownership.check)


def _run(link: Link, attempt: Attempt, work: Callable[[Connection], T]) -> T:
    """Call `work`, and raise `Setback` for a failure that may pass."""
    if time.monotonic() > attempt.deadline:
        raise Setback(SILENCE)
    link.answer_by = attempt.deadline + attempt.extra_seconds + _ANSWER_SECONDS
    try:
        return work(link.db)
    except (errors.LockNotAvailable, errors.DeadlockDetected) as error:
        raise Setback(_BLOCKED, blocked=True) from error
    except errors.ReadOnlySqlTransaction as error:
        link.db.close()  # The server is no longer the primary, and a new connection will look for the one that is.
        raise Setback(reason(error)) from error
    except psycopg.Error as error:
        if link.db.closed:
            raise Setback(SILENCE if link.timed_out else reason(error), sent=True) from error
        raise
    finally:
        link.answer_by = None
