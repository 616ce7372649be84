"""Stores of format 1, and stores that cannot be written."""

import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from foldline.kernel.stores import SQLiteStore, StoreError
from foldline.kernel.stores.contract import extend, opened
from support.sqlite import files, sql

pytestmark = pytest.mark.anyio

FORMAT_1 = Path(__file__).parents[2] / "stored_format_1.sqlite"


@pytest.fixture
def old(path):
    shutil.copyfile(FORMAT_1, path)
    return path


async def facts(store):
    """Each session's status, parent and relatives. A sub-agent's id loses its random end."""
    return {
        info.session_id.partition("-")[0]: (info.status, info.parent, await store.relatives(info.session_id))
        for info in await store.sessions("", 10, subagents=True, order="recent")
    }


FACTS = {
    "s": ("awaiting_approval", "", ["fork"]),
    "fork": ("completed", "", ["s"]),
    "s/agent": ("completed", "s", []),
}


def shape(path):
    names = sql(path, "SELECT type, name FROM sqlite_master ORDER BY name")
    return names, sql(path, "PRAGMA table_info(sessions)"), sql(path, "PRAGMA user_version")


async def test_opening_migrates_and_changes_no_event(old, tmp_path):
    before = sql(old, "SELECT * FROM events"), sql(old, "SELECT key, id, events, digest, updated_at FROM sessions")
    async with opened(SQLiteStore(old)) as store, opened(SQLiteStore(tmp_path / "new.db")):
        assert await facts(store) == FACTS
    assert (
        sql(old, "SELECT * FROM events"),
        sql(old, "SELECT key, id, events, digest, changed_at FROM sessions"),
    ) == before
    assert shape(old) == shape(tmp_path / "new.db")


async def test_a_turn_with_no_end_is_running_and_a_damaged_session_stops_nothing(old):
    sql(old, "DELETE FROM events WHERE place = (SELECT key << 32 | events FROM sessions WHERE id = 's')")
    sql(old, "UPDATE events SET body = substr(body, 1, 30) || x'ff' WHERE place >> 32 = 2")
    sql(old, "UPDATE events SET body = NULL, digest = 7 WHERE place >> 32 = 3")
    async with opened(SQLiteStore(old)) as store:
        assert await facts(store) == {"s": ("running", "", []), "s/agent": ("", "s", []), "fork": ("", "", [])}


