"""The SQLite store's statements. Each function blocks, and runs on the thread that has the connection."""

from __future__ import annotations

import hashlib
import sqlite3
import time
from collections.abc import Iterable, Sequence
from sqlite3 import Connection

from foldline.kernel.stores.base import EMPTY, Append, Head, Row, SessionInfo, fork_refused, head_moved

from .file import scrub, transaction

_SEQ = (1 << 32) - 1
_START = "(SELECT key << 32 FROM sessions WHERE id = ?1)"

# Python gives up the GIL several times in each statement, and must win it back from a busy event loop each time.
# With this trigger a commit is one statement, however many sessions it serves.
WRITER_SETUP = """
CREATE TEMP VIEW appending (id, previous, seq, label, digest, body, at) AS SELECT 0, 0, 0, 0, 0, 0, 0;
CREATE TEMP TRIGGER append INSTEAD OF INSERT ON appending BEGIN
    INSERT INTO sessions (id, events, digest, updated_at) SELECT NEW.id, 0, zeroblob(32), 0
        WHERE NEW.seq = 1 AND NOT EXISTS (SELECT 1 FROM sessions WHERE id = NEW.id);
    UPDATE sessions SET events = NEW.seq, digest = NEW.digest, updated_at = NEW.at
        WHERE id = NEW.id AND events = NEW.seq - 1 AND CAST(digest AS BLOB) = NEW.previous;
    SELECT RAISE(ABORT, 'head moved') WHERE changes() = 0;
    INSERT INTO events VALUES ((SELECT key << 32 | NEW.seq FROM sessions WHERE id = NEW.id),
                               NEW.label, NEW.digest, NEW.body);
END;
CREATE VIRTUAL TABLE temp.search_entries USING fts5vocab(main, search, instance);
"""
_APPEND = "INSERT INTO appending VALUES (?, ?, ?, ?, ?, ?, ?)"
_ONE_STATEMENT_ROWS = 256
_ONE_STATEMENT_BYTES = 256_000  # A cached statement keeps its last parameters.


def append(db: Connection, appends: list[Append]) -> list[None]:
    now, size = time.time(), 0
    values: list[tuple[object, ...]] = []
    for one in appends:
        previous = one.expected.digest
        for row in one.rows:
            values.append((one.session_id, previous, row.seq, row.label, row.digest, row.body, now))
            previous = row.digest
            size += len(row.body)
    blobs = [(one.session_id, blob) for one in appends for blob in one.blobs]
    try:
        if not blobs and 0 < len(values) <= _ONE_STATEMENT_ROWS and size <= _ONE_STATEMENT_BYTES:
            db.execute(_APPEND + ", (?, ?, ?, ?, ?, ?, ?)" * (len(values) - 1), [v for row in values for v in row])
        else:
            with transaction(db):
                db.executemany(_APPEND, values)
                for session_id, blob in blobs:
                    db.execute("INSERT OR IGNORE INTO blobs VALUES (?, ?)", (blob.sha256, blob.data))
                    db.execute(
                        f"INSERT OR IGNORE INTO blob_uses VALUES ({_START} + ?2, ?3)",
                        (session_id, blob.seq, blob.sha256),
                    )
    except sqlite3.IntegrityError as error:
        if error.sqlite_errorname == "SQLITE_CONSTRAINT_TRIGGER":
            raise head_moved(appends[0].session_id) from None  # The worker narrows a group down to the one at fault.
        raise
    return [None] * len(appends)


def _bytes(column: str) -> str:
    """Whatever a damaged value has become, it is read as bytes, so that the hash chain can say where it is."""
    return f"coalesce(CAST({column} AS BLOB), x'')"


def _seq(number: int) -> int:
    """Keep a caller's bound out of the next session's range."""
    return max(0, min(number, _SEQ))


def head(db: Connection, session_id: str) -> Head:
    query = f"SELECT CAST(events AS INTEGER), {_bytes('digest')} FROM sessions WHERE id = ?"
    return next((Head(*row) for row in db.execute(query, (session_id,)).fetchall()), EMPTY)


def read(db: Connection, session_id: str, first: int, last: int) -> list[Row]:
    query = f"""SELECT place & {_SEQ}, {_bytes("digest")}, {_bytes("body")}, CAST(label AS TEXT) FROM events
                WHERE place BETWEEN {_START} + ?2 AND {_START} + ?3 ORDER BY place"""
    return [Row(*row) for row in db.execute(query, (session_id, _seq(first), _seq(last)))]


def locate(db: Connection, session_id: str, label: str, last: int, limit: int) -> list[int]:
    query = f"""SELECT place & {_SEQ} FROM events INDEXED BY events_by_label
                WHERE label = ?2 AND place BETWEEN {_START} AND {_START} + ?3 ORDER BY place DESC LIMIT ?4"""
    return [seq for (seq,) in db.execute(query, (session_id, label, _seq(last), _seq(limit)))]


