"""The tables and functions of the schema `foldline`.

Every write is one call of one function. So it is one round trip, and a worker that stalls holds no row that another
needs. A function that changes a session first locks that session's row in `sessions`.
"""

from __future__ import annotations

# Advisory locks on two integers, which cannot meet the sessions' locks on one.
SCHEMA_LOCK = f"{int.from_bytes(b'Fold')}, 0"
_BLOBS_LOCK = f"{int.from_bytes(b'Fold')}, 1"
_INDEX_LOCKS = int.from_bytes(b"Page")

_SAMPLE = 1000  # How many sessions to count under each of a listing's filters, to find the filter that has fewest.

# The tables that format 1 had too.
LOG_TABLES = """
CREATE TABLE foldline.store_format (version integer, signal_secret text);
INSERT INTO foldline.store_format VALUES (0);
CREATE TABLE foldline.sessions (
    key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id text COLLATE "C" NOT NULL UNIQUE,
    events bigint NOT NULL,
    digest bytea NOT NULL,
    updated_at float8 NOT NULL,
    status text NOT NULL,
    parent text NOT NULL,
    metadata jsonb NOT NULL,
    worker bigint,  -- The open store that last set the status.
    inherited bigint NOT NULL DEFAULT 0,
    family bigint  -- For a fork, the key of the session that is not a fork and that it descends from.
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
"""

# What can be rebuilt from those.
DERIVED_TABLES = """
CREATE INDEX sessions_by_family ON foldline.sessions (family) WHERE family IS NOT NULL;
-- A session is listed under the tag 'all', under 'status:' and its status, and under one for each pair of its metadata.
CREATE TABLE foldline.listings (
    session bigint NOT NULL,
    tag text COLLATE "C" NOT NULL,
    subagent boolean NOT NULL,
    updated_at float8 NOT NULL,
    id text COLLATE "C" NOT NULL
);
CREATE INDEX listings_by_session ON foldline.listings (session);
CREATE INDEX listings_by_id ON foldline.listings (tag, subagent, id);
CREATE INDEX listings_by_time ON foldline.listings (tag, subagent, updated_at, id);
CREATE TABLE foldline.index_pages (session bigint, key bigint, data bytea NOT NULL, PRIMARY KEY (session, key));
ALTER TABLE foldline.index_pages ALTER data SET STORAGE EXTERNAL;  -- Compressing a page costs more than writing it.
"""

_LISTING_FUNCTIONS = f"""
-- A hash, because a value can be too long for an index.
CREATE FUNCTION foldline.tag(key text, value text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT left(encode(sha256(convert_to(length(key)::text || ' ' || key || value, 'UTF8')), 'hex'), 24)
$$;

-- Lists a session that is not listed.
CREATE FUNCTION foldline.enlist(target bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO foldline.listings SELECT target, tag, parent <> '', updated_at, id FROM foldline.sessions, LATERAL (
        VALUES ('all'), ('status:' || status)
        UNION ALL SELECT foldline.tag(pair.key, pair.value) FROM jsonb_each_text(metadata) AS pair
    ) AS tags (tag) WHERE key = target;
END $$;

CREATE FUNCTION foldline.set_metadata(name text, changes jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    target bigint;
BEGIN
    UPDATE foldline.sessions SET metadata = jsonb_strip_nulls(metadata || changes)
        WHERE id = name RETURNING key INTO target;
    DELETE FROM foldline.listings WHERE session = target;
    PERFORM foldline.enlist(target);
    RETURN target IS NOT NULL;
END $$;

-- The tags under which to look for the sessions that pass all of these filters: those of the filter that fewest pass.
CREATE FUNCTION foldline.narrowest(pairs jsonb, statuses text[], kinds boolean[])
RETURNS text[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    of_pairs text[] := ARRAY(SELECT foldline.tag(key, value) FROM jsonb_each_text(pairs));
    of_statuses text[] := ARRAY(SELECT DISTINCT 'status:' || status FROM unnest(statuses) AS status);
BEGIN
    IF of_pairs = '{{}}' THEN
        RETURN coalesce(nullif(of_statuses, '{{}}'), ARRAY['all']);
    ELSIF cardinality(of_pairs) = 1 AND of_statuses = '{{}}' THEN
        RETURN of_pairs;
    END IF;
    RETURN (
        SELECT tags FROM (
            SELECT ARRAY[one] FROM unnest(of_pairs) AS one UNION ALL SELECT of_statuses WHERE of_statuses <> '{{}}'
        ) AS filters (tags) ORDER BY (
            SELECT count(*) FROM unnest(tags) AS one, unnest(kinds) AS kind, LATERAL (
                SELECT FROM foldline.listings WHERE tag = one AND subagent = kind ORDER BY id LIMIT {_SAMPLE}
            ) AS sample
        ) LIMIT 1
    );
END $$;
"""

