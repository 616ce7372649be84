"""Addresses, roles, poolers and servers that a store accepts or refuses."""

import socket
import traceback
from contextlib import ExitStack

import anyio
import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from foldline.kernel.stores import PostgresStore, StoreError, open_store
from foldline.kernel.stores.contract import CHECKS, extend, opened, run_check
from support.postgres import Relay, eventually, pgbouncer, pgbouncer_program, session_locks, sql

pytestmark = pytest.mark.anyio
needs_pgbouncer = pytest.mark.skipif(not pgbouncer_program(), reason="PgBouncer is not installed")


@pytest.mark.parametrize(
    ("table", "message"),
    [("orders (id int)", "not a Foldline store"), ("store_format AS SELECT 3 AS version", "has format 3.*Upgrade")],
)
async def test_a_schema_that_is_not_ours_or_is_newer_is_refused_and_unchanged(database, table, message):
    sql(database, f"CREATE SCHEMA foldline; CREATE TABLE foldline.{table}")
    with pytest.raises(StoreError, match=message):
        await PostgresStore(database).open()
    assert sql(database, "SELECT count(*) FROM pg_tables WHERE schemaname = 'foldline'") == [(1,)]


async def test_a_role_needs_only_an_empty_schema_of_its_own(url):
    sql(url, "CREATE ROLE app LOGIN")
    store = PostgresStore(url.replace("postgres@", "app@"))
    with pytest.raises(StoreError, match="must own the schema foldline"):
        await store.open()
    sql(url, "CREATE SCHEMA foldline AUTHORIZATION app")
    async with opened(store):
        assert await store.own("s")
        assert (await extend(store, "s", b"{}")).count == 1


async def test_a_read_only_server_is_refused_if_it_has_no_store_and_is_otherwise_read(url):
    read_only = PostgresStore(url + "?options=-cdefault_transaction_read_only%3Don")
    with pytest.raises(StoreError, match="read-only"):
        await read_only.open()
    async with opened(PostgresStore(url)) as store:
        head = await extend(store, "s", b"{}")
    async with opened(read_only):
        assert (await read_only.head("s"), len(await read_only.sessions("", 10))) == (head, 1)
        for write in read_only.own, read_only.delete, lambda name: extend(read_only, name, b"{}"):
            with pytest.raises(StoreError, match="is read-only"):
                await write("s")


async def test_a_read_only_store_keeps_an_index_in_memory_until_the_session_goes(url):
    read_only = PostgresStore(url + "?options=-cdefault_transaction_read_only%3Don")
    async with opened(PostgresStore(url)) as store, opened(read_only):
        head = await extend(store, "s", b"{}")
        assert await read_only.write_index("s", head, None, {0: b"first", 1: b"page", 2: b"page"})
        assert not await read_only.write_index("s", head, None, {0: b"stale"})
        assert await read_only.write_index("s", head, b"first", {0: b"second", 1: None})
        assert await read_only.read_index("s", [0, 1, 2]) == {0: b"second", 2: b"page"}
        await store.delete("s")
        assert await read_only.read_index("s", [0, 1, 2]) == {}
        assert not await read_only.write_index("s", head, None, {0: b"late"})


async def test_a_keyword_string_is_an_address(database, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keywords = make_conninfo(database, application_name="my app")
    assert "://" not in keywords
    async with opened(open_store(keywords)) as store, opened(open_store(database)) as other:
        assert await extend(store, "s", b"{}") == await other.head("s")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "address",
    [
        *(f"postgresql://me:{word}@127.0.0.1:PORT/db" for word in ("hunter2", "hunter2%zz", "a@hunter2", "a/hunter2")),
        "postgresql://127.0.0.1:PORT/db?password=hunter2",
        "postgresql://127.0.0.1:hunter2",
        "host=127.0.0.1 port=PORT password=hunter2",
        "host=127.0.0.1 port=PORT password='a hunter2'",
        "host=127.0.0.1 port=PORT password=a hunter2",
        "host=127.0.0.1 port=PORT dbname=app;password=hunter2",
        "host=127.0.0.1 port=PORT dbname= password=hunter2",
        "host=127.0.0.1 port=PORT dbname=postgresql://me:hunter2@127.0.0.1/db",
    ],
)
async def test_the_password_is_in_no_error_or_repr(address):
    with socket.socket() as closed, pytest.raises(StoreError, match=r"refused|malformed") as raised:
        closed.bind(("127.0.0.1", 0))
        store = PostgresStore(address.replace("PORT", str(closed.getsockname()[1])))
        assert "hunter2" not in repr(store)
        await store.open()
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


async def test_opening_a_silent_server_can_be_cancelled(url):
    with Relay(url) as relay:
        relay.flowing.clear()
        store = PostgresStore(relay.url + "?connect_timeout=1000")
        with anyio.move_on_after(0.1) as scope:
            await store.open()
        assert scope.cancelled_caught
        relay.flowing.set()
        async with opened(store):
            assert await store.own("s")


def traces(pooled_url):
    """What other clients of a pooler find on the server connections that it has."""
    with ExitStack() as stack:
        clients = [stack.enter_context(psycopg.connect(pooled_url)) for _ in range(8)]
        found = """SELECT name::text FROM pg_settings WHERE source = 'session' AND name <> 'application_name'
                   UNION ALL SELECT pg_listening_channels() UNION ALL SELECT name FROM pg_prepared_statements"""
        return [row for db in clients for row in db.execute(found)]


@needs_pgbouncer
@pytest.mark.parametrize("warm", [0, 2, 3])
@pytest.mark.parametrize("order", ["server_round_robin = 0", "server_round_robin = 1"])
async def test_a_pooler_in_transaction_mode_is_refused_and_left_as_it_was(url, order, warm):
    with pgbouncer(url, "pool_mode = transaction", order) as pooled:
        with ExitStack() as stack:
            for _ in range(warm):
                stack.enter_context(psycopg.connect(pooled)).execute("SELECT 1")
        with pytest.raises(StoreError, match=r"transaction mode.*direct URL"):
            await PostgresStore(pooled).open()
        assert traces(pooled) == []
        assert sql(url, "SELECT * FROM pg_locks WHERE locktype = 'advisory'") == []
        assert sql(url, "SELECT * FROM pg_namespace WHERE nspname = 'foldline'") == []


@needs_pgbouncer
async def test_a_pooler_in_session_mode_keeps_the_contract_and_passes_nothing_on(url):
    with pgbouncer(url, "pool_mode = session") as pooled:
        for check in CHECKS:
            sql(url, "DROP SCHEMA IF EXISTS foldline CASCADE")
            await run_check(check, lambda: PostgresStore(pooled))
        assert (traces(pooled), session_locks(url)) == ([], 0)


@needs_pgbouncer
async def test_ownership_dies_with_its_process_behind_a_pooler(url, spawn):
    with pgbouncer(url, "pool_mode = session") as pooled:
        owner = spawn(pooled, "await store.open(); print(await store.own('s')); input()")
        assert (owner.stdout.readline(), session_locks(url)) == ("True\n", 1)
        owner.kill()
        await eventually(lambda: session_locks(url) == 0)


@needs_pgbouncer
async def test_a_pooler_with_two_connections_to_give_is_enough(url):
    with pgbouncer(url, "pool_mode = session", "default_pool_size = 2") as pooled:
        async with opened(PostgresStore(pooled)) as store:
            assert await extend(store, "s", b"{}") == await store.head("s")
