"""The statements for logs, blobs and the search index. Each function blocks, on the thread that has the connection."""

from __future__ import annotations

import json
import sqlite3
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import chain, starmap
from sqlite3 import Connection
from typing import Any

from foldline.kernel.stores.base import EMPTY, Append, Head, Rewrite, Row, fork_refused, head_moved

from .listing import put_metadata
from .schema import MAX_SEQ, as_bytes, transaction

_KEY = "(SELECT key FROM sessions WHERE id = ?1)"
_START = "(SELECT key << 32 FROM sessions WHERE id = ?1)"  # The place before the session's first event.

# Moving a session in the list writes more pages, so the appends in the middle of a turn do it only this often.
_RECENCY_SECONDS = 1

# Python gives up the GIL several times in each statement, and must win it back from a busy event loop each time.
# With this trigger a commit is one statement, however many sessions it serves. Only an append's last row has `at`.
WRITER_SETUP = f"""
CREATE TEMP VIEW appending (id, previous, seq, label, digest, body, parent, at, status)
    AS SELECT 0, 0, 0, 0, 0, 0, 0, 0, 0;
CREATE TEMP TRIGGER append INSTEAD OF INSERT ON appending BEGIN
    INSERT INTO sessions (id, events, digest, changed_at, parent) SELECT NEW.id, 0, zeroblob(32), 0, NEW.parent
        WHERE NEW.seq = 1 AND NOT EXISTS (SELECT 1 FROM sessions WHERE id = NEW.id);
    UPDATE sessions SET events = NEW.seq, digest = NEW.digest
        WHERE id = NEW.id AND events = NEW.seq - 1 AND CAST(digest AS BLOB) = NEW.previous;
    SELECT RAISE(ABORT, 'head moved') WHERE changes() = 0;
    INSERT INTO events VALUES ((SELECT key << 32 | NEW.seq FROM sessions WHERE id = NEW.id),
                               NEW.label, NEW.digest, NEW.body);
    UPDATE sessions SET changed_at = NEW.at, status = coalesce(NEW.status, status)
        WHERE NEW.at NOT NULL AND id = NEW.id
        AND (NEW.status NOT NULL OR status != 'running' OR abs(NEW.at - changed_at) >= {_RECENCY_SECONDS});
END;
"""
_ROW = "(?, ?, ?, ?, ?, ?, ?, ?, ?)"
_APPEND = f"INSERT INTO appending VALUES {_ROW}"
_ONE_STATEMENT_ROWS = 256  # A commit with more rows is a transaction of several statements.
_ROWS_AT_ONCE = 64  # In each statement of a long insert. This many ordinary messages fit the limit below.
_ONE_STATEMENT_BYTES = 256_000  # A cached statement keeps its last parameters in memory, so they must be small.


def append(db: Connection, appends: list[Append]) -> list[None]:
    now = time.time()
    sizes = [len(row.body) for one in appends for row in one.rows]
    is_small = len(sizes) <= _ONE_STATEMENT_ROWS and sum(sizes) <= _ONE_STATEMENT_BYTES
    try:
        if is_small and not any([one.blobs for one in appends]):  # noqa: C419
            values = [value for one in appends for at in range(len(one.rows)) for value in _appending(one, at, now)]
            db.execute(_APPEND + f", {_ROW}" * (len(sizes) - 1), values)
        else:
            with transaction(db):
                for one in appends:
                    _append_in_steps(db, one, now)
    except sqlite3.IntegrityError as error:
        if error.sqlite_errorname == "SQLITE_CONSTRAINT_TRIGGER":
            raise head_moved(appends[0].session_id) from None  # The worker narrows a group down to the one at fault.
        raise
    return [None] * len(appends)


def _appending(one: Append, at: int, now: float) -> tuple[object, ...]:
    """One of an append's rows, as the view `appending` takes it."""
    row, previous = one.rows[at], one.rows[at - 1] if at else one.expected
    time_if_last = now if at == len(one.rows) - 1 else None
    return (
        one.session_id,
        previous.digest,
        row.seq,
        row.label,
        row.digest,
        row.body,
        one.parent,
        time_if_last,
        one.status,
    )


