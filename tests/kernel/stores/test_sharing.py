"""What holds for both stores when processes, and many sessions, share one."""

import asyncio
import sys
import threading

import anyio
import pytest

from foldline.kernel.stores import EMPTY, Row, StoreError, open_store
from foldline.kernel.stores.contract import chained, extend, opened

pytestmark = pytest.mark.anyio
one_backend = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@one_backend
async def test_ownership_dies_with_its_process_though_a_forked_child_lives_on(spec, spawn):
    owner = spawn(
        spec,
        """
        await store.open()
        owned = await store.own("s")
        if os.fork() == 0:
            print(owned)
        sys.stdin.read()
        os._exit(0)""",
    )
    assert owner.stdout.readline() == "True\n"
    async with opened(open_store(spec)) as store:
        assert not await store.own("s")
        owner.kill()
        owner.wait()
        with anyio.fail_after(10):
            while not await store.own("s"):  # PostgreSQL needs a moment to see the socket close.
                await anyio.lowlevel.checkpoint()


@one_backend
async def test_processes_that_create_the_store_at_once_all_succeed(spec, spawn):
    body = """
        print(input())
        input()
        async with opened(store):
            await extend(store, str(os.getpid()), b"{}")"""
    processes = [spawn(spec, body) for _ in range(4)]
    for process in processes:
        print("ready", file=process.stdin, flush=True)
        assert process.stdout.readline() == "ready\n"
    for process in processes:
        print("go", file=process.stdin, flush=True)
    assert [process.wait() for process in processes] == [0] * 4
    async with opened(open_store(spec)) as store:
        assert len(await store.sessions("", 10)) == 4


async def test_one_sessions_failure_does_not_fail_those_committed_with_it(spec):
    failed = []

    async def write(n):
        rows = [Row(1, bytes(32), object())] if n == 20 else chained(EMPTY, [b"{}"])
        try:
            await store.append(f"s{n}", EMPTY, rows)
        except StoreError:
            failed.append(n)

    async with opened(open_store(spec)) as store:
        async with anyio.create_task_group() as group:
            for n in range(40):
                group.start_soon(write, n)
        assert failed == [20]
        assert len(await store.sessions("", 100)) == 39


@one_backend
async def test_thousands_of_sessions_are_owned_at_once(spec):
    names = [f"s{n}" for n in range(2000)]
    async with opened(open_store(spec)) as store, opened(open_store(spec)) as other:
        assert all(await asyncio.gather(*map(store.own, names)))
        assert not any(await asyncio.gather(*map(other.own, names)))
        await asyncio.gather(*map(store.release, names))
        assert all(await asyncio.gather(*map(other.own, names)))


@one_backend
@pytest.mark.parametrize("method", ["open", "aclose"])
async def test_opening_or_closing_that_asyncio_cancels_leaves_no_thread(spec, method):
    before = set(threading.enumerate())
    store = open_store(spec)
    if method == "aclose":
        await store.open()
    task = asyncio.create_task(getattr(store, method)())
    await anyio.lowlevel.checkpoint()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()
    async with opened(store):
        await extend(store, "s", b"{}")


async def test_a_store_says_when_it_is_closed_or_opened_twice(spec):
    store = open_store(spec)
    async with opened(store):
        with pytest.raises(StoreError, match="already open"):
            await store.open()
    for call in store.own, store.head:
        with pytest.raises(StoreError, match="not open"):
            await call("s")
    await store.release("s")


@pytest.mark.parametrize(
    ("given", "message"), [("mysql://me:secret@127.0.0.1/db", "No store has mysql:// URLs"), ("", "path is empty")]
)
def test_what_names_no_store_is_refused(given, message):
    with pytest.raises(StoreError, match=message) as raised:
        open_store(given)
    assert "secret" not in str(raised.value)


def test_a_store_is_taken_as_it_is_and_other_objects_are_refused():
    store = open_store(":memory:")
    assert open_store(store) is store
    with pytest.raises(TypeError, match="not NoneType"):
        open_store(None)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "foldline.kernel.stores.postgres.server", raising=False)
    with pytest.raises(StoreError, match=r"foldline\[postgres\]"):
        open_store("postgres://127.0.0.1/db")