def read_blob(db: Connection, sha256: str) -> bytes | None:
    rows = db.execute(f"SELECT {_bytes('data')} FROM blobs WHERE sha256 = ?", (sha256,)).fetchall()
    return rows[0][0] if rows else None


def sessions(db: Connection, after: str, limit: int) -> list[SessionInfo]:
    query = "SELECT id, CAST(events AS INTEGER), updated_at FROM sessions WHERE id > ? ORDER BY id LIMIT ?"
    return [SessionInfo(*row) for row in db.execute(query, (after, _seq(limit)))]


def _passes_through(db: Connection, session_id: str, through: Head) -> bool:
    return [row.digest for row in read(db, session_id, through.count, through.count)] == [through.digest]


def fork(db: Connection, session_id: str, new_id: str, through: Head) -> None:
    with transaction(db):
        if head(db, new_id) != EMPTY or not _passes_through(db, session_id, through):
            raise fork_refused(session_id, new_id)
        key = db.execute(
            "INSERT INTO sessions (id, events, digest, updated_at) VALUES (?, ?, ?, ?)",
            (new_id, through.count, through.digest, time.time()),
        ).lastrowid
        for table, columns in ("events", "label, digest, body"), ("blob_uses", "sha256"):
            db.execute(
                f"""INSERT INTO {table} SELECT ?2 << 32 | (place & {_SEQ}), {columns} FROM {table}
                    WHERE place BETWEEN {_START} AND {_START} + ?3""",
                (session_id, key, through.count),
            )


def delete(db: Connection, session_id: str) -> None:
    with transaction(db):
        for (key,) in db.execute("DELETE FROM sessions WHERE id = ? RETURNING key", (session_id,)).fetchall():
            span = key << 32, key << 32 | _SEQ
            db.execute("DELETE FROM events WHERE place BETWEEN ? AND ?", span)
            db.execute(
                """DELETE FROM blobs WHERE sha256 IN (SELECT sha256 FROM blob_uses WHERE place BETWEEN ?1 AND ?2)
                   AND NOT EXISTS (SELECT 1 FROM blob_uses WHERE sha256 = blobs.sha256
                                   AND place NOT BETWEEN ?1 AND ?2)""",
                span,
            )
            db.execute("DELETE FROM blob_uses WHERE place BETWEEN ? AND ?", span)
            # An index that keeps no text forgets a row only when it is told the row's terms.
            db.execute(
                """INSERT INTO search (search, rowid, terms) SELECT 'delete', doc, group_concat(term, ' ')
                   FROM search_entries WHERE term >= ?1 AND term <= ?1 || 'z' GROUP BY doc""",
                (_prefix(key),),
            )
    scrub(db)


def _prefix(key: int) -> str:
    return f"{key:x}x"


def _tokens(db: Connection, session_id: str, terms: Iterable[str]) -> tuple[bytes, dict[str, str]]:
    """The session's salt, and what stands for each term in the index.

    No term is ever query syntax, and what FTS5 keeps until its next merge means nothing once the salt is deleted.
    """
    for key, salt in db.execute(f"SELECT key, {_bytes('salt')} FROM sessions WHERE id = ?", (session_id,)).fetchall():
        prefix = _prefix(key)
        return salt, {
            term: prefix + hashlib.blake2s(salt + term.encode(errors="replace"), digest_size=4).hexdigest()
            for term in terms
        }
    return b"", {}


def indexed(db: Connection, session_id: str) -> int:
    rows = db.execute("SELECT CAST(indexed AS INTEGER) FROM sessions WHERE id = ?", (session_id,)).fetchall()
    return rows[0][0] if rows else 0


def documents(
    db: Connection, session_id: str, terms: Sequence[tuple[int, Sequence[str]]]
) -> tuple[bytes, list[tuple[int, str]]]:
    """The half of indexing that only reads, so that commits need not wait for it."""
    salt, tokens = _tokens(db, session_id, {term for _, some in terms for term in some})
    return salt, [(seq, " ".join([tokens[term] for term in some])) for seq, some in terms if some and tokens]


def index(db: Connection, session_id: str, after: int, through: Head, salt: bytes, rows: list[tuple[int, str]]) -> None:
    with transaction(db):
        if _passes_through(db, session_id, through):
            advance = "UPDATE sessions SET indexed = ? WHERE id = ? AND indexed = ? AND salt = ? RETURNING key"
            for (key,) in db.execute(advance, (through.count, session_id, after, salt)).fetchall():
                entries = [(key << 32 | seq, text) for seq, text in rows]
                db.executemany("INSERT INTO search (rowid, terms) VALUES (?, ?)", entries)


def find(db: Connection, session_id: str, terms: Sequence[str], limit: int) -> list[int]:
    _, tokens = _tokens(db, session_id, terms)
    if not tokens:
        return []
    query = f"SELECT rowid & {_SEQ} FROM search WHERE search MATCH ? ORDER BY rowid DESC LIMIT ?"
    return [seq for (seq,) in db.execute(query, (" ".join(tokens.values()), _seq(limit)))]
