"""Makes a store's connections, cuts any that stays silent, and keeps them all out of forked children."""

from __future__ import annotations

import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

import psycopg

from .address import Address

Connection = psycopg.Connection[tuple[Any, ...]]

TICK_SECONDS = 0.05  # How often a waiting thread looks at the time, and at whether the store is closing.
_WATCH_SECONDS = 0.25  # How often the watchdog looks for connections whose answer is overdue.
_GREETING_SECONDS = 10.0  # For a connection's first answer. A pooler that is full accepts it, and then says nothing.

_SETTINGS = """
SELECT set_config(name, value, false) FROM pg_settings JOIN (VALUES
    -- The server gives up on a host that has died after 25 s, which frees that host's sessions.
    ('tcp_keepalives_idle', '10'), ('tcp_keepalives_interval', '5'), ('tcp_keepalives_count', '3'),
    ('tcp_user_timeout', '25000'), ('idle_session_timeout', '0'),
    ('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on')),
    ('default_transaction_isolation', 'read committed'),
    -- A statement that is blocked fails and is tried again, so it neither keeps a connection nor outlives its caller.
    ('lock_timeout', '500'),
    -- Each statement has an index made for it. A plan made on old statistics would scan or sort a whole log instead,
    -- and a plan made afresh for each call would cost more than the call.
    ('enable_seqscan', 'off'), ('enable_sort', 'off'), ('jit', 'off'),
    ('plan_cache_mode', 'force_generic_plan')
) AS ours (name, value) USING (name)
"""
_ABOUT = "SELECT pg_postmaster_start_time()::text, current_setting('transaction_read_only')::boolean"


class Late(Exception):
    """The deadline passed, or the store began to close, before a connection was free. Nothing was sent."""


class Link:
    """One connection. One thread at a time uses `db`, but any thread may `cut` it.

    Attributes:
        answer_by: While a statement runs, the `time.monotonic()` at which to cut the connection.
        timed_out: It was cut for that reason.
        server: Tells one run of one server from any other.
        generation: See `Connections.generation`.
    """

    def __init__(self, db: Connection, generation: int) -> None:
        self.db = db
        self.generation = generation
        self.answer_by: float | None = None
        self.timed_out = False
        self.server = ""
        self.read_only = False
        # libpq closes its descriptor whenever it sees fit, and the number might then come to mean another file.
        self._socket = socket.socket(fileno=os.dup(db.fileno()))
        self._guard = threading.Lock()

    def has_news(self) -> bool:
        """Whether an idle connection has something to read, which nearly always means that it has been dropped."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(0))

    def cut(self) -> None:
        """End the connection, so that the thread that waits on it gets an error."""
        with self._guard, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._guard:
            self.db.close()
            self._socket.close()

    def leave_to_parent(self) -> None:
        """In a forked child, let go of the socket without a word to the server."""
        self._socket.close()
        if not self.db.closed:
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), self.db.fileno(), inheritable=False)
            self.db.close()


class Connections:
    """All the connections of one open store.

    Attributes:
        closing: Set when the store begins to close.
        writable: The store has found a server that takes writes, and from now on accepts no other.
        generation: Goes up when the pool and the listener should give up their links, as when the primary has changed.
    """

    def __init__(self, address: Address) -> None:
        self.address = address
        self.closing = threading.Event()
        self.writable = False
        self.generation = 0
        self._links: set[Link] = set()
        self._closed = threading.Event()
        _open_stores.add(self)
        in_background("foldline-watchdog", self._cut_silent_links)

    def connect(self, *, primary: bool = False) -> Link:
        """A new connection, on which nothing has been set or run."""
        conninfo = self.address.primary if primary or self.writable else self.address.as_given
        while True:
            forks = _forks
            link = Link(psycopg.connect(conninfo, autocommit=True), self.generation)
            self._links.add(link)
            if forks == _forks and not self.closing.is_set():
                link.answer_by = time.monotonic() + _GREETING_SECONDS
                return link
            self.discard(link)  # A child that was forked meanwhile has the socket, and does not know it.
            if self.closing.is_set():
                raise Late

    def configure(self, link: Link) -> Link:
        """Make a new connection ready for use, or discard it and raise."""
        try:
            link.db.execute(_SETTINGS)
            [(link.server, link.read_only)] = link.db.execute(_ABOUT).fetchall()
        except BaseException:
            self.discard(link)
            raise
        link.answer_by = None
        return link

    def dial(self) -> Future[Link]:
        """Begin to make a connection that is ready for use.

        It has a thread of its own because looking up a name and connecting cannot be interrupted.
        """
        return promised(lambda: self.configure(self.connect()))

    def wait_for(self, dialing: Future[Link], deadline: float) -> None:
        """Return when `dialing` is done, or raise `Late`."""
        while not wait([dialing], TICK_SECONDS).done:
            self.check(deadline)

    def check(self, deadline: float) -> None:
        """Raise `Late` if there is no use in waiting any longer."""
        if time.monotonic() > deadline or self.closing.is_set():
            raise Late

    def discard(self, link: Link) -> None:
        link.close()
        self._links.discard(link)

    def abandon(self, dialing: Future[Link]) -> None:
        """Discard the link that `dialing` gives, whenever it does."""
        dialing.add_done_callback(lambda done: None if done.exception() else self.discard(done.result()))

    def cut_all(self) -> None:
        """The last step of closing. Each thread then discards the link that it was using."""
        self._closed.set()
        for link in self._links.copy():
            link.cut()

    def _cut_silent_links(self) -> None:
        while not self._closed.wait(_WATCH_SECONDS):
            now = time.monotonic()
            for link in self._links.copy():
                if now > (link.answer_by or now):
                    link.timed_out = True
                    link.cut()


def in_background(name: str, work: Callable[[], object]) -> None:
    """Run `work` in a thread that does not keep the process alive."""
    threading.Thread(target=work, name=name, daemon=True).start()


def promised(connect: Callable[[], Link]) -> Future[Link]:
    """Run `connect` in the background."""
    future: Future[Link] = Future()

    def run() -> None:
        try:
            future.set_result(connect())
        except Exception as error:
            future.set_exception(error)

    in_background("foldline-connect", run)
    return future


_open_stores: weakref.WeakSet[Connections] = weakref.WeakSet()
_forks = 0  # Changes on both sides of every fork.


def _count_fork() -> None:
    global _forks
    _forks += 1


def _leave_links_to_parent() -> None:
    """A child that kept a socket open would keep its dead parent's sessions locked."""
    for connections in _open_stores:
        while connections._links:
            connections._links.pop().leave_to_parent()


os.register_at_fork(before=_count_fork, after_in_parent=_count_fork, after_in_child=_leave_links_to_parent)