_LOG_FUNCTIONS = f"""
-- Append number n has the rows after ends[n - 1], up to ends[n]. The result says which appends were made.
CREATE FUNCTION foldline.append(
    writer bigint, ids text[], counts bigint[], expected bytea[], statuses text[], parents text[],
    ends integer[], labels text[], digests bytea[], bodies bytea[],
    blob_appends integer[], blob_seqs bigint[], blob_hashes text[], blob_data bytea[]
) RETURNS SETOF boolean LANGUAGE plpgsql AS $$
DECLARE
    target bigint;
    moment float8;
    relist boolean;
    low integer;
    high integer := 0;
BEGIN
    FOR n IN 1 .. cardinality(ids) LOOP
        low := high + 1;
        high := ends[n];
        moment := date_part('epoch', clock_timestamp());
        IF counts[n] = 0 THEN
            INSERT INTO foldline.sessions (id, events, digest, updated_at, status, parent, metadata, worker) VALUES (
                ids[n], high - low + 1, digests[high], moment, coalesce(statuses[n], ''), coalesce(parents[n], ''),
                '{{}}', writer
            ) ON CONFLICT (id) DO NOTHING RETURNING key INTO target;
            PERFORM foldline.enlist(target);
        ELSE
            -- Within a turn the time moves once a second at most, which spares most appends the work of relisting.
            UPDATE foldline.sessions SET
                events = events + high - low + 1,
                digest = digests[high],
                updated_at = CASE WHEN statuses[n] IS NULL AND status = 'running' AND moment < updated_at + 1
                    THEN updated_at ELSE moment END,
                status = coalesce(statuses[n], status),
                worker = CASE WHEN statuses[n] IS NULL THEN worker ELSE writer END
            WHERE id = ids[n] AND events = counts[n] AND digest = expected[n]
            RETURNING key, updated_at = moment INTO target, relist;
            IF relist THEN
                UPDATE foldline.listings SET
                    updated_at = moment,
                    tag = coalesce(CASE WHEN starts_with(tag, 'status:') THEN 'status:' || statuses[n] END, tag)
                WHERE session = target;
            END IF;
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

-- The key of a session whose log has this digest at this event. Until the caller commits, the session can be appended
-- to, but not deleted or rewritten. The digest is read after the lock, so as to see a rewrite that the lock waited for.
CREATE FUNCTION foldline.hold(name text, through bigint, expected bytea) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    target bigint;
BEGIN
    SELECT key INTO target FROM foldline.sessions WHERE id = name FOR KEY SHARE;
    RETURN (SELECT session FROM foldline.events WHERE session = target AND seq = through AND digest = expected);
END $$;

CREATE FUNCTION foldline.fork(old_id text, new_id text, through bigint, expected bytea, new_status text)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    source bigint := foldline.hold(old_id, through, expected);
    target bigint;
BEGIN
    INSERT INTO foldline.sessions (id, events, digest, updated_at, status, parent, metadata, inherited, family)
        SELECT new_id, through, expected, date_part('epoch', clock_timestamp()), new_status, '', metadata,
            through, coalesce(family, key)
        FROM foldline.sessions WHERE key = source ON CONFLICT (id) DO NOTHING RETURNING key INTO target;
    IF target IS NOT NULL THEN
        PERFORM foldline.enlist(target);
        INSERT INTO foldline.events SELECT target, seq, label, digest, body
            FROM foldline.events WHERE session = source AND seq <= through;
        INSERT INTO foldline.blob_uses SELECT target, seq, sha256
            FROM foldline.blob_uses WHERE session = source AND seq <= through;
    END IF;
    RETURN target IS NOT NULL;
END $$;

-- The rows are divided as for an append. The result is the id of a session whose head has moved, or else null.
CREATE FUNCTION foldline.rewrite(
    ids text[], counts bigint[], expected bytea[], new_metadata jsonb[],
    ends integer[], labels text[], digests bytea[], bodies bytea[], seqs bigint[]
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    target bigint;
    low integer;
    high integer := 0;
BEGIN
    FOR n IN 1 .. cardinality(ids) LOOP
        PERFORM FROM foldline.sessions WHERE id = ids[n] AND events = counts[n] AND digest = expected[n] FOR UPDATE;
        IF NOT FOUND THEN
            RETURN ids[n];
        END IF;
    END LOOP;
    FOR n IN 1 .. cardinality(ids) LOOP
        low := high + 1;
        high := ends[n];
        UPDATE foldline.sessions
            SET events = seqs[high], digest = digests[high], metadata = coalesce(new_metadata[n], metadata)
            WHERE id = ids[n] RETURNING key INTO target;
        INSERT INTO foldline.events
            SELECT target, * FROM unnest(seqs[low:high], labels[low:high], digests[low:high], bodies[low:high])
            ON CONFLICT (session, seq)
            DO UPDATE SET label = excluded.label, digest = excluded.digest, body = excluded.body;
        DELETE FROM foldline.index_pages WHERE session = target;
        DELETE FROM foldline.listings WHERE session = target;
        PERFORM foldline.enlist(target);
    END LOOP;
    RETURN NULL;
END $$;

CREATE FUNCTION foldline.delete_sessions(ids text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    targets bigint[];
    hashes text[];
BEGIN
    WITH gone AS (DELETE FROM foldline.sessions WHERE id = ANY (ids) RETURNING key)
        SELECT array_agg(key) INTO targets FROM gone;
    DELETE FROM foldline.events WHERE session = ANY (targets);
    DELETE FROM foldline.listings WHERE session = ANY (targets);
    DELETE FROM foldline.index_pages WHERE session = ANY (targets);
    WITH gone AS (DELETE FROM foldline.blob_uses WHERE session = ANY (targets) RETURNING sha256)
        SELECT array_agg(sha256) INTO hashes FROM gone;
    IF hashes IS NOT NULL THEN
        -- Otherwise an append that has just found one of these blobs present could commit after it has gone.
        PERFORM pg_advisory_xact_lock({_BLOBS_LOCK});
        DELETE FROM foldline.blobs WHERE sha256 = ANY (hashes)
            AND NOT EXISTS (SELECT FROM foldline.blob_uses WHERE blob_uses.sha256 = blobs.sha256);
    END IF;
END $$;
"""

_INDEX_FUNCTIONS = f"""
CREATE FUNCTION foldline.write_index(
    name text, through bigint, expected bytea, first_page bytea, removed bigint[], keys bigint[], pages bytea[]
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    target bigint := foldline.hold(name, through, expected);
BEGIN
    -- Page 0 may have no row to lock, and to lock the session's row would hold up its commits.
    PERFORM pg_advisory_xact_lock({_INDEX_LOCKS}, hashint8(target));
    IF target IS NULL
        OR first_page IS DISTINCT FROM (SELECT data FROM foldline.index_pages WHERE session = target AND key = 0) THEN
        RETURN false;
    END IF;
    DELETE FROM foldline.index_pages WHERE ctid = ANY (ARRAY(
        SELECT (SELECT ctid FROM foldline.index_pages WHERE session = target AND key = one) FROM unnest(removed) AS one
    ));
    INSERT INTO foldline.index_pages SELECT target, * FROM unnest(keys, pages)
        ON CONFLICT (session, key) DO UPDATE SET data = excluded.data;
    RETURN true;
END $$;
"""

FUNCTIONS = _LISTING_FUNCTIONS + _LOG_FUNCTIONS + _INDEX_FUNCTIONS
