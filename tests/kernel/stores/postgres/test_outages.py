"""Servers that restart, fail over, block, fall silent or are full."""

import logging
from contextlib import ExitStack, suppress

import anyio
import psycopg
import pytest
from anyio.to_thread import run_sync

from foldline.kernel.stores import EMPTY, PostgresStore, Rewrite, StoreError
from foldline.kernel.stores.contract import chained, extend, opened
from support.postgres import CONNECTIONS, Cluster, Relay, drop_connections, eventually, session_locks, sql

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def _nothing_is_printed(capfd, caplog):
    yield
    assert [record for record in caplog.get_records("call") if record.levelno >= logging.WARNING] == []
    assert capfd.readouterr().err == ""


def waiting(url):
    return sql(url, f"SELECT count(*) {CONNECTIONS} AND wait_event_type = 'Lock'")[0][0]


@pytest.mark.parametrize("committed", [True, False])
async def test_a_write_whose_outcome_is_unknown_is_made_exactly_once(url, committed):
    with Relay(url) as relay:
        relay.deliver = committed

        async def cut(at, write):
            relay.cut_at = at
            result = await write
            assert relay.cut_at is None
            return result

        async with opened(PostgresStore(relay.url)) as store:
            first = await extend(store, "s", b"first")
            head = await cut(b"second", extend(store, "s", b"second"))
            await cut(b"the copy", store.fork("s", "the copy", head))
            for name in "s", "the copy":
                assert [row.body for row in await store.read(name, 1, 10)] == [b"first", b"second"]
            assert await cut(b"a page", store.write_index("s", head, None, {0: b"a page"}))
            await cut(b"erased", store.rewrite([Rewrite("s", head, chained(first, [b"erased"]))]))
            assert [row.body for row in await store.read("s", 1, 10)] == [b"first", b"erased"]


async def test_calls_wait_out_a_restart_and_ownership_is_taken_again(cluster, url):
    async with opened(PostgresStore(url)) as store:
        assert await store.own("s")
        head = await extend(store, "s", b"before")
        cluster.crash()
        async with anyio.create_task_group() as group:
            group.start_soon(store.append, "s", head, chained(head, [b"during"]))
            group.start_soon(store.read, "s", 1, 1)
            await run_sync(cluster.start)
        async with opened(PostgresStore(url)) as other:
            assert [row.body for row in await other.read("s", 1, 10)] == [b"before", b"during"]
            assert not await other.own("s")


async def test_a_long_outage_is_an_error_and_the_store_recovers_after_it(cluster, url, impatient):
    async with opened(PostgresStore(url)) as store:
        assert await store.own("s")
        cluster.crash()
        try:
            with pytest.raises(StoreError, match=r"unreachable.*refused"):
                await store.append("s", EMPTY, chained(EMPTY, [b"lost"]))
            await store.release("s")
        finally:
            cluster.start()
        assert await store.own("s")
        assert (await extend(store, "s", b"after")).count == 1


async def test_two_hosts_lead_to_the_primary_after_a_restart_a_switch_and_a_failover(private_servers):
    with Cluster() as first, Cluster(standby_of=first) as second:
        url = f"postgresql://postgres@127.0.0.1:{second.port},127.0.0.1:{first.port}/postgres"
        async with opened(PostgresStore(url)) as store, opened(PostgresStore(url)) as other:
            heard = []
            other.listen(heard.append)
            assert await store.own("s")
            await extend(store, "s", b"before")

            for recover, primary in (first.start, first), (second.promote, second):
                first.stop()
                async with anyio.create_task_group() as group:
                    group.start_soon(extend, store, "s", b"during")
                    await run_sync(recover)
                assert session_locks(primary.url) == 1

            # The old primary comes back on its own timeline and takes writes, until it is told not to.
            first.start()
            sql(second.url, "ALTER SYSTEM SET default_transaction_read_only = on")
            sql(second.url, "SELECT pg_reload_conf()")
            await eventually(lambda: sql(second.url, "SHOW transaction_read_only") == [("on",)])
            head = await extend(other, "moved", b"after")
            await eventually(lambda: session_locks(first.url) == 1)  # Its owner moves too, with nothing to write.
            assert await store.head("moved") == await other.head("moved") == head
            with anyio.fail_after(20):
                while not heard:
                    await store.signal(b"hello")
                    await anyio.sleep(0.02)


async def test_a_store_opened_on_a_standby_reads_and_writes_once_that_is_promoted(private_servers):
    with Cluster() as primary:
        async with opened(PostgresStore(primary.url)) as store:
            head = await extend(store, "s", b"{}")
        with Cluster(standby_of=primary) as standby:
            async with opened(PostgresStore(standby.url)) as store:
                assert await store.head("s") == head
                with pytest.raises(StoreError, match="is read-only"):
                    await store.own("s")
                standby.promote()
                assert await store.own("s")
                assert (await extend(store, "s", b"{}")).count == 2