def _append_in_steps(db: Connection, one: Append, now: float) -> None:
    """All other writers wait for a large import, so only its first and last rows go through the slower trigger."""
    db.execute(_APPEND, _appending(one, 0, now))
    if between := one.rows[1:-1]:
        move_head = "UPDATE sessions SET events = ?, digest = ? WHERE id = ? RETURNING key"
        [(key,)] = db.execute(move_head, (between[-1].seq, between[-1].digest, one.session_id)).fetchall()
        _put_rows(db, key, between)
    if len(one.rows) > 1:
        db.execute(_APPEND, _appending(one, len(one.rows) - 1, now))
    for blob in one.blobs:
        db.execute("INSERT OR IGNORE INTO blobs VALUES (?, ?)", (blob.sha256, blob.data))
        use = one.session_id, blob.seq, blob.sha256
        db.execute(f"INSERT OR IGNORE INTO blob_uses VALUES ({_START} + ?2, ?3)", use)


def _put_rows(db: Connection, key: int, rows: Sequence[Row], verb: str = "INSERT") -> None:
    _insert(db, f"{verb} INTO events", [(key << 32 | row.seq, row.label, row.digest, row.body) for row in rows])


def _insert(db: Connection, into: str, rows: Sequence[tuple[Any, ...]]) -> None:
    """Insert rows whose last value is their bulk, in few statements."""
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[start : start + _ROWS_AT_ONCE]
        marks = f"({', '.join('?' * len(some[0]))})"
        if len(some) == _ROWS_AT_ONCE and sum([len(row[-1]) for row in some]) <= _ONE_STATEMENT_BYTES:
            db.execute(f"{into} VALUES {', '.join([marks] * len(some))}", list(chain.from_iterable(some)))
        else:
            db.executemany(f"{into} VALUES {marks}", some)


def _bounded(number: int) -> int:
    """Keep a caller's bound out of the next session's range."""
    return max(0, min(number, MAX_SEQ))


def head(db: Connection, session_id: str) -> Head:
    query = f"SELECT CAST(events AS INTEGER), {as_bytes('digest')} FROM sessions WHERE id = ?"
    return next(starmap(Head, db.execute(query, (session_id,)).fetchall()), EMPTY)


def read(
    db: Connection, session_id: str, first: int, last: int, max_bytes: int | None = None, skip: Sequence[int] = ()
) -> list[Row]:
    body = as_bytes("body")
    values: list[object] = [session_id, _bounded(first), _bounded(last)]
    if skip:  # SQLite fetches a column only in the branch that is taken.
        body = f"CASE WHEN place & {MAX_SEQ} IN (SELECT value FROM json_each(?4)) THEN x'' ELSE {body} END"
        values.append(json.dumps([seq for seq in skip if first <= seq <= last]))
    query = f"""SELECT place & {MAX_SEQ}, {as_bytes("digest")}, {body}, CAST(label AS TEXT) FROM events
                WHERE place BETWEEN {_START} + ?2 AND {_START} + ?3 ORDER BY place"""
    with closing(db.execute(query, values)) as cursor:
        if max_bytes is None:
            return list(starmap(Row, cursor))
        rows = []
        for row in starmap(Row, cursor):
            rows.append(row)
            max_bytes -= len(row.body)
            if max_bytes < 0:
                break
        return rows


def locate(db: Connection, session_id: str, label: str, last: int, limit: int) -> list[int]:
    query = f"""SELECT place & {MAX_SEQ} FROM events INDEXED BY events_by_label
                WHERE label = ?2 AND place BETWEEN {_START} AND {_START} + ?3 ORDER BY place DESC LIMIT ?4"""
    return [seq for (seq,) in db.execute(query, (session_id, label, _bounded(last), _bounded(limit)))]


def read_blob(db: Connection, sha256: str) -> bytes | None:
    rows = db.execute(f"SELECT {as_bytes('data')} FROM blobs WHERE sha256 = ?", (sha256,)).fetchall()
    return rows[0][0] if rows else None


def _passes_through(db: Connection, session_id: str, through: Head) -> bool:
    rows = read(db, session_id, through.count, through.count, skip=[through.count])
    return [row.digest for row in rows] == [through.digest]


