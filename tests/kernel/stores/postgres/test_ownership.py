"""Sessions stay with a living worker through lost connections, and never with a dead one's children."""

import anyio
import pytest

from foldline.kernel import Agent, RuntimeKernel
from foldline.kernel.stores import EMPTY, HeadMoved, PostgresStore
from foldline.kernel.stores.contract import chained, extend, opened
from foldline.providers import ScriptedProvider
from foldline.runtime import ToolCall
from support.postgres import CONNECTIONS, Relay, drop_connections, eventually, session_locks, sql

pytestmark = pytest.mark.anyio

HOLDER = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND classid::bigint < 1 << 30"  # Of a session's lock.


async def start_turn(store, session_id):
    assert await store.own(session_id)
    await store.append(session_id, EMPTY, chained(EMPTY, [b"{}"]), status="running")


async def test_an_idle_owner_retakes_its_locks(url):
    async with opened(PostgresStore(url)) as store:
        assert [await store.own(name) for name in "abc"] == [True] * 3
        await store.release("c")
        drop_connections(url)
        await eventually(lambda: session_locks(url) == 2)


@pytest.mark.parametrize("asks_first", ["own", "owned"])
async def test_others_leave_a_running_turn_to_a_worker_that_is_connecting_again(url, asks_first, monkeypatch):
    with Relay(url) as relay:
        async with opened(PostgresStore(relay.url)) as owner, opened(PostgresStore(url)) as other:
            await start_turn(owner, "s")

            async def owner_returns(seconds):
                monkeypatch.undo()
                relay.flowing.set()
                await eventually(lambda: session_locks(url) == 1)

            relay.flowing.clear()
            sql(url, "SELECT pg_terminate_backend(%s, 5000)", *sql(url, HOLDER)[0])
            assert session_locks(url) == 0
            monkeypatch.setattr(anyio, "sleep", owner_returns)
            if asks_first == "owned":
                assert await other.owned(["s"]) == {"s"}
            assert not await other.own("s")


async def test_a_dead_workers_sessions_cost_one_wait_in_all(url, monkeypatch):
    names, waits = ["a", "b", "c"], []
    async with opened(PostgresStore(url)) as dead:
        for name in names:
            await start_turn(dead, name)

    async def count(seconds):
        waits.append(seconds)

    async with opened(PostgresStore(url)) as store:
        monkeypatch.setattr(anyio, "sleep", count)
        assert ([await store.own(name) for name in names], len(waits)) == ([True] * 3, 1)


async def test_locks_are_taken_from_a_connection_that_only_the_server_still_believes_in(url):
    with Relay(url) as relay:
        async with opened(PostgresStore(relay.url)) as store:
            assert await store.own("s")
            before = sql(url, HOLDER)
            relay.reset_clients()
            await eventually(lambda: sql(url, HOLDER) not in ([], before))
            await store.release("s")
            assert session_locks(url) == 0


async def test_a_tool_that_outlasts_a_dropped_connection_keeps_its_result(url):
    started, finish = anyio.Event(), anyio.Event()

    async def charge() -> str:
        started.set()
        await finish.wait()
        return "receipt 991"

    agent = Agent(ScriptedProvider([ToolCall("c", "charge", "{}"), "Paid."]), tools=[charge])
    async with RuntimeKernel(agent, store=url) as worker, RuntimeKernel(agent, store=url) as other:
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: worker.process_turn("s", "Pay", turn_id="t"))
            await started.wait()
            drop_connections(url)
            await eventually(lambda: session_locks(url) == 1)
            assert (await other.read_turn("s", "t")).status == "running"
            finish.set()
        assert (await other.process_turn("s", "Pay", turn_id="t")).text == "Paid."
        assert [event.text for event in await other.read_events("s") if event.type == "tool_result"] == ["receipt 991"]


async def test_an_owner_that_cannot_connect_again_in_time_is_fenced_out(url):
    sql(url, "CREATE ROLE stale SUPERUSER LOGIN")
    async with opened(PostgresStore(url.replace("postgres@", "stale@"))) as stale, opened(PostgresStore(url)) as other:
        await start_turn(stale, "s")
        head = await stale.head("s")
        sql(url, "ALTER ROLE stale NOLOGIN")
        drop_connections(url)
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


async def test_a_forked_child_has_its_own_store_and_its_exit_leaves_the_parents_alone(url, spawn):
    parent = spawn(
        url,
        """
        import gc, threading
        await store.open()
        await store.own("parent")
        await extend(store, "parent", b"1")
        input("ready\\n")

        async def in_child():
            try:
                await store.head("parent")
            except StoreError as error:
                print(error)
            await store.aclose()
            async with opened(store):
                print(await store.own("parent"), await store.own("child"), (await extend(store, "child", b"1")).count)

        if not (child := os.fork()):
            thread = threading.Thread(target=anyio.run, args=[in_child])
            thread.start()
            thread.join()
            gc.collect()
            os._exit(0)
        os.waitpid(child, 0)
        print((await extend(store, "parent", b"2")).count)
        input()""",
    )
    assert parent.stdout.readline() == "ready\n"
    before = set(sql(url, f"SELECT pid {CONNECTIONS}"))
    print(file=parent.stdin, flush=True)
    assert "before the process forked" in parent.stdout.readline()
    assert [parent.stdout.readline() for _ in range(2)] == ["False True 1\n", "2\n"]
    assert before <= set(sql(url, f"SELECT pid {CONNECTIONS}"))
    assert session_locks(url) == 1


async def test_a_child_keeps_none_of_its_dead_parents_connections(url, spawn):
    body = """
        await store.open()
        await store.own("s")
        await store.head("s")
        if os.fork() == 0:
            print("forked")
        sys.stdin.read()
        os._exit(0)"""
    parent = spawn(url, body)
    assert parent.stdout.readline() == "forked\n"
    parent.kill()
    await eventually(lambda: sql(url, f"SELECT count(*) {CONNECTIONS}") == [(0,)])
