"""The statements that an open store runs, and the arguments of those that take many."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from foldline.kernel.stores.base import Append, Head, Order, Rewrite

if TYPE_CHECKING:
    from .connections import Connection

_KEY = "(SELECT key FROM foldline.sessions WHERE id = %(id)s)"

# Ownership

_ADVISORY_LOCKS = """
SELECT classid::bigint << 32 | objid::bigint AS key, pid FROM pg_locks
WHERE locktype = 'advisory' AND objsubid = 1 AND granted
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""
_WORKER_OF_UNFINISHED_TURN = "(SELECT worker FROM foldline.sessions WHERE id = name AND status = 'running')"
_GIVEN = "unnest(%t::bigint[], %t::text[]) AS given (lock_key, name)"

LOCK = "SELECT pg_try_advisory_lock(key) FROM unnest(%t::bigint[]) AS key"
UNLOCK = "SELECT pg_advisory_unlock(key) FROM unnest(%t::bigint[]) AS key"
LOCK_AND_FIND_WORKER = f"SELECT pg_try_advisory_lock(lock_key), {_WORKER_OF_UNFINISHED_TURN} FROM {_GIVEN}"
OWNED = f"""SELECT name, lock_key IN (SELECT key FROM ({_ADVISORY_LOCKS}) AS locks), {_WORKER_OF_UNFINISHED_TURN}
            FROM {_GIVEN}"""
# When only the client knows that a connection is lost, the server would keep its locks for another 25 s.
END_OLD_CONNECTION = f"SELECT pg_terminate_backend(pid) FROM ({_ADVISORY_LOCKS}) AS locks WHERE key = %s"

# The log

APPEND = """SELECT foldline.append(
    %b::bigint, %b, %b::bigint[], %b, %t, %t, %b::integer[], %t, %b, %b, %t, %t, %t, %b)"""
REWRITE = "SELECT foldline.rewrite(%b, %b::bigint[], %b, %t, %b::integer[], %t, %b, %b, %b::bigint[])"
FORK = "SELECT foldline.fork(%s, %s, %s, %s, %s)"
DELETE = "SELECT foldline.delete_sessions(%t)"
HEAD = "SELECT events, digest FROM foldline.sessions WHERE id = %s"
LOCATE = f"""SELECT seq FROM foldline.events WHERE session = {_KEY}
             AND left(label, 200) = left(%(label)s COLLATE "C", 200) AND label = %(label)s
             AND -seq >= -(%(last)s::bigint) ORDER BY -seq LIMIT %(limit)s"""
READ_BLOB = "SELECT coalesce(data, '') FROM foldline.blobs WHERE sha256 = %s"


def read(*, limited: bool, skipping: bool) -> str:
    """The statement for a range of rows. It takes `id`, `first` and `last`, and if need be `max_bytes` and `skip`."""
    body = "CASE WHEN seq NOT IN (SELECT unnest(%(skip)t::bigint[])) THEN body END" if skipping else "body"
    rows = f"FROM foldline.events WHERE session = {_KEY} AND seq >= %(first)s::bigint AND seq <="
    last = "%(last)s::bigint"
    if limited:  # A body's length is known without reading it, and the scan ends at the first total that is too large.
        totals = f"SELECT seq, sum(octet_length({body})) OVER (ORDER BY seq ROWS UNBOUNDED PRECEDING) {rows} {last}"
        last = f"coalesce((SELECT seq FROM ({totals}) AS totals WHERE sum > %(max_bytes)s::bigint LIMIT 1), {last})"
    return f"SELECT seq, coalesce(digest, ''), coalesce({body}, ''), label {rows} {last} ORDER BY seq"


def has(db: Connection, session_id: str, head: Head) -> bool:
    """Whether the session's log passes through `head`, which tells if a write whose answer was lost was made."""
    statement = f"SELECT digest FROM foldline.events WHERE session = {_KEY} AND seq = %(seq)s"
    return db.execute(statement, {"id": session_id, "seq": head.count}).fetchall() == [(head.digest,)]


def new_head(write: Append | Rewrite) -> Head:
    return Head(write.rows[-1].seq, write.rows[-1].digest)


def append_arguments(worker: int, appends: Sequence[Append]) -> list[object]:
    blobs = [(n, blob.seq, blob.sha256, blob.data) for n, one in enumerate(appends, 1) for blob in one.blobs]
    return [
        worker,
        *_heads(appends),
        _or_null([one.status for one in appends]),
        _or_null([one.parent or None for one in appends]),
        *_rows(appends),
        *([blob[column] for blob in blobs] or None for column in range(4)),
    ]


