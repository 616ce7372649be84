"""Connections to PostgreSQL: how they are made and remade, and the one that holds a process's locks."""

from __future__ import annotations

import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg_pool import ConnectionPool, PoolTimeout

from foldline.kernel.stores.base import Append, Head, StoreError, check_format
from foldline.kernel.stores.sqlite.ownership import lock_key
from foldline.kernel.stores.worker import Unavailable

from . import tables

T = TypeVar("T")
Connection = psycopg.Connection[tuple[Any, ...]]

POOL_SIZE = 4
RECONNECT_SECONDS = 30.0

# Either end gives up on a silent peer after 25 s. That is what frees the sessions of a host that has died.
_CLIENT_DEFAULTS: dict[str, Any] = {
    "application_name": "foldline",
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
}
_SERVER_SETTINGS = """
SELECT set_config(name, value, false) FROM pg_settings JOIN (VALUES
    ('tcp_keepalives_idle', '10'), ('tcp_keepalives_interval', '5'), ('tcp_keepalives_count', '3'),
    ('tcp_user_timeout', '25000'), ('idle_session_timeout', '0'),
    ('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on')),
    ('default_transaction_isolation', 'read committed'),
    -- Each statement has an index made for it. A plan made on old statistics would scan or sort a whole log instead.
    ('enable_seqscan', 'off'), ('enable_sort', 'off'), ('jit', 'off')
) AS ours (name, value) USING (name)
"""


class Address:
    """A server's URL. Its `name` is fit to show."""

    def __init__(self, url: str) -> None:
        given: dict[str, Any] | None = None
        with suppress(psycopg.Error, UnicodeError):  # Their messages quote the URL.
            given = conninfo_to_dict(url)
        # An unescaped @ or / in a password puts the rest of it in fields that errors show.
        if given is None or re.match(r"[^/]*//([^/?]*@[^/?]*@|[^/?]*/[^?]*@)", url):
            raise StoreError(
                "The PostgreSQL URL is malformed. Write postgresql://user:password@host:port/database, "
                "with any @, / or % in a part percent-encoded."
            )
        place = ":".join(given[part] for part in ("host", "port") if part in given)
        self.name = f"postgresql://{place}/{given.get('dbname', '')}"
        self.conninfo = make_conninfo(**_CLIENT_DEFAULTS | given | {"client_encoding": "utf8"})

    def explain(self, error: Exception) -> StoreError:
        advice: dict[type, str] = {
            errors.DiskFull: " Nothing was written. Free some space and try again.",
            errors.OutOfMemory: " If many turns run at once, raise the server's max_locks_per_transaction.",
            errors.InsufficientPrivilege: " The role must own the schema foldline, or be allowed to create it.",
        }
        return StoreError(f"The store {self.name} failed: {_first_line(error)}.{advice.get(type(error), '')}")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]  # The later lines can quote a row.


def _configure(db: Connection) -> None:
    db.execute(_SERVER_SETTINGS)


