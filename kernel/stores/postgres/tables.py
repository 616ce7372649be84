"""The PostgreSQL store's schema and statements.

Every write is one statement, so it is one round trip, and a worker that stalls holds no row that another needs.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from itertools import accumulate

from foldline.kernel.stores.base import FORMAT, Append

# Advisory locks on two integers, which cannot meet the sessions' locks on one.
SCHEMA_LOCK = f"{int.from_bytes(b'Fold')}, 0"
_BLOBS_LOCK = f"{int.from_bytes(b'Fold')}, 1"

SCHEMA = f"""
CREATE TABLE foldline.store_format AS SELECT {FORMAT} AS version;
CREATE TABLE foldline.sessions (
    key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id text COLLATE "C" NOT NULL UNIQUE,
    events bigint NOT NULL,
    digest bytea NOT NULL,
    updated_at timestamptz NOT NULL DEFAULT now()
) WITH (fillfactor = 70);
CREATE TABLE foldline.events (
    session bigint, seq bigint, label text COLLATE "C", digest bytea, body bytea, PRIMARY KEY (session, seq)
);
-- The order is one that the primary key cannot give, so that the planner never walks a log in search of a label.
CREATE INDEX events_by_label ON foldline.events (session, left(label, 200), (-seq)) WHERE label IS NOT NULL;
CREATE TABLE foldline.blobs (sha256 text COLLATE "C" PRIMARY KEY, data bytea);
CREATE TABLE foldline.blob_uses (
    session bigint, seq bigint, sha256 text COLLATE "C", PRIMARY KEY (session, seq, sha256)
);
CREATE INDEX blob_uses_by_hash ON foldline.blob_uses (sha256);
-- Apart from `sessions`, so that indexing never holds the row that a commit updates.
CREATE TABLE foldline.indexed (session bigint PRIMARY KEY, through bigint NOT NULL);
CREATE TABLE foldline.search (session bigint, seq bigint, terms integer[] NOT NULL, PRIMARY KEY (session, seq));
CREATE INDEX search_by_term ON foldline.search USING gin (terms) WITH (gin_pending_list_limit = 256);

-- Append number n has the rows after ends[n - 1], up to ends[n]. The result says which appends were made.
CREATE FUNCTION foldline.append(
    ids text[], counts bigint[], expected bytea[], ends integer[], labels text[], digests bytea[], bodies bytea[],
    blob_appends integer[], blob_seqs bigint[], blob_hashes text[], blob_data bytea[]
) RETURNS SETOF boolean LANGUAGE plpgsql AS $$
DECLARE
    target bigint;
    low integer;
    high integer := 0;
BEGIN
    FOR n IN 1 .. cardinality(ids) LOOP
        low := high + 1;
        high := ends[n];
        IF counts[n] = 0 THEN
            INSERT INTO foldline.sessions (id, events, digest) VALUES (ids[n], high - low + 1, digests[high])
                ON CONFLICT (id) DO NOTHING RETURNING key INTO target;
        ELSE
            UPDATE foldline.sessions SET events = events + high - low + 1, digest = digests[high], updated_at = now()
                WHERE id = ids[n] AND events = counts[n] AND digest = expected[n] RETURNING key INTO target;
        END IF;
        RETURN NEXT target IS NOT NULL;
        CONTINUE WHEN target IS NULL;
        INSERT INTO foldline.events SELECT target, counts[n] + place, label, digest, body
            FROM unnest(labels[low:high], digests[low:high], bodies[low:high])
            WITH ORDINALITY AS given (label, digest, body, place);
        CONTINUE WHEN blob_appends IS NULL OR n <> ALL (blob_appends);
        PERFORM pg_advisory_xact_lock_shared({_BLOBS_LOCK});
        INSERT INTO foldline.blobs SELECT hash, data
            FROM unnest(blob_appends, blob_hashes, blob_data) AS given (append, hash, data)
            WHERE append = n ORDER BY hash ON CONFLICT DO NOTHING;
        INSERT INTO foldline.blob_uses SELECT target, seq, hash
            FROM unnest(blob_appends, blob_seqs, blob_hashes) AS given (append, seq, hash)
            WHERE append = n ON CONFLICT DO NOTHING;
    END LOOP;
END $$;

-- The key of a session whose log has this digest at this event. It cannot be deleted until the caller commits.
CREATE FUNCTION foldline.hold(text, bigint, bytea) RETURNS bigint LANGUAGE sql AS $$
    SELECT key FROM foldline.sessions JOIN foldline.events ON session = key
        WHERE id = $1 AND seq = $2 AND events.digest = $3 FOR KEY SHARE OF sessions
$$;

CREATE FUNCTION foldline.fork(old_id text, new_id text, through bigint, expected bytea)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    source bigint := foldline.hold(old_id, through, expected);
    target bigint;
