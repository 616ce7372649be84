"""The tables of a SQLite store, and how those of format 1 become them. docs/stored-format.md describes both."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from sqlite3 import Connection
from typing import NamedTuple

from foldline.kernel.stores import migration
from foldline.kernel.stores.base import FORMAT, StoreError, check_format

from .errors import code_of

APPLICATION_ID = int.from_bytes(b"Fold")
MAX_SEQ = (1 << 32) - 1  # An event's `place` is its session's key << 32 | its seq.
EVERY_SESSION = 0  # The tag under which `listing` has all sessions.

_NEW_COLUMNS = (
    "status TEXT NOT NULL DEFAULT ''",
    "parent TEXT NOT NULL DEFAULT ''",
    "inherited INTEGER NOT NULL DEFAULT 0",
    "family INTEGER",  # For a fork or a session that has been forked: the key of the first of them all.
)

# The release that wrote format 1 names `updated_at` in each append and fork, and the table `search` in each delete
# and index write. Neither name exists now, so a worker of that release that still has the store open cannot write.
_SESSIONS = f"""sessions (
    key INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    events INTEGER NOT NULL,
    digest BLOB NOT NULL,
    changed_at REAL NOT NULL,
    {", ".join(_NEW_COLUMNS)}
)"""

_LOGS = (
    # With `place` as the key, a log is one range of the table and needs no index.
    "CREATE TABLE events (place INTEGER PRIMARY KEY, label TEXT, digest BLOB, body BLOB)",
    "CREATE INDEX events_by_label ON events (label) WHERE label IS NOT NULL",
    "CREATE TABLE blobs (sha256 TEXT PRIMARY KEY, data BLOB)",
    "CREATE TABLE blob_uses (place INTEGER, sha256 TEXT, PRIMARY KEY (place, sha256)) WITHOUT ROWID",
    "CREATE INDEX blob_uses_by_hash ON blob_uses (sha256)",
)

_INDEX_PAGES = "index_pages (session INTEGER, key INTEGER, data BLOB, PRIMARY KEY (session, key))"

# A `tag` is a hash of a key and its value. `listing` has a row for each session under each of its tags and under
# EVERY_SESSION, so the newest sessions for any tag and status are the end of one range.
_METADATA = "metadata (id TEXT, name TEXT, value TEXT, tag INTEGER, PRIMARY KEY (id, name)) WITHOUT ROWID"
_LISTING = """listing (
    tag INTEGER, subagent INTEGER, status TEXT, changed_at REAL, id TEXT,
    PRIMARY KEY (tag, subagent, status, changed_at, id)
) WITHOUT ROWID"""

_OLD_ENTRY = "subagent = (OLD.parent != '') AND status = OLD.status AND changed_at = OLD.changed_at AND id = OLD.id"
_LISTING_UPKEEP = (
    "CREATE INDEX metadata_by_tag ON metadata (tag, id)",
    f"""CREATE TRIGGER session_added AFTER INSERT ON sessions BEGIN
        INSERT INTO listing VALUES ({EVERY_SESSION}, NEW.parent != '', NEW.status, NEW.changed_at, NEW.id);
    END""",
    f"""CREATE TRIGGER session_changed AFTER UPDATE OF status, changed_at ON sessions BEGIN
        DELETE FROM listing WHERE tag = {EVERY_SESSION} AND {_OLD_ENTRY};
        INSERT INTO listing VALUES ({EVERY_SESSION}, NEW.parent != '', NEW.status, NEW.changed_at, NEW.id);
    END""",
    f"""CREATE TRIGGER tagged_session_changed AFTER UPDATE OF status, changed_at ON sessions
        WHEN EXISTS (SELECT 1 FROM metadata WHERE id = OLD.id) BEGIN
        UPDATE listing SET status = NEW.status, changed_at = NEW.changed_at
            WHERE tag IN (SELECT tag FROM metadata WHERE id = OLD.id) AND {_OLD_ENTRY};
    END""",
    f"""CREATE TRIGGER session_removed BEFORE DELETE ON sessions BEGIN
        DELETE FROM metadata WHERE id = OLD.id;
        DELETE FROM listing WHERE tag = {EVERY_SESSION} AND {_OLD_ENTRY};
    END""",
    """CREATE TRIGGER metadata_added AFTER INSERT ON metadata BEGIN
        INSERT INTO listing SELECT NEW.tag, parent != '', status, changed_at, id FROM sessions WHERE id = NEW.id;
    END""",
    """CREATE TRIGGER metadata_removed AFTER DELETE ON metadata BEGIN
        DELETE FROM listing WHERE (tag, subagent, status, changed_at, id) =
            (SELECT OLD.tag, parent != '', status, changed_at, id FROM sessions WHERE id = OLD.id);
    END""",
)

_NEW_TABLES = (_INDEX_PAGES, _METADATA, _LISTING)
_NEW_IN_FORMAT_2 = (
    *(f"CREATE TABLE {table}" for table in _NEW_TABLES),
    *_LISTING_UPKEEP,
    "CREATE INDEX sessions_by_family ON sessions (family) WHERE family IS NOT NULL",
    f"PRAGMA user_version = {FORMAT}",
)
_LIST_ALL = f"INSERT INTO listing SELECT {EVERY_SESSION}, parent != '', status, changed_at, id FROM sessions"


class ForeignDatabase(StoreError):
    """The file is a SQLite database, but not a store."""


@contextmanager
def transaction(db: Connection, kind: str = "IMMEDIATE") -> Iterator[None]:
    """Commit the block's statements together. With the kind `DEFERRED`, they only read, and see one snapshot."""
    db.execute(f"BEGIN {kind}")
    with db:
        yield