def rewrite_arguments(rewrites: Sequence[Rewrite]) -> list[object]:
    metadata = [None if one.metadata is None else as_json(one.metadata) for one in rewrites]
    return [*_heads(rewrites), metadata, *_rows(rewrites), [row.seq for one in rewrites for row in one.rows]]


def _heads(writes: Sequence[Append | Rewrite]) -> list[object]:
    return [
        [one.session_id for one in writes],
        [one.expected.count for one in writes],
        [one.expected.digest for one in writes],
    ]


def _rows(writes: Sequence[Append | Rewrite]) -> list[object]:
    rows = [row for one in writes for row in one.rows]
    ends = list(accumulate(len(one.rows) for one in writes))
    return [ends, _or_null([row.label for row in rows]), [row.digest for row in rows], [row.body for row in rows]]


def _or_null(values: list[str | None]) -> list[str | None] | None:
    """A null array reads as an array of nulls, and is quicker to send."""
    return None if values.count(None) == len(values) else values


# The list of sessions

SET_METADATA = "SELECT foldline.set_metadata(%s, %s)"
RELATIVES = """
SELECT id FROM (SELECT coalesce(family, key) AS root FROM foldline.sessions WHERE id = %(id)s) AS own, LATERAL (
    SELECT id FROM foldline.sessions WHERE key = root UNION ALL SELECT id FROM foldline.sessions WHERE family = root
) AS members WHERE id <> %(id)s"""
VERSION = "SELECT version FROM foldline.store_format"

_INFO = "id, events, updated_at, status, metadata, parent, inherited"
_SESSIONS_OF_FORMAT_1 = """(SELECT id, events, date_part('epoch', updated_at) AS updated_at, text '' AS status,
                            jsonb '{}' AS metadata, text '' AS parent, 0 AS inherited
                            FROM foldline.sessions) AS sessions"""
_FILTERS = "metadata @> %(where)s::jsonb AND (%(statuses)t::text[] = '{}' OR status = ANY (%(statuses)t::text[]))"
_ORDERS: dict[Order, tuple[str, str]] = {
    "id": ("id > %(after)s", "id"),
    "recent": ("(updated_at, id) < (%(after_time)s::float8, %(after)s)", "updated_at DESC, id DESC"),
}


def info(version: int) -> str:
    return f"SELECT {_INFO} FROM {_SESSIONS_OF_FORMAT_1 if version == 1 else 'foldline.sessions'} WHERE id = %s"


def sessions(version: int, order: Order) -> str:
    """The statement for a page of sessions. It takes `where`, `statuses`, `kinds`, `after`, `after_time` and `limit`.

    It walks one run of an index for each tag and each kind (sub-agent or not), and merges a page from each.
    """
    after, by = _ORDERS[order]
    page = f"WHERE {after} AND {_FILTERS} ORDER BY {by} LIMIT %(limit)s"
    if version == 1:
        return f"SELECT {_INFO} FROM {_SESSIONS_OF_FORMAT_1} {page}"
    # OFFSET 0 makes the planner look each session up by its key, whatever its statistics say.
    return f"""
        SELECT {_INFO} FROM
            unnest(foldline.narrowest(%(where)s::jsonb, %(statuses)t::text[], %(kinds)t::boolean[])) AS one,
            unnest(%(kinds)t::boolean[]) AS kind,
            LATERAL (
                SELECT * FROM (SELECT * FROM foldline.listings WHERE tag = one AND subagent = kind) AS listed, LATERAL (
                    SELECT events, status, metadata, parent, inherited
                    FROM foldline.sessions WHERE key = session OFFSET 0
                ) AS details {page}
            ) AS pages
        ORDER BY {by} LIMIT %(limit)s"""


def as_json(metadata: Mapping[str, str | None]) -> str:
    return json.dumps(dict(metadata), ensure_ascii=False)


# The search index

# A subquery for each key, because with `key = ANY` the planner may read all of the session's pages.
READ_INDEX = f"""SELECT one, (SELECT data FROM foldline.index_pages WHERE session = {_KEY} AND key = one)
                 FROM unnest(%(keys)t::bigint[]) AS one"""
WRITE_INDEX = "SELECT foldline.write_index(%s, %s, %s, %s, %t::bigint[], %t::bigint[], %b)"

# Signals

NOTIFY = "SELECT count(pg_notify(channel, piece)) FROM unnest(%b::text[], %b::text[]) AS given (channel, piece)"
