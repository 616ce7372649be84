"""A store that the first release wrote. If one of these fails, fix the code and leave format_1.sql as it is."""

from pathlib import Path

import anyio
import psycopg
import pytest
from anyio.to_thread import run_sync

from foldline.kernel import Agent, RuntimeKernel
from foldline.kernel.stores import PostgresStore, StoreError
from foldline.kernel.stores.contract import extend, opened
from foldline.providers import ScriptedProvider
from support.postgres import CONNECTIONS, drop_connections, eventually, scratch_database, sql

pytestmark = pytest.mark.anyio

DUMP = Path(__file__).with_name("format_1.sql").read_text()
CHILD = "s/agent-7659f52b"
STATUSES = {
    "fork": "completed",
    "killed": "running",
    "no turn": "",
    "s": "awaiting_approval",
    CHILD: "completed",
    "s/not a child": "completed",
}
EVENTS = "SELECT * FROM foldline.events ORDER BY session, seq"
HEAD = "FROM foldline.sessions WHERE id = 's'"
_ROW = "'{1}', '{NULL}', ARRAY[bytea 'digest'], ARRAY[bytea 'body'], NULL, NULL, NULL, NULL"
# The writes of a worker of the first release, given the digest of the head of "s".
OLD_WRITES = {
    "append": f"SELECT foldline.append('{{s}}', '{{56}}', ARRAY[%(digest)s], {_ROW})",
    "create": f"SELECT foldline.append('{{new}}', '{{0}}', ARRAY[%(digest)s], {_ROW})",
    "fork": "SELECT foldline.fork('s', 'new', 56, %(digest)s)",
    "index": "SELECT foldline.index('s', 56, 56, %(digest)s, '{}', '{}')",
    "delete": "SELECT foldline.delete('s')",
}


@pytest.fixture
def old(url):
    sql(url, DUMP)
    return url


def version(url):
    return sql(url, "SELECT version FROM foldline.store_format")[0][0]


def waiting(url):
    return sql(url, "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'")[0][0]


async def listed(store):
    return {info.session_id: info for info in await store.sessions("", 100, subagents=True)}


async def test_events_stay_as_they_are_and_sessions_gain_statuses_parents_and_families(old):
    events = sql(old, EVENTS)
    times = dict(sql(old, "SELECT id, date_part('epoch', updated_at) FROM foldline.sessions"))
    async with opened(PostgresStore(old)) as store:
        sessions = await listed(store)
        assert {name: info.status for name, info in sessions.items()} == STATUSES
        assert {name: info.parent for name, info in sessions.items() if info.parent} == {CHILD: "s"}
        assert {name: info.updated_at for name, info in sessions.items()} == times
        assert [info.session_id for info in await store.sessions("", 10, statuses=["running"])] == ["killed"]
        assert [await store.relatives(name) for name in ("s", "fork", "killed")] == [["fork"], ["s"], []]
    assert (version(old), sql(old, EVENTS)) == (2, events)


async def test_every_session_verifies_and_goes_on(old):
    async with RuntimeKernel(Agent(ScriptedProvider(lambda request: "OK")), store=old) as kernel:
        assert "東京" in (await kernel.search_history("s", "東京"))[0].text
        for name in STATUSES:
            before = await kernel.verify_session(name)
            assert (await kernel.process_turn(name, "Thanks.")).text == "OK"
            assert (await kernel.verify_session(name)).events > before.events


async def test_a_migrated_schema_is_the_same_as_a_new_one(cluster, old):
    shape = """
        SELECT concat_ws(' ', table_name, column_name, data_type, column_default, collation_name, is_nullable)
        FROM information_schema.columns WHERE table_schema = 'foldline'
        UNION SELECT indexdef FROM pg_indexes WHERE schemaname = 'foldline'
        UNION SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'foldline'::regnamespace"""
    with scratch_database(cluster.url) as new:
        async with opened(PostgresStore(old)), opened(PostgresStore(new)):
            assert set(sql(old, shape)) == set(sql(new, shape))


async def test_workers_that_start_at_once_all_open_it(old):
    async def work(name):
        async with opened(PostgresStore(old)) as store:
            await extend(store, name, b"{}")

    async with anyio.create_task_group() as group:
        for name in "abcdef":
            group.start_soon(work, name)
    async with opened(PostgresStore(old)) as store:
        assert len(await store.sessions("", 100, subagents=True)) == len(STATUSES) + 6


