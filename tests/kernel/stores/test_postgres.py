import socket
import threading
import traceback
from contextlib import suppress
from select import select

import anyio
import pytest

from foldline.kernel.stores import EMPTY, HeadMoved, PostgresStore, StoreError
from foldline.kernel.stores.contract import chained, extend, opened
from foldline.kernel.stores.postgres import client
from support.postgres import Cluster, scratch_database, server_programs, sql

pytestmark = pytest.mark.anyio

CONNECTIONS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'foldline'"


@pytest.fixture
def anyio_backend():
    return "trio"


@pytest.fixture(scope="module")
def cluster(postgres_url):
    if not server_programs():
        pytest.skip("PostgreSQL's server programs are not installed")
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def url(cluster):
    with scratch_database(cluster.url) as url:
        yield url


class Relay:
    """Stands before a cluster, and cuts the connection at the next request that holds `cut_at`, or at its reply."""

    def __init__(self, port):
        self.cut_at = None
        self.deliver = True
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def _accept(self, port):
        with suppress(OSError):
            while client := self.listener.accept()[0]:
                server = socket.create_connection(("127.0.0.1", port))
                threading.Thread(target=self._carry, args=[client, server], daemon=True).start()

    def _carry(self, client, server):
        with client, server, suppress(OSError):
            while data := (source := select([client, server], [], [])[0][0]).recv(65536):
                if source is client and self.cut_at and self.cut_at in data:
                    self.cut_at = None
                    if self.deliver:
                        server.sendall(data)
                        server.recv(65536)
                    return
                (server if source is client else client).sendall(data)


@pytest.mark.parametrize("committed", [True, False])
async def test_a_write_whose_outcome_is_unknown_is_made_exactly_once(cluster, url, committed):
    relay = Relay(cluster.port)
    relay.deliver = committed
    with relay.listener:
        async with opened(PostgresStore(url.replace(f":{cluster.port}", f":{relay.port}"))) as store:
            await extend(store, "s", b"first")
            relay.cut_at = b"second"
            head = await extend(store, "s", b"second")
            assert relay.cut_at is None
            relay.cut_at = b"the copy"
            await store.fork("s", "the copy", head)
            assert relay.cut_at is None
            for name in "s", "the copy":
                assert [row.body for row in await store.read(name, 1, 10)] == [b"first", b"second"]


async def test_calls_wait_out_a_restart_and_ownership_is_taken_again(cluster, url):
    async with opened(PostgresStore(url)) as store:
        assert await store.own("s")
        head = await extend(store, "s", b"before")
        cluster.crash()
        async with anyio.create_task_group() as group:
            group.start_soon(store.append, "s", head, chained(head, [b"during"]))
            group.start_soon(store.read, "s", 1, 1)
            await anyio.to_thread.run_sync(cluster.start)
        async with opened(PostgresStore(url)) as other:
            assert [row.body for row in await other.read("s", 1, 10)] == [b"before", b"during"]
            assert not await other.own("s")


async def test_a_long_outage_is_an_error_and_the_store_recovers_after_it(cluster, url, monkeypatch):
    async with opened(PostgresStore(url)) as store:
        assert await store.own("s")
        cluster.crash()
        try:
            with monkeypatch.context() as patch, pytest.raises(StoreError, match="unreachable"):
                patch.setattr(client, "PATIENCE_SECONDS", 0.1)
                await store.append("s", EMPTY, chained(EMPTY, [b"lost"]))
            await store.release("s")
        finally:
            cluster.start()
        assert await store.own("s")
        assert (await extend(store, "s", b"after")).count == 1


async def test_an_owner_that_lost_its_connection_is_fenced_out(url):
    sql(url, "CREATE ROLE stale SUPERUSER LOGIN")
    async with opened(PostgresStore(url.replace("postgres@", "stale@"))) as stale, opened(PostgresStore(url)) as other:
        assert await stale.own("s")
        head = await extend(stale, "s", b"first")
        sql(url, "ALTER ROLE stale NOLOGIN")
        sql(url, f"SELECT pg_terminate_backend(pid, 5000) {CONNECTIONS}")
        assert await other.own("s")
        sql(url, "ALTER ROLE stale LOGIN")
        await extend(other, "s", b"second")
        with pytest.raises(HeadMoved):
            await stale.append("s", head, chained(head, [b"stale"]))
        await stale.release("s")
        assert not await stale.own("s")


async def test_many_sessions_share_a_few_connections(database):
    async with opened(PostgresStore(database)) as store:
        async with anyio.create_task_group() as group:
            for n in range(200):
                group.start_soon(store.own, f"s{n}")
                group.start_soon(extend, store, f"s{n}", b"{}")
        assert 2 <= sql(database, f"SELECT count(*) {CONNECTIONS}")[0][0] <= 5


async def test_deleting_leaves_no_row_in_any_table(database):
    async with opened(PostgresStore(database)) as store:
        await store.index("s", 0, await extend(store, "s", b"{}", blob=b"image"), [(1, ["term"])])
        await store.delete("s")
    tables = sql(database, "SELECT tablename FROM pg_tables WHERE schemaname = 'foldline'")
    assert [name for (name,) in tables if sql(database, f"TABLE foldline.{name}")] == ["store_format"]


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
        assert (await extend(store, "s", b"{}")).count == 1


async def test_a_read_only_server_is_refused(url):
    with pytest.raises(StoreError, match="read-only"):
        await PostgresStore(url + "?options=-cdefault_transaction_read_only%3Don").open()


@pytest.mark.parametrize("password", ["hunter2", "hunter2%zz", "a@hunter2", "a/hunter2"])
async def test_the_password_is_in_no_error_or_repr(password):
    with socket.socket() as closed, pytest.raises(StoreError, match=r"refused|malformed") as raised:
        closed.bind(("127.0.0.1", 0))
        store = PostgresStore(f"postgresql://me:{password}@127.0.0.1:{closed.getsockname()[1]}/db")
        assert "hunter2" not in repr(store)
        await store.open()
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
