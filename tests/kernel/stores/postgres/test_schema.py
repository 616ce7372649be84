"""What the schema's functions do when they race, and what its indexes spare."""

import json

import anyio
import psycopg
import pytest

from foldline.kernel.stores import HeadMoved, PostgresStore
from foldline.kernel.stores.contract import extend, opened
from foldline.kernel.stores.postgres import statements
from support.postgres import CONNECTIONS, eventually, scratch_database, sql

pytestmark = pytest.mark.anyio


async def test_deleting_leaves_no_row_in_any_table(database):
    async with opened(PostgresStore(database)) as store:
        assert await store.write_index("s", await extend(store, "s", b"{}", blob=b"image"), None, {0: b"page"})
        assert await store.set_metadata("s", {"user": "u1"})
        await store.delete("s")
    tables = sql(database, "SELECT tablename FROM pg_tables WHERE schemaname = 'foldline'")
    assert [name for (name,) in tables if sql(database, f"TABLE foldline.{name}")] == ["store_format"]


async def test_a_fork_or_an_index_that_waited_for_a_rewrite_copies_none_of_the_old_text(database):
    async def fork():
        with pytest.raises(HeadMoved):
            await store.fork("s", "copy", head)

    async def index():
        assert not await store.write_index("s", head, None, {0: b"secret"})

    async with opened(PostgresStore(database)) as store, anyio.create_task_group() as group:
        head = await extend(store, "s", b"secret")
        with psycopg.connect(database) as db:
            arguments = ["s"], [1], [head.digest], [None], [1], None, [b"new digest"], [b"erased"], [1]
            assert db.execute(statements.REWRITE, arguments).fetchall() == [(None,)]
            group.start_soon(fork)
            group.start_soon(index)
            await eventually(lambda: sql(database, f"SELECT count(*) {CONNECTIONS} AND wait_event_type = 'Lock'")[0][0])


@pytest.fixture(scope="module")
def crowded(postgres_url):
    """A store with 3,000 sessions, of which one in a hundred is running and one in a hundred is a rare user's."""

    async def create():
        async with opened(PostgresStore(url)):
            pass

    with scratch_database(postgres_url) as url:
        anyio.run(create)
        sql(
            url,
            """INSERT INTO foldline.sessions (id, events, digest, updated_at, status, parent, metadata)
               SELECT n, 0, '', n, CASE WHEN mod(n, 100) = 0 THEN 'running' ELSE 'completed' END, '',
                   jsonb_build_object('app', 'shop', 'user', CASE WHEN mod(n, 100) = 1 THEN 'few' ELSE 'most' END)
               FROM generate_series(1, 3000) AS n;
               SELECT foldline.enlist(key) FROM foldline.sessions""",
        )
        yield url


@pytest.mark.parametrize("order", ["id", "recent"])
@pytest.mark.parametrize(
    ("where", "statuses"),
    [
        ({}, []),
        ({"user": "most"}, []),
        ({"user": "few"}, []),
        ({}, ["running"]),
        ({"app": "shop", "user": "few"}, []),
        ({"user": "most"}, ["running"]),
    ],
)
def test_a_page_of_sessions_reads_little_more_than_itself(crowded, where, statuses, order):
    arguments = {"where": json.dumps(where), "statuses": statuses, "kinds": [False], "limit": 20}
    arguments |= {"after": "", "after_time": float("inf")}
    with psycopg.connect(
        crowded, options="-cenable_seqscan=off -cenable_sort=off -cplan_cache_mode=force_generic_plan"
    ) as db:
        assert len(db.execute(statements.sessions(2, order), arguments).fetchall()) == 20
        [(looked_up,)] = db.execute("SELECT pg_stat_get_xact_tuples_returned('foldline.sessions_pkey'::regclass)")
        assert 20 <= looked_up <= 30
