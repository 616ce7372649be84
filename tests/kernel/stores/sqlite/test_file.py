import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from foldline.kernel.stores import PostgresStore, SQLiteStore, StoreError, open_store
from foldline.kernel.stores.contract import extend, opened
from foldline.kernel.stores.sqlite import file as sqlite_file
from support.sqlite import files, sql

pytestmark = pytest.mark.anyio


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


async def test_media_is_stored_once_however_many_sessions_have_it(path):
    async with opened(SQLiteStore(path)) as store:
        for n in range(5):
            await store.fork("s", f"fork{n}", await extend(store, "s", b"{}", blob=b"x" * 1_000_000))
    assert path.stat().st_size < 1_200_000


async def test_a_path_with_the_characters_of_a_uri_is_taken_as_it_is(tmp_path):
    await fill(tmp_path / "a?mode=memory#b %41.db")
    assert sql(tmp_path / "a?mode=memory#b %41.db", "SELECT id FROM sessions") == [("s",)]


async def test_the_write_ahead_log_stays_small(path):
    async with opened(SQLiteStore(path)) as store:
        for _ in range(40):
            await extend(store, "s", b"x" * 500_000)
            assert os.path.getsize(f"{path}-wal") < 5_500_000


@pytest.mark.parametrize(
    "given",
    [
        "password=hunter2",
        "Host=db;Username=app;Password=hunter2",
        "Server=db; Database=app; Pwd=hunter2",
        "'host=db password=hunter2'",
        "{'host': 'db', 'password': 'hunter2'}",
        " postgresql://app:hunter2@db/app",
        "jdbc:postgresql://db/app?password=hunter2",
        "postgresql+psycopg://app:hunter2@db/app",
        "postgresql:/app:hunter2@db/app",
        "DATABASE_URL=postgres://app:hunter2@db/app",
        "app:hunter2@db:5432/app",
        "sqlite:///hunter2.db",
        "file:hunter2.db?mode=ro",
        "hunter2.db\n",
        "hunter2\0.db",
        "${hunter2}",
        ":memory",
        "  ",
    ],
)
@pytest.mark.parametrize("make", [open_store, SQLiteStore, lambda text: open_store(Path(text))])
def test_what_is_plainly_no_path_is_refused_and_not_repeated(given, make):
    with pytest.raises(StoreError) as raised:
        make(given)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "given",
    [
        "host=db dbname=app password=hunter2",
        " password = 'hunter2; x' host = db",
        "user=app password=hunter2",
        "sslmode=require\nhost=/run/postgresql\npassword=hunter2",
        "dbname=app",
    ],
)
def test_a_libpq_keyword_string_names_postgresql(given):
    store = open_store(given)
    assert isinstance(store, PostgresStore)
    assert "hunter2" not in repr(store)
    for as_path in SQLiteStore, lambda text: open_store(Path(text)):
        with pytest.raises(StoreError, match="looks like a connection string"):
            as_path(given)


@pytest.mark.parametrize(
    "given",
    ["my chats.db", "user=7/chats.db", "host=a/chats.db", "me@example.com.db", "12:30.db", "passwords.db", "memory"],
)
def test_an_unusual_path_is_still_a_path(given):
    assert open_store(given).path == Path(given).resolve()
