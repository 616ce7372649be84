import os
import random
import sqlite3
from contextlib import closing

import pytest

from foldline.kernel.stores import SQLiteStore, StoreError
from foldline.kernel.stores.contract import extend, opened
from foldline.kernel.stores.sqlite import file as sqlite_file
from foldline.kernel.stores.sqlite import scrub

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


async def fill(path):
    async with opened(SQLiteStore(path)) as store:
        await extend(store, "s", b"one", b"two")


async def assert_refused_and_unchanged(path, message):
    before = files(path.parent)
    with pytest.raises(StoreError, match=message):
        await SQLiteStore(path).open()
    assert files(path.parent) == before


@pytest.mark.parametrize("touched", [False, True])
async def test_every_file_is_private_to_its_user(path, touched):
    if touched:
        path.touch(0o644)
    async with opened(SQLiteStore(path)) as store:
        await extend(store, "s", b"{}")
        modes = {file.name.removeprefix(path.name): file.stat().st_mode & 0o777 for file in path.parent.iterdir()}
    assert modes == dict.fromkeys(["", "-wal", "-shm", "-owners"], 0o600)


async def test_another_programs_database_is_refused(path):
    sql(path, "CREATE TABLE sessions (id)")
    await assert_refused_and_unchanged(path, "another program's database")


@pytest.mark.parametrize("text", ["x", "notes\n", "notes\n" * 1000])
async def test_a_file_that_is_no_database_is_refused(path, text):
    path.write_text(text)
    await assert_refused_and_unchanged(path, "not a Foldline store")


async def test_a_newer_format_is_refused(path):
    await fill(path)
    sql(path, "PRAGMA user_version = 3")
    await assert_refused_and_unchanged(path, "has format 3.*Upgrade")


async def test_a_truncated_file_is_called_damaged(path):
    await fill(path)
    os.truncate(path, 5000)
    await assert_refused_and_unchanged(path, "damaged")


async def test_a_missing_folder_or_a_folder_is_refused(tmp_path):
    with pytest.raises(StoreError, match=r"folder .* does not exist"):
        await SQLiteStore(tmp_path / "absent" / "sessions.db").open()
    with pytest.raises(StoreError, match="not a file"):
        await SQLiteStore(tmp_path).open()
    assert files(tmp_path) == {}


async def test_a_write_with_no_room_changes_nothing_and_can_be_repeated(path, spawn):
    body = """
        import resource
        async with opened(store):
            head = await extend(store, "s", b"before")
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
            for size in 200_000, 5_000_000:
                try:
                    await extend(store, "s", b"small", b"x" * size)
                except StoreError as error:
                    print("free space" in str(error), await store.head("s") == head)
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            await extend(store, "s", b"after")"""
    assert spawn(path, body).stdout.read() == "True True\n" * 2
    assert sql(path, "SELECT body FROM events") == [(b"before",), (b"after",)]


async def test_a_store_that_another_program_keeps_locked_says_so(path, monkeypatch):
    monkeypatch.setattr(sqlite_file, "BUSY_SECONDS", 0)
    async with opened(SQLiteStore(path)) as store:
        with closing(sqlite3.connect(path)) as db:
            db.execute("BEGIN IMMEDIATE")
            with pytest.raises(StoreError, match="locked"):
                await extend(store, "s", b"{}")
        assert (await extend(store, "s", b"{}")).count == 1


async def test_stores_on_one_file_by_any_path_exclude_each_other_and_keep_their_locks(path, spawn):
    link = path.with_name("link.db")
    link.symlink_to(path)
    async with opened(SQLiteStore(path)) as store:
        assert await store.own("s")
        async with opened(SQLiteStore(link)) as other:
            assert not await other.own("s")
            await other.release("s")
        body = """
        async with opened(store):
            print(await store.own("s"), await store.own("free"))"""
        assert spawn(path, body).stdout.read() == "False True\n"


async def test_deleting_leaves_nothing_in_tables_index_or_files(path):
    chance = random.Random(1)
    names = [f"secret{n:02}" for n in range(20)]
    async with opened(SQLiteStore(path)) as store:
        for _ in range(600):  # Interleaved sessions split pages, which leaves stray copies of rows.
            name = chance.choice(names)
            bodies = [name.encode() * chance.choice([2, 10, 30, 100, 600]) for _ in range(3)]
            await extend(store, name, *bodies, label=name)
        for name in names:
            await store.index(name, 0, await extend(store, name, b"{}", blob=name.encode()), [(1, [name, "shared"])])
        for name in names:
            assert await store.find(name, ["shared"], 5) == [1]
            await store.delete(name)
            assert not any(name.encode() in data for data in files(path.parent).values())
    with closing(sqlite3.connect(path)) as db:
        for table in "sessions", "events", "blobs", "blob_uses", "terms":
            assert db.execute(f"SELECT * FROM {table}").fetchall() == []


async def test_deleting_says_when_a_reader_keeps_the_bytes_on_disk(path, monkeypatch):
    monkeypatch.setattr(scrub, "SCRUB_SECONDS", 0)
    async with opened(SQLiteStore(path)) as store:
        await extend(store, "s", b"secret")
        with closing(sqlite3.connect(path)) as backup:
            backup.executescript("BEGIN; SELECT * FROM events")
            with pytest.raises(StoreError, match="deleted, but its bytes are still"):
                await store.delete("s")
        await store.delete("s")
        assert not any(b"secret" in data for data in files(path.parent).values())


async def test_media_is_stored_once_however_many_sessions_have_it(path):
    async with opened(SQLiteStore(path)) as store:
        for n in range(5):
            await store.fork("s", f"fork{n}", await extend(store, "s", b"{}", blob=b"x" * 1_000_000))
    assert path.stat().st_size < 1_200_000
