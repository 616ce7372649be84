"""What happens to a database when a store opens it: it is checked, and its schema is created or migrated."""

from __future__ import annotations

import secrets
import time
from contextlib import suppress
from typing import NamedTuple

from psycopg import errors

from foldline.kernel.stores.base import FORMAT, StoreError, check_format

from . import schema
from .connections import Connection, Connections, Link
from .migration import migrate

_MIGRATION_SECONDS = 3600.0  # Ours, or another worker's that we wait for.
_LOCK_MILLISECONDS = 2000  # Autovacuum gives way only to a statement that has waited for a second.
_PROBES = (0, 0, 1, 1, 0, 1) * 4  # No order in which a pooler hands out its connections keeps step with this one.

_MAY_WRITE = """SELECT has_table_privilege('foldline.sessions', 'INSERT')
                AND NOT current_setting('transaction_read_only')::boolean"""


class Found(NamedTuple):
    """What an opened database holds."""

    version: int
    signal_secret: str
    writable: bool  # It has today's format, and both the server and the role allow writing.


def refuse_transaction_pooling(connections: Connections, link: Link) -> None:
    """Raise `StoreError` unless `link` has one server process to itself. It sets nothing and locks nothing.

    A pooler in transaction mode lends a process for each statement. A lock or a LISTEN would stay with the process,
    where it would serve other clients and outlive the worker.
    """
    if _process(link.db) == link.db.info.backend_pid:
        return  # A pooler makes up the process id that it gives its clients, so there is none.
    other = connections.connect()
    try:
        dbs = link.db, other.db
        pairs = {(which, _process(dbs[which])) for which in _PROBES}
    except errors.OperationalError:
        if other.timed_out or link.timed_out:
            raise StoreError(
                f"The pooler at {connections.address.name} has no server connection free. Raise its pool size."
            ) from None
        raise
    finally:
        connections.discard(other)
    if len(pairs) > 2 or len({process for _, process in pairs}) < 2:
        raise StoreError(
            f"The store {connections.address.name} is behind a pooler in transaction mode, which cannot hold "
            "Foldline's locks or carry its signals. Use the server's direct URL, or a pooler in session mode. "
            "Hosted services call these the direct, unpooled or session connection string, usually on port 5432."
        )


def _process(db: Connection) -> int:
    [(process,)] = db.execute("SELECT pg_backend_pid()", prepare=False).fetchall()
    return int(process)


def prepare(link: Link, name: str) -> Found:
    """Bring the schema up to date, in one transaction. One of format 1 that cannot be changed is left as it is.

    If this raises, the caller must discard the link, which rolls everything back.
    """
    db = link.db
    found = _inspect(db, name)
    if found and (found.version == FORMAT or link.read_only):
        return found
    if link.read_only:
        raise StoreError(f"The store {name} is read-only, and holds no sessions. Connect to the primary server.")
    link.answer_by = time.monotonic() + _MIGRATION_SECONDS
    db.execute(
        f"""BEGIN; SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = '60s';
            SET LOCAL lock_timeout = 0; SELECT pg_advisory_xact_lock({schema.SCHEMA_LOCK});
            SET LOCAL lock_timeout = {_LOCK_MILLISECONDS}"""
    )
    found = _inspect(db, name)  # Another worker may have been first.
    if found is None:
        _create(db)
    elif found.version < FORMAT:
        with suppress(errors.InsufficientPrivilege):
            migrate(db)
            _stamp(db)
    db.execute("COMMIT")  # After an error, this rolls back.
    found = _inspect(db, name)
    assert found
    return found


def _inspect(db: Connection, name: str) -> Found | None:
    """`None` if there is no schema, or an empty one."""
    tables = db.execute(
        """SELECT relname::text FROM pg_namespace JOIN pg_class ON relnamespace = pg_namespace.oid
           WHERE nspname = 'foldline'""",
        prepare=False,
    ).fetchall()
    if not tables:
        return None
    if ("store_format",) not in tables:
        raise StoreError(f"The schema foldline in {name} is not a Foldline store. Choose another database.")
    version, *rest = db.execute("TABLE foldline.store_format", prepare=False).fetchall()[0]
    check_format(name, version)
    [(may_write,)] = db.execute(_MAY_WRITE).fetchall()
    return Found(version, rest[0] if rest else "", version == FORMAT and may_write)


def _create(db: Connection) -> None:
    # CREATE SCHEMA IF NOT EXISTS would need the right to create one, even if it exists.
    if not db.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'foldline'").fetchall():
        db.execute("CREATE SCHEMA foldline")
    db.execute(schema.LOG_TABLES + schema.DERIVED_TABLES + schema.FUNCTIONS)
    _stamp(db)


def _stamp(db: Connection) -> None:
    db.execute("UPDATE foldline.store_format SET version = %s, signal_secret = %s", (FORMAT, secrets.token_hex()))