async def test_a_damaged_page_does_not_stop_the_migration(old):
    [(size,)] = sql(old, "PRAGMA page_size")
    [(last,)] = sql(old, "SELECT digest FROM sessions WHERE id = 'fork'")
    data = bytearray(old.read_bytes())
    data[data.rindex(last + b'{"type"') // size * size] = 0xFF
    old.write_bytes(data)
    async with opened(SQLiteStore(old)) as store:
        assert (await facts(store)).keys() == FACTS.keys()
        assert len(await store.read("s", 1, 5)) == 5


@pytest.mark.slow
async def test_workers_that_start_at_once_migrate_once(old, spawn):
    body = """
        print("ready")
        input()
        async with opened(store):
            await extend(store, str(os.getpid()), b"{}")"""
    workers = [spawn(old, body) for _ in range(3)]
    assert [worker.stdout.readline() for worker in workers] == ["ready\n"] * 3
    for worker in workers:
        print("go", file=worker.stdin, flush=True)
    assert [worker.wait() for worker in workers] == [0] * 3
    assert sql(old, "SELECT count(*) FROM listing") == [(6,)]


async def test_a_migration_that_is_killed_half_way_leaves_format_1(old, spawn):
    before = shape(old)
    body = """
        from foldline.kernel.stores.sqlite import schema
        schema._record = lambda *arguments: os.kill(os.getpid(), 9)
        await store.open()"""
    assert spawn(old, body).wait() == -9
    assert shape(old) == before
    async with opened(SQLiteStore(old)) as store:
        assert await facts(store) == FACTS


# A statement from each transaction with which the release that wrote format 1 changes a store.
OLD_WRITES = [
    "INSERT INTO sessions (id, events, digest, updated_at) VALUES ('new', 0, zeroblob(32), 0)",
    "UPDATE sessions SET events = events, digest = digest, updated_at = 1 WHERE id = 's'",
    "INSERT INTO search (search, rowid, terms) SELECT 'delete', 1, '' WHERE false",
    "UPDATE sessions SET indexed = 1 WHERE id = 's' AND indexed = 0 AND salt = x''",
]


async def test_a_worker_of_the_old_release_that_has_the_store_open_can_no_longer_write(old):
    with closing(sqlite3.connect(old, isolation_level=None)) as worker:
        for statement in OLD_WRITES:
            worker.execute(statement)
        async with opened(SQLiteStore(old)):
            for statement in OLD_WRITES:
                with pytest.raises(sqlite3.OperationalError, match=r"no (such|column)"):
                    worker.execute(statement)


@pytest.fixture
def public():
    """A folder that, unlike `tmp_path`, an unprivileged user can reach."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)
        Path(name).chmod(0o700)


READER = """
        from foldline.kernel import RuntimeKernel
        async with RuntimeKernel(store=":memory:") as kernel:  # Imports what the other user may be unable to.
            await kernel.import_messages("s", [{"role": "user", "content": "Hello"}])
            await kernel.search_history("s", "Hello")
        if os.geteuid() == 0:
            os.setuid(65534)
        async with RuntimeKernel(store=store) as kernel:
            print((await store.info("s")).status, (await kernel.read_turn("s", "t1")).status)
            print((await kernel.verify_session("s")).events, len(await kernel.export_messages("s")) > 0)
            print("ORD_3" in (await kernel.search_history("s", "ORD_3"))[0].text)
            for write in kernel.pin("s", "Rule"), kernel.delete_session("s"), store.set_metadata("s", {}):
                try:
                    await write
                except StoreError as error:
                    print("is read-only" in str(error))"""


@pytest.mark.parametrize(
    ("version", "copied", "file_mode", "folder_mode"),
    [
        (1, [""], 0o444, 0o555),
        pytest.param(1, ["", "-wal"], 0o444, 0o777, marks=pytest.mark.slow),
        pytest.param(2, [""], 0o666, 0o555, marks=pytest.mark.slow),
        (2, ["", "-wal", "-shm", "-owners"], 0o444, 0o555),
    ],
)
async def test_a_read_only_copy_is_read_and_left_as_it_is(old, public, spawn, version, copied, file_mode, folder_mode):
    if version == 2:
        async with opened(SQLiteStore(old)):
            pass
    with closing(sqlite3.connect(old, isolation_level=None)) as db:
        [(events,)] = db.execute("SELECT events FROM sessions WHERE id = 's'")
        if "-wal" in copied:  # Only the log has the session's name.
            db.executescript("UPDATE sessions SET id = 'x' WHERE id = 's'; PRAGMA wal_checkpoint(TRUNCATE)")
            db.execute("UPDATE sessions SET id = 's' WHERE id = 'x'")
        for suffix in copied:
            os.chmod(shutil.copy(f"{old}{suffix}", public), file_mode)
    public.chmod(folder_mode)
    before = files(public)
    said = spawn(public / old.name, READER).stdout.read().split()
    assert said == ["awaiting_approval", "completed", str(events), *["True"] * 5]
    assert files(public) == before


async def test_not_even_root_migrates_a_file_that_nobody_may_write(old):
    old.chmod(0o444)
    async with opened(SQLiteStore(old)) as store:
        assert await facts(store) == FACTS
        with pytest.raises(StoreError, match="read-only"):
            await extend(store, "s", b"{}")
    assert files(old.parent) == {old.name: FORMAT_1.read_bytes()}