async def test_a_migration_that_is_cut_off_at_its_last_step_changes_nothing(old):
    async def cut_off():
        with pytest.raises(StoreError, match="terminating connection"):
            await PostgresStore(old).open()

    before = sql(old, "TABLE foldline.sessions"), sql(old, "TABLE foldline.search")
    with psycopg.connect(old) as db:
        db.execute("TABLE foldline.store_format")
        async with anyio.create_task_group() as group:
            group.start_soon(cut_off)
            await eventually(lambda: sql(old, f"SELECT pid {CONNECTIONS} AND query LIKE 'ALTER%signal_secret%'"))
            drop_connections(old)
    assert (version(old), sql(old, "TABLE foldline.sessions"), sql(old, "TABLE foldline.search")) == (1, *before)
    async with opened(PostgresStore(old)) as store:
        assert (await listed(store)).keys() == STATUSES.keys()


@pytest.mark.parametrize("damage", ["body = NULL", "digest = NULL", "body = substr(body, 1, 30) || '\\xff00'::bytea"])
async def test_a_damaged_session_does_not_stop_it(old, damage):
    sql(old, f"UPDATE foldline.events SET {damage} WHERE session = (SELECT key {HEAD})")
    async with opened(PostgresStore(old)) as store:
        assert (await listed(store))["killed"].status == "running"
        assert len(await store.read("s", 1, 100)) == 56


@pytest.mark.parametrize("write", OLD_WRITES)
async def test_an_old_worker_can_write_nothing_even_with_a_call_that_is_under_way(old, write):
    [(digest,)] = sql(old, f"SELECT digest {HEAD}")
    events = sql(old, EVENTS)

    def fails():
        with pytest.raises(psycopg.DatabaseError):
            worker.execute(OLD_WRITES[write], {"digest": digest})

    async def migrate():
        async with opened(PostgresStore(old)):
            pass

    with psycopg.connect(old, autocommit=True, prepare_threshold=0) as worker:
        with worker.transaction(force_rollback=True):  # It works on format 1, and the connection now has its plans.
            assert worker.execute(OLD_WRITES[write], {"digest": digest}).fetchone()[0] in (True, "")
        async with anyio.create_task_group() as group:
            with psycopg.connect(old) as db:
                db.execute("TABLE foldline.store_format")
                group.start_soon(migrate)
                await eventually(lambda: waiting(old) == 1)
                group.start_soon(run_sync, fails)
                await eventually(lambda: waiting(old) == 2)
        fails()
    assert (sql(old, EVENTS), sql(old, "SELECT count(*) FROM foldline.sessions")) == (events, [(len(STATUSES),)])


async def test_the_tables_stay_with_their_owner_and_grants_when_an_administrator_migrates(url):
    sql(url, "CREATE ROLE shop LOGIN; CREATE ROLE auditor LOGIN")
    sql(url, f"GRANT CREATE ON DATABASE {url.rpartition('/')[2]} TO shop")
    shop, auditor = (url.replace("postgres@", f"{role}@") for role in ("shop", "auditor"))
    sql(shop, DUMP)
    sql(shop, "GRANT USAGE ON SCHEMA foldline TO auditor; GRANT SELECT ON ALL TABLES IN SCHEMA foldline TO auditor")
    async with opened(PostgresStore(auditor)) as reader:
        assert ((await listed(reader)).keys(), version(url)) == (STATUSES.keys(), 1)
        async with opened(PostgresStore(url)), opened(PostgresStore(shop)) as store:
            await extend(store, "new", b"{}")
        assert (await listed(reader)).keys() == {*STATUSES, "new"}
        with pytest.raises(StoreError, match="is read-only"):
            await reader.own("s")


async def test_one_that_is_read_only_can_be_listed_read_verified_and_searched(old):
    async with RuntimeKernel(store=old + "?options=-cdefault_transaction_read_only%3Don") as kernel:
        assert {"s", "fork"} < {info.session_id for info in await kernel.list_sessions()}
        assert len(await kernel.read_events("s")) == (await kernel.verify_session("s")).events == 56
        assert "東京" in (await kernel.search_history("s", "東京"))[0].text
        with pytest.raises(StoreError, match="is read-only"):
            await kernel.pin("s", "Be brief.")
    assert version(old) == 1