async def test_a_blocked_call_can_be_cancelled_and_otherwise_fails_with_the_reason(url, impatient):
    async with opened(PostgresStore(url)) as store:
        head = await extend(store, "s", b"{}")
        assert await store.own("s")
        calls = [
            lambda: store.append("s", head, chained(head, [b"{}"])),
            lambda: store.read("s", 1, 1),
            lambda: store.delete("s"),
            lambda: store.own("t"),
        ]

        async def fails(call):
            with anyio.move_on_after(0.05) as scope:
                await call()
            assert scope.cancelled_caught
            with pytest.raises(StoreError, match="holds a lock"):
                await call()

        with psycopg.connect(url) as db:
            db.execute("LOCK foldline.sessions")
            for call in calls:
                await fails(call)
        assert (await store.head("s"), session_locks(url)) == (head, 1)


async def test_a_blocked_session_holds_up_no_other_and_goes_on_when_it_is_free(url):
    async with opened(PostgresStore(url)) as store:
        await extend(store, "blocked", b"1")
        async with anyio.create_task_group() as group:
            with psycopg.connect(url) as db:
                db.execute("SELECT FROM foldline.sessions FOR UPDATE")
                group.start_soon(extend, store, "blocked", b"2")
                await eventually(lambda: waiting(url))
                assert await store.own("free")
                for count in range(1, 10):
                    assert (await extend(store, "free", b"{}")).count == count
        assert (await store.head("blocked")).count == 2


async def test_a_silent_server_fails_every_call_and_says_which_may_have_been_made(url, impatient):
    async def fails(message, call, *arguments):
        with pytest.raises(StoreError, match=message):
            await call(*arguments)

    with Relay(url) as relay:
        async with opened(PostgresStore(relay.url)) as store:
            head = await extend(store, "s", b"1")
            relay.flowing.clear()
            async with anyio.create_task_group() as group:
                group.start_soon(fails, "in time.*may have been made", store.append, "s", head, chained(head, [b"2"]))
                await anyio.wait_all_tasks_blocked()
                await store.signal(b"nobody waits for this")
                for _ in range(30):
                    group.start_soon(fails, r"did not answer in time\.$", store.head, "s")
            relay.flowing.set()
            assert await store.own("s")


@pytest.mark.parametrize("trouble", ["silent", "blocked"])
async def test_closing_ends_the_calls_that_a_server_keeps_waiting(url, trouble):
    async def fails(call, *arguments):
        with pytest.raises(StoreError, match="closed before it answered"):
            await call(*arguments)

    with Relay(url) as relay, psycopg.connect(url) as db:
        store = PostgresStore(relay.url)
        await store.open()
        head = await extend(store, "s", b"1")
        assert await store.own("s")
        relay.flowing.clear() if trouble == "silent" else db.execute("LOCK foldline.sessions")
        with anyio.fail_after(15):
            async with anyio.create_task_group() as group:
                group.start_soon(fails, store.append, "s", head, chained(head, [b"2"]))
                group.start_soon(fails, store.own, "t")
                group.start_soon(fails, store.fork, "s", "copy", head)
                for _ in range(10):
                    group.start_soon(fails, store.head, "s")
                await anyio.wait_all_tasks_blocked()
                await store.aclose()
        relay.flowing.set()
        await eventually(lambda: sql(url, f"SELECT count(*) {CONNECTIONS}") == [(0,)])


async def test_a_full_server_is_named_at_once_and_one_connection_is_enough_to_work(private_servers):
    with Cluster("max_connections=6", "superuser_reserved_connections=0") as cluster, ExitStack() as others:
        async with opened(PostgresStore(cluster.url)):
            pass
        await eventually(lambda: sql(cluster.url, f"SELECT count(*) {CONNECTIONS}") == [(0,)])
        taken = []
        while len(taken) < 6:
            with suppress(psycopg.OperationalError):  # A connection that has just been closed still counts.
                taken.append(others.enter_context(psycopg.connect(cluster.url, autocommit=True)))
        store = PostgresStore(cluster.url)
        with pytest.raises(StoreError, match=r"too many clients.*max_connections"):
            await store.open()

        taken[0].execute("SELECT pg_terminate_backend(%s, 5000)", [taken[1].info.backend_pid])
        taken[1].close()
        async with opened(store):
            async with anyio.create_task_group() as group:
                for n in range(40):
                    group.start_soon(extend, store, f"s{n}", b"{}")
            assert len(await store.sessions("", 100)) == 40


async def test_a_store_that_loses_its_last_connection_to_a_full_server_says_so(url):
    sql(url, "CREATE ROLE crowded LOGIN; CREATE SCHEMA foldline AUTHORIZATION crowded")
    async with opened(PostgresStore(url.replace("postgres@", "crowded@"))) as store:
        sql(url, "ALTER ROLE crowded CONNECTION LIMIT 0")
        drop_connections(url)
        with anyio.fail_after(15), pytest.raises(StoreError, match="too many connections"):
            await store.own("s")
        sql(url, "ALTER ROLE crowded CONNECTION LIMIT 1")
        assert await store.own("s")
        assert (await extend(store, "s", b"{}")).count == 1
