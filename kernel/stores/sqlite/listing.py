"""The statements for metadata and the list of sessions. A page costs the same however many sessions there are.

The table `listing` is sorted by tag, then by kind (sub-agent or not) and status, then by recency. So the newest
sessions under one tag are at the ends of a few ranges, one for each kind and status, and those ends are merged.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from sqlite3 import Connection
from typing import NamedTuple

from foldline.kernel.stores.base import Order, SessionInfo

from .schema import EVERY_SESSION, MAX_SEQ, transaction

# A filter that fewer sessions than this pass is cheap to read whole. Counting stops here, so that it is cheap too.
_FEW = 500

_INFO = """SELECT id, CAST(events AS INTEGER), changed_at, status, parent, inherited,
                  (SELECT json_group_object(name, value) FROM metadata WHERE id = sessions.id) FROM sessions"""

# For a row called `found`: none of the pairs in the JSON object :where is missing from its session's metadata.
_HAS_METADATA = """NOT EXISTS (SELECT 1 FROM json_each(:where) AS pair WHERE NOT EXISTS (
                       SELECT 1 FROM metadata WHERE id = found.id AND name = pair.key AND value = pair.value))"""
_IN_RANGE = "tag = :tag AND subagent = :subagent AND status = :status"


class Filter(NamedTuple):
    """The arguments of `Store.sessions` that say which sessions to list."""

    where: Mapping[str, str]
    statuses: Sequence[str]
    subagents: bool


def _tag(name: str, value: str) -> int:
    """A short stand-in for a key and its value, which can be long. It is odd, and so never `EVERY_SESSION`."""
    return int.from_bytes(hashlib.sha256(f"{name}\0{value}".encode()).digest()[:8], signed=True) | 1


def put_metadata(db: Connection, session_id: str, changes: Mapping[str, str | None]) -> None:
    """Merge `changes` into the metadata of a session that exists, inside a transaction."""
    db.executemany("DELETE FROM metadata WHERE id = ? AND name = ?", [(session_id, name) for name in changes])
    rows = [(session_id, name, value, _tag(name, value)) for name, value in changes.items() if value is not None]
    db.executemany("INSERT INTO metadata VALUES (?, ?, ?, ?)", rows)


def set_metadata(db: Connection, updates: list[tuple[str, Mapping[str, str | None]]]) -> list[bool]:
    """Apply each session's changes in one commit, and say of each session whether it exists."""
    found = []
    with transaction(db):
        for session_id, changes in updates:
            found.append(bool(db.execute("SELECT 1 FROM sessions WHERE id = ?", (session_id,)).fetchall()))
            if found[-1]:
                put_metadata(db, session_id, changes)
    return found


def _infos(db: Connection, condition: str, *values: object) -> list[SessionInfo]:
    rows = db.execute(f"{_INFO} WHERE {condition}", values)
    return [
        SessionInfo(id, events, changed_at, status, json.loads(metadata), parent, inherited)
        for id, events, changed_at, status, parent, inherited, metadata in rows
    ]


def info(db: Connection, session_id: str) -> SessionInfo | None:
    return next(iter(_infos(db, "id = ?", session_id)), None)


def sessions(db: Connection, after: str | SessionInfo, limit: int, wanted: Filter, order: Order) -> list[SessionInfo]:
    limit = max(0, min(limit, MAX_SEQ))
    with transaction(db, "DEFERRED"):
        search = _Search(db, wanted, limit)
        if order == "id":
            ids = search.by_id(after if isinstance(after, str) else after.session_id)
        elif after == "":
            ids = search.by_recency(float("inf"), "")
        else:
            last = info(db, after) if isinstance(after, str) else after
            ids = search.by_recency(last.updated_at, last.session_id) if last else []
        found = _infos(db, "id IN (SELECT value FROM json_each(?))", json.dumps(ids, ensure_ascii=False))
    places = {id: place for place, id in enumerate(ids)}
    return sorted(found, key=lambda session: places[session.session_id])


class _Search:
    """Finds the ids on one page. It reads the sessions under the filter's rarest tag, and checks the other tags."""

    def __init__(self, db: Connection, wanted: Filter, limit: int) -> None:
        self._db, self._wanted, self._limit = db, wanted, limit
        tags = [_tag(*pair) for pair in wanted.where.items()] or [EVERY_SESSION]
        self._tag = tags[0] if len(tags) == 1 else min(tags, key=self._count_tagged)
        self._values = {"tag": self._tag, "limit": limit, "where": json.dumps(dict(wanted.where), ensure_ascii=False)}

    def _count(self, rows: str, values: Mapping[str, object]) -> int:
        return int(self._db.execute(f"SELECT count(*) FROM (SELECT 1 FROM {rows} LIMIT {_FEW})", values).fetchone()[0])

    def _count_tagged(self, tag: int) -> int:
        return self._count("listing WHERE tag = :tag", {"tag": tag})

    def _ranges(self) -> Iterator[dict[str, object]]:
        """The parameters for each range of `listing` that the filter covers."""
        for subagent in (False, True) if self._wanted.subagents else (False,):
            for status in set(self._wanted.statuses) or self._statuses_in_use(subagent):
                yield {**self._values, "subagent": subagent, "status": status}

    def _statuses_in_use(self, subagent: bool) -> list[str]:
        """Jump from each status to the next, where `DISTINCT` would read every row."""
        least = "SELECT min(status) FROM listing WHERE tag = ?1 AND subagent = ?2"
        query = f"""WITH RECURSIVE used (name) AS (
                        {least} UNION ALL SELECT ({least} AND status > name) FROM used WHERE name NOT NULL)
                    SELECT name FROM used WHERE name NOT NULL"""
        return [status for (status,) in self._db.execute(query, (self._tag, subagent))]

    def by_recency(self, changed_at: float, after: str) -> list[str]:
        query = f"""SELECT changed_at, id FROM listing AS found
                    WHERE {_IN_RANGE} AND (changed_at, id) < (:changed_at, :after) AND {_HAS_METADATA}
                    ORDER BY changed_at DESC, id DESC LIMIT :limit"""
        cursor = {"changed_at": changed_at, "after": after}
        ends = [row for values in self._ranges() for row in self._db.execute(query, values | cursor)]
        return [id for _, id in sorted(ends, reverse=True)[: self._limit]]

    def by_id(self, after: str) -> list[str]:
        """No index has both status and id, because every turn would pay to keep it.

        If the wanted statuses are rare, their sessions are sorted. If not, a walk in order of id soon fills a page.
        """
        ranges = list(self._ranges()) if self._wanted.statuses else []
        if ranges and all(self._count(f"listing WHERE {_IN_RANGE}", values) < _FEW for values in ranges):
            query = f"SELECT id FROM listing AS found WHERE {_IN_RANGE} AND id > :after AND {_HAS_METADATA}"
            ids = [id for values in ranges for (id,) in self._db.execute(query, values | {"after": after})]
            return sorted(ids)[: self._limit]
        if self._wanted.where:
            walk = "metadata AS found CROSS JOIN sessions USING (id) WHERE tag = :tag AND"
        else:
            walk = "sessions AS found WHERE"
        query = f"""SELECT found.id FROM {walk} found.id > :after AND (:subagents OR parent = '')
                    AND (:statuses = '[]' OR status IN (SELECT value FROM json_each(:statuses))) AND {_HAS_METADATA}
                    ORDER BY found.id LIMIT :limit"""
        statuses = json.dumps(list(self._wanted.statuses))
        values = {**self._values, "after": after, "subagents": self._wanted.subagents, "statuses": statuses}
        return [id for (id,) in self._db.execute(query, values)]