BEGIN
    INSERT INTO foldline.sessions (id, events, digest) SELECT new_id, through, expected WHERE source IS NOT NULL
        ON CONFLICT (id) DO NOTHING RETURNING key INTO target;
    IF target IS NOT NULL THEN
        INSERT INTO foldline.events SELECT target, seq, label, digest, body
            FROM foldline.events WHERE session = source AND seq <= through;
        INSERT INTO foldline.blob_uses SELECT target, seq, sha256
            FROM foldline.blob_uses WHERE session = source AND seq <= through;
    END IF;
    RETURN target IS NOT NULL;
END $$;

CREATE FUNCTION foldline.index(name text, after bigint, upto bigint, expected bytea, seqs bigint[], hashes text[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    target bigint := foldline.hold(name, upto, expected);
BEGIN
    INSERT INTO foldline.indexed SELECT target, 0 WHERE target IS NOT NULL ON CONFLICT DO NOTHING;
    UPDATE foldline.indexed SET through = upto WHERE session = target AND through = after;
    IF FOUND THEN
        INSERT INTO foldline.search SELECT target, seq, terms::integer[]
            FROM unnest(seqs, hashes) AS given (seq, terms);
    END IF;
END $$;

CREATE FUNCTION foldline.delete(name text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    target bigint;
    hashes text[];
BEGIN
    DELETE FROM foldline.sessions WHERE id = name RETURNING key INTO target;
    DELETE FROM foldline.events WHERE session = target;
    DELETE FROM foldline.search WHERE session = target;
    DELETE FROM foldline.indexed WHERE session = target;
    WITH gone AS (DELETE FROM foldline.blob_uses WHERE session = target RETURNING sha256)
        SELECT array_agg(sha256) INTO hashes FROM gone;
    IF hashes IS NOT NULL THEN
        -- Otherwise an append that has just found one of these blobs present could commit after it has gone.
        PERFORM pg_advisory_xact_lock({_BLOBS_LOCK});
        DELETE FROM foldline.blobs WHERE sha256 = ANY (hashes)
            AND NOT EXISTS (SELECT FROM foldline.blob_uses WHERE blob_uses.sha256 = blobs.sha256);
    END IF;
END $$;
"""

_KEY = "(SELECT key FROM foldline.sessions WHERE id = %s)"

APPEND = "SELECT foldline.append(%b, %b::bigint[], %b, %b::integer[], %t, %b, %b, %t, %t, %t, %b)"
FORK = "SELECT foldline.fork(%s, %s, %s, %s)"
INDEX = "SELECT foldline.index(%s, %s, %s, %s, %t, %t)"
DELETE = "SELECT foldline.delete(%s)"
HEAD = "SELECT events, digest FROM foldline.sessions WHERE id = %s"
READ = f"""SELECT seq, coalesce(digest, ''), coalesce(body, ''), label FROM foldline.events
           WHERE session = {_KEY} AND seq BETWEEN %s AND %s ORDER BY seq"""
LOCATE = f"""SELECT seq FROM foldline.events WHERE session = {_KEY} AND left(label, 200) = left(%s COLLATE "C", 200)
             AND label = %s AND -seq >= -(%s::bigint) ORDER BY -seq LIMIT %s"""
READ_BLOB = "SELECT coalesce(data, '') FROM foldline.blobs WHERE sha256 = %s"
INDEXED = f"SELECT through FROM foldline.indexed WHERE session = {_KEY}"
# Left to itself, the planner may walk the whole session backwards in the hope of an early hit.
FIND = f"""WITH hits AS MATERIALIZED (SELECT session, seq FROM foldline.search WHERE terms @> %t::integer[])
           SELECT seq FROM hits WHERE session = {_KEY} ORDER BY seq DESC LIMIT %s"""
SESSIONS = """SELECT id, events, extract(epoch FROM updated_at)::float8 FROM foldline.sessions
              WHERE id > %s ORDER BY id LIMIT %s"""
LOCK = """SELECT CASE WHEN take THEN pg_try_advisory_lock(key) ELSE pg_advisory_unlock(key) END
          FROM unnest(%t::bigint[], %t::boolean[]) AS given (key, take)"""


def append_arguments(appends: list[Append]) -> list[object]:
    rows = [row for one in appends for row in one.rows]
    blobs = [(n, blob.seq, blob.sha256, blob.data) for n, one in enumerate(appends, 1) for blob in one.blobs]
    return [
        [one.session_id for one in appends],
        [one.expected.count for one in appends],
        [one.expected.digest for one in appends],
        list(accumulate(len(one.rows) for one in appends)),
        [row.label for row in rows],
        [row.digest for row in rows],
        [row.body for row in rows],
        *([blob[column] for blob in blobs] or None for column in range(4)),
    ]


def term_array(session_id: str, terms: Iterable[str]) -> str:
    """The literal of the integers that stand for these terms in this session's part of the index."""
    hashes = (hashlib.blake2s(f"{session_id}\0{term}".encode(errors="replace"), digest_size=4) for term in terms)
    return "{" + ",".join([str(int.from_bytes(each.digest(), signed=True)) for each in hashes]) + "}"
