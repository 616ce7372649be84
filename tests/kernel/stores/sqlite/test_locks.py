"""The store stays whole when its own process reads its files or forks, and when its files are taken away."""

import fcntl
import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from foldline.kernel.stores import EMPTY, Blob, SQLiteStore, StoreError
from foldline.kernel.stores.contract import chained, extend, opened
from foldline.kernel.stores.sqlite import file as sqlite_file
from support.sqlite import files, sql

pytestmark = pytest.mark.anyio


def bodies(path):
    return [body for (body,) in sql(path, "SELECT body FROM events")]


@pytest.mark.parametrize("visitor", ["foldline", "sqlite3"])
async def test_commits_survive_a_kill_after_the_process_read_the_stores_files(path, spawn, visitor):
    body = """
        await store.open()
        await store.own("s")
        await extend(store, "s", b"before")
        print(len([file.read_bytes() for file in store.path.parent.iterdir()]))
        input()
        await extend(store, "s", b"after")
        os.kill(os.getpid(), 9)"""
    worker = spawn(path, body)
    assert worker.stdout.readline() == "4\n"
    if visitor == "sqlite3":
        assert bodies(path) == [b"before"]
    else:
        async with opened(SQLiteStore(path)) as store:
            assert (await store.owned(["s"]), await store.own("s")) == ({"s"}, False)
    with open(f"{path}-shm", "r+b") as index, pytest.raises(BlockingIOError):
        fcntl.lockf(index, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 128)  # Whoever gets this resets the live index.
    worker.communicate("go\n")
    assert worker.returncode == -9
    assert bodies(path) == [b"before", b"after"]


async def test_reading_the_files_in_the_middle_of_a_commit_lets_no_other_writer_in(path, spawn):
    body = """
        from foldline.kernel.stores.sqlite import file
        async with opened(store):
            file.BUSY_SECONDS = 0
            print("open")
            input()
            try:
                print(await extend(store, "other", b"other"))
            except StoreError as error:
                print(error)"""
    answers = []

    class Nosy(bytes):
        def __conform__(self, protocol):  # SQLite calls this inside the transaction.
            files(path.parent)
            answers.append(other.communicate("go\n")[0])
            return b"blob"

    async with opened(SQLiteStore(path)) as store:
        other = spawn(path, body)
        assert other.stdout.readline() == "open\n"
        await store.append("s", EMPTY, chained(EMPTY, [b"mine"]), [Blob(1, "hash", Nosy())])
    assert "locked" in answers[0]
    assert bodies(path) == [b"mine"]


async def test_reading_the_files_in_the_middle_of_a_read_lets_no_checkpoint_change_it(path, spawn):
    body = """
        from foldline.kernel.stores.sqlite import scrub
        scrub.SCRUB_SECONDS = 0
        async with opened(store):
            try:
                await store.delete("s")
            except NotScrubbed:
                print("waits")"""
    answers = []

    class Nosy(int):
        def __sub__(self, size):  # The store calls this after the first row.
            files(path.parent)
            answers.append(spawn(path, body).stdout.read())
            return int(self) - size

    rows = chained(EMPTY, [b"%d" % n * 3000 for n in range(50)])
    async with opened(SQLiteStore(path)) as store:
        await store.append("s", EMPTY, rows)
        assert await store.read("s", 1, 50, max_bytes=Nosy(10**9)) == rows
    assert answers == ["waits\n"]


@pytest.mark.slow
async def test_refusing_a_database_that_this_process_uses_leaves_its_locks(path, spawn):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE mine (x)")
        with pytest.raises(StoreError, match="another program's"):
            await SQLiteStore(path).open()
        visit = (
            "\n        import sqlite3; db = sqlite3.connect(store.path); db.execute('SELECT * FROM mine'); db.close()"
        )
        assert spawn(path, visit).wait() == 0
        assert os.path.exists(f"{path}-wal")


def replace_with_copy(file):
    os.replace(shutil.copy(file, f"{file}.copy"), file)


@pytest.mark.parametrize("suffix", ["", "-wal", "-shm"])
@pytest.mark.parametrize("harm", [os.remove, replace_with_copy, lambda file: os.rename(file, f"{file}.moved")])
async def test_no_commit_is_acknowledged_into_a_file_that_is_no_longer_the_stores(path, suffix, harm):
    async with opened(SQLiteStore(path)) as store:
        head = await extend(store, "s", b"before")
        harm(f"{path}{suffix}")
        writes = (
            extend(store, "s", b"unsure"),
            extend(store, "s", b"refused"),
            store.fork("s", "fork", head),
            store.set_metadata("s", {"user": "u"}),
            store.delete("s"),
        )
        for write in writes:
            with pytest.raises(StoreError, match="deleted, moved or replaced"):
                await write
    if suffix or os.path.exists(f"{path}.moved"):  # What was acknowledged is in the database, wherever that now is.
        assert bodies(path if suffix else f"{path}.moved") in ([b"before"], [b"before", b"unsure"])