def fork(db: Connection, session_id: str, new_id: str, through: Head, status: str) -> None:
    with transaction(db):
        if head(db, new_id) != EMPTY or not _passes_through(db, session_id, through):
            raise fork_refused(session_id, new_id)
        found_family = "UPDATE sessions SET family = coalesce(family, key) WHERE id = ? RETURNING family"
        [(family,)] = db.execute(found_family, (session_id,)).fetchall()
        key = db.execute(
            """INSERT INTO sessions (id, events, digest, changed_at, status, inherited, family)
               VALUES (?1, ?2, ?3, ?4, ?5, ?2, ?6)""",
            (new_id, through.count, through.digest, time.time(), status, family),
        ).lastrowid
        for table, columns in ("events", "label, digest, body"), ("blob_uses", "sha256"):
            db.execute(
                f"""INSERT INTO {table} SELECT ?2 << 32 | (place & {MAX_SEQ}), {columns} FROM {table}
                    WHERE place BETWEEN {_START} AND {_START} + ?3""",
                (session_id, key, through.count),
            )
        db.execute("INSERT INTO metadata SELECT ?, name, value, tag FROM metadata WHERE id = ?", (new_id, session_id))


def relatives(db: Connection, session_id: str) -> list[str]:
    query = "SELECT id FROM sessions WHERE family = (SELECT family FROM sessions WHERE id = ?1) AND id != ?1"
    return sorted(id for (id,) in db.execute(query, (session_id,)))


def delete(db: Connection, session_ids: Sequence[str]) -> None:
    with transaction(db):
        for session_id in session_ids:
            for (key,) in db.execute("DELETE FROM sessions WHERE id = ? RETURNING key", (session_id,)).fetchall():
                _delete_contents(db, key)


def _delete_contents(db: Connection, key: int) -> None:
    span = key << 32, key << 32 | MAX_SEQ
    db.execute("DELETE FROM events WHERE place BETWEEN ? AND ?", span)
    db.execute(
        """DELETE FROM blobs WHERE sha256 IN (SELECT sha256 FROM blob_uses WHERE place BETWEEN ?1 AND ?2)
           AND NOT EXISTS (SELECT 1 FROM blob_uses WHERE sha256 = blobs.sha256 AND place NOT BETWEEN ?1 AND ?2)""",
        span,
    )
    db.execute("DELETE FROM blob_uses WHERE place BETWEEN ? AND ?", span)
    db.execute("DELETE FROM index_pages WHERE session = ?", (key,))


def rewrite(db: Connection, rewrites: Sequence[Rewrite]) -> None:
    with transaction(db):
        for one in rewrites:
            if one.expected == EMPTY or head(db, one.session_id) != one.expected:
                raise head_moved(one.session_id)
            [(key,)] = db.execute(
                "UPDATE sessions SET events = ?, digest = ?, changed_at = ? WHERE id = ? RETURNING key",
                (one.rows[-1].seq, one.rows[-1].digest, time.time(), one.session_id),
            ).fetchall()
            _put_rows(db, key, one.rows, "INSERT OR REPLACE")
            db.execute("DELETE FROM index_pages WHERE session = ?", (key,))
            if one.metadata is not None:
                db.execute("DELETE FROM metadata WHERE id = ?", (one.session_id,))
                put_metadata(db, one.session_id, one.metadata)


def read_index(db: Connection, session_id: str, keys: Sequence[int]) -> dict[int, bytes]:
    query = f"""SELECT key, {as_bytes("data")} FROM index_pages
                WHERE session = {_KEY} AND key IN (SELECT value FROM json_each(?2))"""
    return dict(db.execute(query, (session_id, json.dumps(list(keys)))))


def write_index(
    db: Connection, session_id: str, through: Head, expected: bytes | None, pages: Mapping[int, bytes | None]
) -> bool:
    with transaction(db):
        if not _passes_through(db, session_id, through) or read_index(db, session_id, [0]).get(0) != expected:
            return False
        [(session,)] = db.execute(f"SELECT {_KEY}", (session_id,)).fetchall()
        removed = [(session, key) for key, data in pages.items() if data is None]
        db.executemany("DELETE FROM index_pages WHERE session = ? AND key = ?", removed)
        put = [(session, key, data) for key, data in pages.items() if data is not None]
        _insert(db, "INSERT OR REPLACE INTO index_pages", put)
        return True