class Server:
    """One open store's connections. Every method blocks.

    Locks and appends share one connection, which only the writer's thread uses. All else goes through the pool.
    """

    def __init__(self, address: Address) -> None:
        self._address = address
        self.wanted: set[str] = set()  # The event loop says which sessions to own, and `settle` makes it so.
        self._held: set[str] = set()
        self._db: Connection | None = None
        self._down_since: float | None = None
        self.closing = threading.Event()
        # The pool's own retries back off for minutes, so it is made to give up early and is asked again.
        self._pool = ConnectionPool(
            address.conninfo,
            kwargs={"autocommit": True},
            configure=_configure,
            open=False,
            min_size=0,
            max_size=POOL_SIZE,
            num_workers=1,
            timeout=1,
            reconnect_timeout=1,
        )
        _servers.add(self)

    def open(self) -> None:
        with self._own_connection() as db, db.transaction():
            if db.execute("SHOW transaction_read_only").fetchall() == [("on",)]:
                raise StoreError(f"The store {self._address.name} is read-only. Connect to the primary server.")
            db.execute(f"SELECT pg_advisory_xact_lock({tables.SCHEMA_LOCK})")
            found = db.execute(
                """SELECT relname::text FROM pg_namespace LEFT JOIN pg_class ON relnamespace = pg_namespace.oid
                   WHERE nspname = 'foldline'"""
            ).fetchall()
            if ("store_format",) in found:
                check_format(self._address.name, db.execute("TABLE foldline.store_format").fetchall()[0][0])
            elif any(name for (name,) in found):
                raise StoreError(
                    f"The schema foldline in {self._address.name} is not a Foldline store. Choose another database."
                )
            else:
                db.execute(tables.SCHEMA if found else "CREATE SCHEMA foldline;" + tables.SCHEMA)
        self._pool.open()

    def close(self) -> None:
        if self._db:
            with suppress(psycopg.Error):  # Closing frees the locks too, but only some time after it returns.
                self._db.execute("SELECT pg_advisory_unlock_all()")
            self._db.close()
        self._pool.close()

    @contextmanager
    def _own_connection(self) -> Iterator[Connection]:
        if self._db is None or self._db.closed:
            self._db = psycopg.connect(self._address.conninfo, autocommit=True)
            try:
                _configure(self._db)
                # The locks went with the old connection. Where another worker was quicker, the head fences us out.
                self._held &= self.wanted
                self._lock(self._db, dict.fromkeys(self._held, True))
            except psycopg.Error:
                self._db.close()
                raise
        yield self._db

    def _persist(
        self, connection: Callable[[], AbstractContextManager[Connection]], work: Callable[[Connection, bool], T]
    ) -> T:
        """Call `work` until the server answers, telling it whether an earlier call may have committed."""
        started, unsure = time.monotonic(), False
        while True:
            db = None
            try:
                with connection() as db:
                    self._down_since = None
                    return work(db, unsure)
            except psycopg.Error as error:
                if db is None:  # Callers who queue behind an outage share one wait.
                    started = self._down_since = min(started, self._down_since or started)
                unsure = unsure or bool(db and db.closed)
                passing = db is None or db.closed or isinstance(error, errors.DeadlockDetected)
                if not (passing or unsure):
                    raise
                if not passing or time.monotonic() > started + RECONNECT_SECONDS or self.closing.wait(0.05):
                    cause = "no connection" if isinstance(error, PoolTimeout) else _first_line(error)
                    doubt = " A write that was under way may have been made, so read before repeating it." * unsure
                    raise Unavailable(f"The store {self._address.name} is unreachable: {cause}.{doubt}") from error

    def _lock(self, db: Connection, changes: dict[str, bool]) -> None:
        if changes:
            held = db.execute(tables.LOCK, ([lock_key(name) for name in changes], list(changes.values()))).fetchall()
            self._held.difference_update(changes)
            self._held.update(name for name, (got,) in zip(changes, held, strict=True) if got and changes[name])

    def settle(self, session_ids: list[str]) -> list[bool]:
        """Lock those of these sessions that are wanted, unlock the others, and say which are held."""
        wanted = {name: name in self.wanted for name in session_ids}

        def work(db: Connection, unsure: bool) -> None:
            changes = {name: want for name, want in wanted.items() if want != (name in self._held)}
            try:
                self._lock(db, changes)
            except psycopg.Error:
                if not db.closed:  # A statement that fails keeps the locks that it has taken so far.
                    self._lock(db, dict.fromkeys(changes, False))
                raise

        if any(wanted.values()):
            self._persist(self._own_connection, work)
        elif self._db:
            with suppress(psycopg.Error):  # A lost connection has no locks, so releasing never waits for a new one.
                work(self._db, False)
            self._held.difference_update(wanted)
        return [name in self._held for name in session_ids]

    def append(self, appends: list[Append]) -> list[bool]:
        def work(db: Connection, unsure: bool) -> list[bool]:
            made = db.execute(tables.APPEND, tables.append_arguments(appends)).fetchall()
            return [
                new or (unsure and _has(db, one.session_id, Head(one.rows[-1].seq, one.rows[-1].digest)))
                for one, (new,) in zip(appends, made, strict=True)
            ]

        return self._persist(self._own_connection, work)

    def fork(self, session_id: str, new_id: str, through: Head) -> bool:
        def work(db: Connection, unsure: bool) -> bool:
            [(new,)] = db.execute(tables.FORK, (session_id, new_id, through.count, through.digest)).fetchall()
            return bool(new) or (unsure and _has(db, new_id, through))

        return self._persist(self._pool.connection, work)

    def query(self, statement: str, *arguments: object) -> list[tuple[Any, ...]]:
        """Run a statement that is safe to repeat."""
        return self._persist(
            self._pool.connection, lambda db, _: db.execute(statement, arguments, binary=True).fetchall()
        )

    def index(self, session_id: str, after: int, through: Head, terms: Sequence[tuple[int, Sequence[str]]]) -> None:
        seqs = [seq for seq, some in terms if some]
        hashes = [tables.term_array(session_id, some) for _, some in terms if some]
        self.query(tables.INDEX, session_id, after, through.count, through.digest, seqs, hashes)

    def disown_socket(self) -> None:
        if self._db and not self._db.closed:
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), self._db.fileno(), inheritable=False)


def _has(db: Connection, session_id: str, head: Head) -> bool:
    return [row[1] for row in db.execute(tables.READ, (session_id, head.count, head.count))] == [head.digest]


def _after_fork() -> None:
    """A child that kept the connection open would keep its dead parent's sessions."""
    for server in _servers:
        server.disown_socket()


_servers: weakref.WeakSet[Server] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