async def test_a_commit_is_refused_while_the_folder_is_elsewhere(tmp_path):
    (tmp_path / "here").mkdir()
    async with opened(SQLiteStore(tmp_path / "here" / "sessions.db")) as store:
        os.rename(tmp_path / "here", tmp_path / "there")
        with pytest.raises(StoreError, match="moved"):
            await extend(store, "s", b"unsure")
        os.rename(tmp_path / "there", tmp_path / "here")
        assert (await extend(store, "t", b"fine")).count == 1


@pytest.mark.parametrize("suffix", ["", "-wal", "-shm", "-owners"])
async def test_nobody_joins_a_store_that_has_lost_a_file_until_it_is_closed(path, suffix, monkeypatch):
    monkeypatch.setattr(sqlite_file, "DYING_SECONDS", 0)
    async with opened(SQLiteStore(path)) as store:
        head = await extend(store, "s", b"before")
        os.remove(f"{path}{suffix}")
        with pytest.raises(StoreError, match="Close every kernel"):
            await SQLiteStore(path).open()
    async with opened(SQLiteStore(path)) as store:
        assert await store.head("s") == (head if suffix else EMPTY)


async def test_a_backup_moved_over_an_open_store_is_not_spoilt_by_the_old_log(path, tmp_path):
    async with opened(SQLiteStore(tmp_path / "backup.db")) as store:
        await extend(store, "old", b"backed up")
    async with opened(SQLiteStore(path)) as store:
        await extend(store, "s", *[b"x" * 1000] * 100)
        os.replace(tmp_path / "backup.db", path)
    assert bodies(path) == [b"backed up"]


async def test_a_forked_child_is_refused_the_store_and_can_use_another(path, spawn):
    body = """
        async def child():
            for call in SQLiteStore(store.path).open(), store.open(), store.head("s"), store.own("free"):
                try:
                    await call
                except StoreError as error:
                    print("forked" in str(error))
            await store.release("s")
            await store.aclose()
            async with opened(SQLiteStore(f"{store.path}.other")) as other:
                print((await extend(other, "s", b"{}")).count)

        import multiprocessing
        async with opened(store), opened(SQLiteStore(store.path)) as other:
            await store.own("s")
            process = multiprocessing.get_context("fork").Process(target=anyio.run, args=[child])
            await anyio.to_thread.run_sync(process.start)
            process.join()
            print(await other.own("s"), (await extend(store, "s", b"{}")).count)"""
    assert spawn(path, body).stdout.read().split() == ["True"] * 4 + ["1", "False", "1"]


async def test_a_forked_child_that_exits_late_leaves_the_log_alone(path, spawn):
    body = """
        await store.open()
        await extend(store, "s", b"first")
        if os.fork() == 0:
            input()
            await store.aclose()
            import gc, sqlite3
            gc.collect()
            print(sum(isinstance(thing, sqlite3.Connection) for thing in gc.get_objects()), "left open")
            sys.exit()
        await store.aclose()"""
    parent = spawn(path, body)
    assert parent.wait() == 0
    killed = '\n        await store.open(); await extend(store, "s", b"second"); os.kill(os.getpid(), 9)'
    assert spawn(path, killed).wait() == -9
    said, _ = parent.communicate("go\n")  # It returns when the child, which shares the pipes, has exited.
    assert said == "2 left open\n"
    assert bodies(path) == [b"first", b"second"]


@pytest.mark.slow
async def test_processes_that_keep_reading_the_files_lose_no_commit_and_misread_nothing(path, spawn):
    body = """
        import contextlib, threading

        def read_files():
            while True:
                for suffix in "", "-shm", "-owners":
                    with contextlib.suppress(OSError):
                        open(f"{store.path}{suffix}").close()
                threading.Event().wait(0.0002)

        threading.Thread(target=read_files, daemon=True).start()
        me = str(os.getpid())
        for round in range(4):
            async with opened(store):
                for n in range(60):
                    head = await extend(store, me, me.encode() * 3000, b"small")
                    rows = await store.read(me, 1, head.count)
                    assert rows == chained(EMPTY, [row.body for row in rows])
                await store.fork(me, f"{me}-fork", head)
                await store.delete(f"{me}-fork")"""
    assert [worker.wait() for worker in [spawn(path, body) for _ in range(3)]] == [0] * 3
    assert sql(path, "SELECT count(*) FROM events") == [(3 * 4 * 60 * 2,)]
    assert sql(path, "PRAGMA integrity_check") == [("ok",)]
