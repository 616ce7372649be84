"""Takes a schema from format 1 to format 2, inside the caller's transaction.

A worker of format 1 that has the store open can change nothing afterwards. The functions that it calls are gone. A
call that is already running, and waits for the lock on `sessions`, fails on what it finds: `updated_at` has another
type, a new session needs a status, and the tables of the old search index are gone.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from psycopg import sql

from foldline.kernel.stores import migration

from . import schema
from .connections import Connection

_SESSIONS_AT_ONCE = 2000

_OWNER = "SELECT pg_get_userbyid(relowner)::text FROM pg_class WHERE oid = 'foldline.sessions'::regclass"
_RESHAPE = """
LOCK foldline.sessions;
SET LOCAL enable_seqscan = on;
SET LOCAL enable_sort = on;
DROP FUNCTION foldline.append, foldline.fork, foldline.index, foldline.delete, foldline.hold;
DROP TABLE foldline.search, foldline.indexed;
ALTER TABLE foldline.sessions
    ALTER updated_at DROP DEFAULT,
    ALTER updated_at TYPE float8 USING date_part('epoch', updated_at),
    ADD status text NOT NULL DEFAULT '',
    ADD parent text NOT NULL DEFAULT '',
    ADD metadata jsonb NOT NULL DEFAULT '{}',
    ADD worker bigint,
    ADD inherited bigint NOT NULL DEFAULT 0,
    ADD family bigint;
ALTER TABLE foldline.sessions ALTER status DROP DEFAULT, ALTER parent DROP DEFAULT, ALTER metadata DROP DEFAULT;
"""
# Whoever could use the old tables can use the new.
_COPY_GRANTS = """
DO $$ DECLARE given record; BEGIN
    FOR given IN SELECT privilege_type, grantee FROM pg_class, aclexplode(relacl)
                 WHERE oid = 'foldline.sessions'::regclass LOOP
        EXECUTE format('GRANT %s ON foldline.listings, foldline.index_pages TO %s', given.privilege_type,
                       CASE WHEN given.grantee = 0 THEN 'PUBLIC' ELSE given.grantee::regrole::text END);
    END LOOP;
END $$
"""
# Format 1 did not record forks, but a fork begins with the same event as its source.
_SET_FAMILIES = """
UPDATE foldline.sessions SET family = root FROM (
    SELECT session, min(session) OVER (PARTITION BY digest) AS root
    FROM foldline.events WHERE seq = 1 AND digest IS NOT NULL
) AS firsts WHERE key = session AND root <> session
"""
# For each session: the starts and ends of turns since the last start, newest first, and the starts of sub-agents.
_CLUES = """
SELECT key, id,
    ARRAY(
        SELECT body FROM foldline.events WHERE session = key AND seq >= (
            SELECT seq FROM foldline.events WHERE session = key AND substr(body, 1, length(%(started)s)) = %(started)s
            ORDER BY seq DESC LIMIT 1
        ) AND (substr(body, 1, length(%(started)s)) = %(started)s OR substr(body, 1, length(%(ended)s)) = %(ended)s)
        ORDER BY seq DESC
    ),
    ARRAY(
        SELECT body FROM foldline.events
        WHERE session = key AND left(label, 200) = 'child' AND label IS NOT NULL AND body IS NOT NULL
    )
FROM foldline.sessions WHERE key > %(after)s ORDER BY key LIMIT %(limit)s
"""
_SET_STATUSES = """
UPDATE foldline.sessions SET status = given.status
FROM unnest(%t::bigint[], %t::text[]) AS given (key, status) WHERE sessions.key = given.key
"""
_SET_PARENTS = """
UPDATE foldline.sessions SET parent = given.parent
FROM unnest(%t::text[], %t::text[]) AS given (id, parent) WHERE sessions.id = given.id
"""


def migrate(db: Connection) -> None:
    """Raises `InsufficientPrivilege` unless the role may act as the owner of the tables."""
    # If an administrator is the first to open the store, the new tables must still be the application's.
    [(owner,)] = db.execute(_OWNER).fetchall()
    db.execute(sql.SQL("SET LOCAL ROLE {}").format(sql.Identifier(owner)))
    db.execute(_RESHAPE + schema.DERIVED_TABLES + schema.FUNCTIONS)
    db.execute(_COPY_GRANTS)
    db.execute(_SET_FAMILIES)
    db.execute("SET LOCAL enable_seqscan = off; SET LOCAL enable_sort = off")
    for page in _clues(db):
        statuses = [migration.latest_status(turns) for _, _, turns, _ in page]
        db.execute(_SET_STATUSES, ([key for key, *_ in page], statuses))
        parents = {migration.subagent_of(name, body): name for _, name, _, children in page for body in children}
        parents.pop(None, None)
        db.execute(_SET_PARENTS, (list(parents), list(parents.values())))
    db.execute("SELECT count(foldline.enlist(key)) FROM foldline.sessions")
    db.execute("ALTER TABLE foldline.store_format ADD signal_secret text")


def _clues(db: Connection) -> Iterator[list[tuple[Any, ...]]]:
    given = {"started": migration.TURN_STARTED_PREFIX, "ended": migration.TURN_ENDED_PREFIX, "limit": _SESSIONS_AT_ONCE}
    after = 0
    while page := db.execute(_CLUES, given | {"after": after}, binary=True).fetchall():
        yield page
        after = page[-1][0]