def as_bytes(column: str) -> str:
    """Whatever a damaged value has become, it is read as bytes, so that the hash chain can say where it is."""
    return f"coalesce(CAST({column} AS BLOB), x'')"


def format_of(db: Connection, name: object) -> int:
    """The store's format, or 0 if the database is empty. Raises if it is no store that this release can open."""
    [(application, version, tables)] = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchall()
    if application == APPLICATION_ID:
        check_format(str(name), version)
    elif application or version or tables:
        raise ForeignDatabase(f"{name} is another program's database, not a Foldline store. Choose another path.")
    return int(version)


def create(db: Connection) -> None:
    """Make an empty database a store, unless another process has just done so."""
    with transaction(db):
        if not db.execute("SELECT 1 FROM sqlite_master").fetchall():
            db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            for statement in (f"CREATE TABLE {_SESSIONS}", *_LOGS, *_NEW_IN_FORMAT_2):
                db.execute(statement)


def refresh(db: Connection) -> None:
    """Make the connection see tables that another process has migrated. Until it reads one, it keeps the old ones."""
    db.execute("SELECT count(*) FROM sqlite_master").fetchall()


def check_sessions(db: Connection, name: object) -> None:
    """No hash chain covers the list of sessions, and one that had dropped out of it would quietly start afresh."""
    if db.execute("PRAGMA main.integrity_check(sessions)").fetchall() != [("ok",)]:
        raise StoreError(f"The list of sessions in the store {name} is damaged. Restore it from a backup.")


# Format 1


class Findings(NamedTuple):
    """What format 2 records about one session of format 1."""

    status: str
    subagents: list[str]
    first_digest: bytes  # Sessions that have the same are taken for forks of each other.


# By a session's key and the digest of its head, so that findings are used only if the session has not changed since.
Survey = Mapping[tuple[int, bytes], Findings]


def _begins(prefix: bytes) -> str:
    return f"substr(CAST(body AS BLOB), 1, {len(prefix)}) = x'{prefix.hex()}'"


_BOUNDS_A_TURN = f"{_begins(migration.TURN_STARTED_PREFIX)} OR {_begins(migration.TURN_ENDED_PREFIX)}"


def survey(db: Connection, earlier: Survey) -> Survey:
    """Examine each session of format 1 that `earlier` does not cover. It only reads, so it holds up no writer."""
    sessions = db.execute(f"SELECT key, {as_bytes('digest')}, id FROM main.sessions").fetchall()
    return {(key, digest): earlier.get((key, digest)) or _examine(db, key, id) for key, digest, id in sessions}


def _examine(db: Connection, key: int, session_id: str) -> Findings:
    def select(column: str, condition: str, last: int = MAX_SEQ) -> Iterator[bytes]:
        query = f"""SELECT {as_bytes(column)} FROM events
                    WHERE place BETWEEN ? AND ? AND ({condition}) ORDER BY place DESC"""
        try:
            with closing(db.execute(query, (key << 32, key << 32 | last))) as rows:
                yield from (value for (value,) in rows)
        except sqlite3.DatabaseError as error:
            if code_of(error) != sqlite3.SQLITE_CORRUPT:  # One session's damaged page must not keep the rest shut.
                raise

    subagents = [migration.subagent_of(session_id, started) for started in select("body", "label = 'child'")]
    return Findings(
        migration.latest_status(select("body", _BOUNDS_A_TURN)),
        [subagent for subagent in subagents if subagent],
        b"".join(select("digest", "true", last=1)),
    )


def _record(db: Connection, found: Survey) -> None:
    statuses = [(findings.status, key) for (key, _), findings in found.items() if findings.status]
    db.executemany("UPDATE sessions SET status = ? WHERE key = ?", statuses)
    parents = [(key, subagent) for (key, _), findings in found.items() for subagent in findings.subagents]
    db.executemany("UPDATE sessions SET parent = (SELECT id FROM sessions WHERE key = ?) WHERE id = ?", parents)
    families: dict[bytes, list[int]] = {}
    for (key, _), findings in found.items():
        families.setdefault(findings.first_digest, []).append(key)
    members = [(min(keys), keys) for digest, keys in families.items() if digest and len(keys) > 1]
    db.executemany("UPDATE sessions SET family = ? WHERE key = ?", [(f, key) for f, keys in members for key in keys])


def migrate(db: Connection, earlier: Survey) -> None:
    """Turn format 1 into format 2 in one transaction, unless another process has just done so."""
    with transaction(db):
        if db.execute("PRAGMA user_version").fetchall() != [(1,)]:
            return
        found = survey(db, earlier)
        for statement in (
            "DROP TABLE search",
            "ALTER TABLE sessions DROP COLUMN indexed",
            "ALTER TABLE sessions DROP COLUMN salt",
            "ALTER TABLE sessions RENAME COLUMN updated_at TO changed_at",
            *(f"ALTER TABLE sessions ADD COLUMN {column}" for column in _NEW_COLUMNS),
        ):
            db.execute(statement)
        _record(db, found)
        for statement in (*_NEW_IN_FORMAT_2, _LIST_ALL):
            db.execute(statement)


def overlay(db: Connection, version: int) -> None:
    """Make up in memory for what cannot be written to a read-only store: a search index, and a migration.

    A temporary table hides the stored one that has its name, so the usual statements work unchanged.
    """
    if version == FORMAT:
        db.execute(f"CREATE TEMP TABLE {_INDEX_PAGES}")
        return
    for table in (_SESSIONS, *_NEW_TABLES):
        db.execute(f"CREATE TEMP TABLE {table}")
    columns = "key, id, events, digest"
    db.execute(f"INSERT INTO temp.sessions ({columns}, changed_at) SELECT {columns}, updated_at FROM main.sessions")
    _record(db, survey(db, {}))
    db.execute(_LIST_ALL)
