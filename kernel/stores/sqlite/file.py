"""The SQLite database as a file: its schema, how it is opened and scrubbed, and what its errors mean."""

from __future__ import annotations

import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from foldline.kernel.stores.base import FORMAT, StoreError, check_format
from foldline.kernel.stores.worker import Unavailable

from .ownership import create_private

APPLICATION_ID = int.from_bytes(b"Fold")
BUSY_SECONDS = 30
SCRUB_SECONDS = 5
REWRITE_BYTES = 16_000_000

_SCHEMA = (
    """CREATE TABLE sessions (
        key INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        events INTEGER NOT NULL,
        digest BLOB NOT NULL,
        updated_at REAL NOT NULL,
        indexed INTEGER NOT NULL DEFAULT 0,
        salt BLOB NOT NULL DEFAULT (randomblob(16))
    )""",
    # `place` is the session's key << 32 | seq, so a log is one range of the table and needs no index.
    "CREATE TABLE events (place INTEGER PRIMARY KEY, label TEXT, digest BLOB, body BLOB)",
    "CREATE INDEX events_by_label ON events (label) WHERE label IS NOT NULL",
    "CREATE TABLE blobs (sha256 TEXT PRIMARY KEY, data BLOB)",
    "CREATE TABLE blob_uses (place INTEGER, sha256 TEXT, PRIMARY KEY (place, sha256)) WITHOUT ROWID",
    "CREATE INDEX blob_uses_by_hash ON blob_uses (sha256)",
    "CREATE VIRTUAL TABLE search USING fts5(terms, content='', detail=none, columnsize=0, tokenize=ascii)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)


def connect(path: Path | None) -> sqlite3.Connection:
    """Open the store at `path`, or in memory, and create it if need be. Anything else there is left as it is."""
    if path:
        create_private(path)
        if not path.is_file():
            raise StoreError(f"The store {path} is not a file. Give the path of a file, such as sessions.db.")
        if path.stat().st_size == 1:  # SQLite would take it for an empty file, and overwrite it.
            raise StoreError(f"{path} is not a Foldline store. Choose another path.")
        if not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
            raise PermissionError("Permission denied")
    db = sqlite3.connect(path or ":memory:", timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        db.text_factory = lambda text: text.decode(errors="replace")  # Damage is for the hash chain to name.
        _patiently(lambda: _prepare(db, path), BUSY_SECONDS)
    except BaseException:
        db.close()
        raise
    return db


def _prepare(db: sqlite3.Connection, path: Path | None) -> None:
    db.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON")
    if _is_blank(db, path):
        if path and path.stat().st_uid == os.geteuid():
            path.chmod(0o600)  # It may have been made by `touch`. SQLite gives its side files the same mode.
        with transaction(db):
            if _is_blank(db, path):
                for statement in _SCHEMA:
                    db.execute(statement)
    db.executescript(f"PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = {16 << 20}")


def _is_blank(db: sqlite3.Connection, path: Path | None) -> bool:
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application == APPLICATION_ID:
        check_format(str(path), version)
        return False
    if application or version or tables:
        raise StoreError(f"{path} is another program's database, not a Foldline store. Choose another path.")
    return True


def check_sessions(db: sqlite3.Connection, path: Path) -> None:
    """No hash chain covers the list of sessions, and one that had dropped out of it would quietly start afresh."""
    if db.execute("PRAGMA integrity_check(sessions)").fetchall() != [("ok",)]:
        raise StoreError(f"The list of sessions in the store {path} is damaged. Restore it from a backup.")


@contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


def scrub(db: sqlite3.Connection) -> None:
    """Remove from the files what has been deleted from the tables."""

    def truncate() -> None:
        if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            raise BlockingIOError("another program is reading the store")

    db.execute(f"PRAGMA busy_timeout = {SCRUB_SECONDS * 1000}")
    try:
        # `secure_delete` zeroes a row, but not the stray copies that page splits have left in other pages' free
        # space. Only a rewrite removes those, and no session can commit during one.
        (size,) = db.execute(
            "SELECT (page_count - freelist_count) * page_size"
            " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        ).fetchone()
        if size <= REWRITE_BYTES:
            db.executescript("INSERT INTO search (search) VALUES ('optimize'); VACUUM")
        _patiently(truncate, SCRUB_SECONDS)
    except (sqlite3.OperationalError, BlockingIOError) as error:
        raise StoreError(
            f"The session is deleted, but its bytes are still in the store's files ({error}). Delete it again later."
        ) from error
    finally:
        db.execute(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000}")


def _patiently(work: Callable[[], None], seconds: float) -> None:
    """SQLite's own timeout does not cover a change of journal mode, or another process's checkpoint."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return work()
        except (sqlite3.OperationalError, BlockingIOError) as error:
            busy = isinstance(error, BlockingIOError) or _code(error) == sqlite3.SQLITE_BUSY
            if not busy or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def explain(name: str, error: Exception) -> StoreError:
    code = _code(error)
    if code == sqlite3.SQLITE_BUSY:
        return Unavailable(f"Another process has kept the store {name} locked for {BUSY_SECONDS} s. End or resume it.")
    if code == sqlite3.SQLITE_NOTADB:
        return StoreError(f"{name} is not a Foldline store, nor any SQLite database. Choose another path.")
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return StoreError(f"The folder of the store {name} does not exist. Create it, or choose another path.")
    if code == sqlite3.SQLITE_READONLY or isinstance(error, PermissionError):
        return StoreError(f"The store {name} or its folder is read-only. Allow writing to both, or use a copy.")
    advice = {
        sqlite3.SQLITE_FULL: " Nothing was written. Free some space and try again.",
        sqlite3.SQLITE_IOERR: " Check the disk, its free space and any quota, and try again.",
        sqlite3.SQLITE_CORRUPT: " It is damaged: restore it from a backup.",
    }
    return StoreError(f"The store {name} failed: {error}.{advice.get(code, '')}")
