"""Deleted and redacted text leaves the files."""

import random
import sqlite3
import threading
from contextlib import closing

import anyio
import pytest

from foldline.kernel.stores import EMPTY, NotScrubbed, Rewrite, SQLiteStore, StoreError
from foldline.kernel.stores.contract import chained, extend, opened
from foldline.kernel.stores.sqlite import scrub
from support.sqlite import files, sql

pytestmark = pytest.mark.anyio

NAMES = [f"secret{n:02}" for n in range(20)]


def on_disk(path, text):
    return any(text in data for data in files(path.parent).values())


async def interleave(store, names, appends, seed=1):
    """Interleaved sessions split pages, which leaves stray copies of rows."""
    chance = random.Random(seed)
    for _ in range(appends):
        name = chance.choice(names)
        bodies = [name.encode() * chance.choice([2, 10, 30, 100, 600]) for _ in range(3)]
        await extend(store, name, *bodies, label=name)


@pytest.mark.slow
async def test_sqlites_own_secure_delete_would_leave_text(path, monkeypatch):
    """So the tests below do have strays to remove."""
    monkeypatch.setattr(scrub._Sweep, "_zero_unused", lambda *arguments: None)
    left = []
    async with opened(SQLiteStore(path)) as store:
        await interleave(store, NAMES, 600)
        for name in NAMES:
            await store.delete(name)
            left.append(on_disk(path, name.encode()))
    assert any(left)


@pytest.mark.parametrize("setting", ["", pytest.param("PRAGMA auto_vacuum = INCREMENTAL", marks=pytest.mark.slow)])
async def test_deleting_leaves_nothing_in_tables_index_or_files(path, setting):
    async with opened(SQLiteStore(path)) as store:
        await interleave(store, NAMES, 600)
    with closing(sqlite3.connect(path)) as db:
        db.executescript(setting and f"{setting}; VACUUM")
    async with opened(SQLiteStore(path)) as store:
        for name in NAMES:
            head = await extend(store, name, b"{}", blob=name.encode())
            await store.write_index(name, head, None, {0: name.encode()})
            await store.set_metadata(name, {"title": name})
        for name in NAMES:
            await store.delete(name)
            assert not on_disk(path, name.encode())
    for table in "sessions", "events", "blobs", "blob_uses", "index_pages", "metadata", "listing":
        assert sql(path, f"SELECT * FROM {table}") == []


async def test_a_large_store_is_scrubbed_while_others_write_to_it(path):
    others = [f"other{n}" for n in range(6)]
    async with opened(SQLiteStore(path)) as store, opened(SQLiteStore(path)) as other:
        await extend(store, "ballast", *[b"x" * 100_000] * 180)
        await interleave(other, NAMES[:6] + others, 400)
        for n, name in enumerate(NAMES[:6]):
            async with anyio.create_task_group() as group:
                group.start_soon(interleave, other, others, 30, n)
                await store.delete(name)
            assert not on_disk(path, name.encode())
        for name in others:
            rows = await store.read(name, 1, 10_000)
            assert rows == chained(EMPTY, [row.body for row in rows], name)
    assert sql(path, "PRAGMA integrity_check") == [("ok",)]


async def test_a_commit_need_not_wait_for_a_scrub_and_brings_no_text_back(path, monkeypatch):
    sweeping, written, zero_unused = threading.Event(), threading.Event(), scrub._Sweep._zero_unused

    def paused(*arguments):
        sweeping.set()
        assert written.wait(20)
        zero_unused(*arguments)

    monkeypatch.setattr(scrub._Sweep, "_zero_unused", paused)
    async with opened(SQLiteStore(path)) as store:
        await interleave(store, NAMES, 600)
        async with anyio.create_task_group() as group:
            group.start_soon(store.delete, *NAMES[::2])
            await anyio.to_thread.run_sync(sweeping.wait)
            for name in NAMES[1::2]:  # Each page that this writes to the log has whatever strays it had in the file.
                await store.fork(name, f"{name}-fork", await store.head(name))
            with closing(sqlite3.connect(path)) as db, db:
                db.execute("UPDATE events SET digest = randomblob(32)")
            written.set()
        await interleave(store, NAMES[1::2], 50)
        assert not any(on_disk(path, name.encode()) for name in NAMES[::2])


async def test_a_rewrite_leaves_no_old_body_digest_or_metadata(path):
    async with opened(SQLiteStore(path)) as store:
        await interleave(store, NAMES[:4], 300)
        old = await store.read("secret01", 1, 10_000)
        await store.set_metadata("secret01", {"title": "hunter2"})
        clean = chained(EMPTY, [b"clean"] * len(old))
        await store.rewrite([Rewrite("secret01", await store.head("secret01"), clean, {})])
        data = b"".join(files(path.parent).values())
    assert not any(text in data for text in [b"secret01" * 2, b"hunter2", *(row.digest for row in old)])


async def test_deleting_says_when_a_reader_keeps_the_bytes_on_disk(path, monkeypatch):
    monkeypatch.setattr(scrub, "SCRUB_SECONDS", 0)
    async with opened(SQLiteStore(path)) as store:
        await extend(store, "s", b"secret")
        with closing(sqlite3.connect(path)) as backup:
            backup.executescript("BEGIN; SELECT * FROM events")
            with pytest.raises(NotScrubbed, match="deleted, but its bytes are still"):
                await store.delete("s")
            assert await store.head("s") == EMPTY
        await store.delete()
        assert not on_disk(path, b"secret")


async def test_a_delete_that_fails_removes_no_session_and_does_not_say_that_it_did(path):
    async with opened(SQLiteStore(path)) as store:
        heads = [await extend(store, name, b"text") for name in "ab"]
        sql(path, "CREATE TRIGGER fail AFTER DELETE ON sessions WHEN OLD.id = 'b' BEGIN SELECT RAISE(ABORT, 'no'); END")
        with pytest.raises(StoreError) as raised:
            await store.delete("a", "b")
        assert not isinstance(raised.value, NotScrubbed) and "deleted" not in str(raised.value)
        assert [await store.head(name) for name in "ab"] == heads
