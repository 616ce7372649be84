"""The kernel on a store that is damaged, full, read-only or someone else's, and what deleting leaves behind."""

import random
import resource
import sqlite3
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg
import pytest

from foldline.kernel import Agent, CorruptLog, NotFound, RuntimeKernel, StoreError, TurnFailed
from foldline.kernel.stores import open_store
from foldline.providers import ScriptedProvider
from foldline.runtime import CheckpointRecorded, Media, ToolCall, ToolResult
from support.crashes import clerk, runs
from support.stores import *  # noqa: F403

pytestmark = pytest.mark.anyio

IMAGE = Media("image/png", random.Random(1).randbytes(1_000_000))


@pytest.fixture
def anyio_backend():
    return "trio"


@pytest.fixture
def agent(tmp_path):
    return clerk(tmp_path / "trace")


class Tables:
    """A store's tables, as someone with a database shell sees them. Rows are those of its first session."""

    def __init__(self, spec):
        self.postgres = spec.startswith("postgres")
        if self.postgres:
            self.db = psycopg.connect(spec, autocommit=True, options="-csearch_path=foldline -csynchronous_commit=off")
        else:
            self.db = sqlite3.connect(spec, isolation_level=None)
            self.db.execute("PRAGMA synchronous = OFF")
        self.where = "WHERE session = 1 AND seq = ?" if self.postgres else "WHERE place = (1 << 32) + ?"

    def __call__(self, statement, *arguments):
        cursor = self.db.execute(statement.replace("?", "%s") if self.postgres else statement, arguments)
        return cursor.fetchall() if cursor.description else []

    def get(self, seq, column="body"):
        return self(f"SELECT {column} FROM events {self.where}", seq)[0][0]

    def put(self, seq, value, column="body"):
        self(f"UPDATE events SET {column} = ? {self.where}", value, seq)


@pytest.fixture
def tables(spec):
    tables = Tables(spec)
    with closing(tables.db):
        yield tables


async def converse(kernel, topic="parcel", session="s"):
    """A turn with a call, then a fold. Returns the checkpoint's event."""
    await kernel.process_turn(session, f"charge for the {topic}" + " 東" * 400)
    assert (await kernel.compact_session(session, summarize=lambda span: f"About the {topic}.")).checkpoint_id
    return [event for event in await kernel.read_events(session) if isinstance(event, CheckpointRecorded)][-1]


async def named(kernel):
    with pytest.raises(CorruptLog) as raised:
        await kernel.verify_session("s")
    assert f"event {raised.value.seq}" in str(raised.value)
    return raised.value.seq


def flipped(data, place, bits=1):
    return data[:place] + bytes([data[place] ^ bits]) + data[place + 1 :]


def files(folder):
    return {file.name: file.read_bytes() for file in folder.glob("sessions.db*")}


async def test_a_changed_byte_in_any_event_is_named(spec, agent, tables):
    chance = random.Random(1)
    async with RuntimeKernel(agent, store=spec) as kernel:
        await converse(kernel)
        before = await kernel.verify_session("s")
        for seq in range(1, before.events + 1):
            for column in "body", "digest":
                data = tables.get(seq, column)
                for place in 0, *chance.sample(range(len(data)), 4), len(data) - 1:
                    tables.put(seq, flipped(data, place, chance.randrange(1, 256)), column)
                    assert await named(kernel) == seq
                tables.put(seq, data, column)
            label = tables.get(seq, "label")
            tables.put(seq, None if label else "checkpoint", "label")
            assert await named(kernel) == seq
            tables.put(seq, label, "label")
        assert await kernel.verify_session("s") == before


async def test_any_removed_event_is_named_the_last_included(spec, agent, tables):
    async with RuntimeKernel(agent, store=spec) as kernel:
        await converse(kernel)
        last = (await kernel.verify_session("s")).events
        for seq in range(1, last + 1):
            [row] = tables(f"DELETE FROM events {tables.where} RETURNING *", seq)
            assert await named(kernel) == seq
            tables(f"INSERT INTO events VALUES ({', '.join('?' * len(row))})", *row)
        for seq in range(last, 0, -1):
            tables(f"DELETE FROM events {tables.where}", seq)
            assert await named(kernel) == seq


async def test_a_head_that_was_moved_or_an_image_that_was_changed_is_named(spec, agent, tables):
    async with RuntimeKernel(agent, store=spec) as kernel:
        await kernel.process_turn("s", ["See this.", IMAGE])
        last = (await kernel.verify_session("s")).events
        tables("UPDATE sessions SET events = ?, digest = ?", last - 1, tables.get(last - 1, "digest"))
        assert await named(kernel) == last
        tables("UPDATE blobs SET data = ?", flipped(IMAGE.data, 500))
        assert await named(kernel) == 3
        tables("DELETE FROM blobs")
        assert await named(kernel) == 3


@pytest.mark.parametrize(
    "spoil",
    [lambda body: body[: body.index("東".encode()) + 1], lambda body: body[:99] + bytes(300) + body[399:]],
    ids=["cut inside a character", "300 NUL bytes"],
)
async def test_a_damaged_event_stops_its_session_alone_and_what_precedes_it_can_be_forked(spec, agent, tables, spoil):
    async with RuntimeKernel(agent, store=spec) as kernel:
        await kernel.process_turn("s", "First")
        seq = (await kernel.process_turn("s", "東" * 400)).first_seq + 1
    tables.put(seq, spoil(tables.get(seq)))
    before = tables("SELECT * FROM events ORDER BY 1, 2")
    async with RuntimeKernel(agent, store=spec) as kernel:
        for call in kernel.process_turn("s", "Go on"), kernel.export_messages("s"), kernel.compact_session("s"):
            with pytest.raises(CorruptLog, match=f"event {seq}"):
                await call
        assert tables("SELECT * FROM events ORDER BY 1, 2") == before
        await kernel.fork_session("s", "saved", at=seq - 1)
        await kernel.process_turn("saved", "Go on")
        assert "First" in str(await kernel.read_context("saved"))
        await kernel.delete_session("s")
        await kernel.verify_session("saved")


async def test_zeroes_anywhere_in_the_file_never_shorten_a_history_silently(path, agent):
    async with RuntimeKernel(agent, store=path) as kernel:
        for topic in "abc":
            await converse(kernel, topic)
        whole = await kernel.verify_session("s")
    data, outcomes = path.read_bytes(), set()
    for place in range(0, len(data) - 300, 300):
        if any(data[place : place + 300]):
            path.write_bytes(data[:place] + bytes(300) + data[place + 300 :])
            try:
                async with RuntimeKernel(store=path) as kernel:
                    assert await kernel.verify_session("s") == whole
            except (CorruptLog, StoreError) as error:
                outcomes.add(type(error))
    assert outcomes == {CorruptLog, StoreError}


async def test_a_damaged_checkpoint_falls_back_to_the_one_before_and_then_to_the_raw_log(spec, agent, tables):
    async with RuntimeKernel(agent, store=spec) as kernel:
        first, second = await converse(kernel, "parcel"), await converse(kernel, "letter")
    for damaged, used in (second, first.checkpoint), (first, None):
        tables.put(damaged.seq, flipped(tables.get(damaged.seq), 20))
        async with RuntimeKernel(agent, store=spec) as kernel:
            assert (await kernel.process_turn("s", "Go on")).status == "completed"
            context = await kernel.read_context("s")
            assert context.checkpoint == used
            assert "charge for the letter" in str(context)
            assert await named(kernel) == damaged.seq
    async with RuntimeKernel(agent, store=spec) as kernel:
        assert (await kernel.compact_session("s")).checkpoint_id
        assert await kernel.search_history("s", "parcel")


@pytest.mark.parametrize("written", [False, True])
async def test_a_fold_is_one_write_and_its_failure_leaves_a_sound_view(spec, agent, written):
    store = open_store(spec)
    commit = store.append

    async def fail(*arguments):
        store.append = commit
        if written:
            await commit(*arguments)
        raise StoreError("The disk is gone.")

    async with RuntimeKernel(agent, store=store) as kernel:
        await kernel.process_turn("s", "A long story. " * 200)
        before = await kernel.read_context("s")
        store.append = fail
        outcome = await kernel.compact_session("s")
        assert (outcome.kind, outcome.reason) == ("failed", "store_failed")
        assert (await kernel.read_context("s") == before) is not written
        await kernel.process_turn("s", "Go on")
        assert (await kernel.verify_session("s")).checkpoints == written


@contextmanager
def no_room(tables, path):
    """Large writes fail: for real on SQLite, and on PostgreSQL with the error that a full disk gives."""
    if tables.postgres:
        tables("CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END'")
        tables(
            "CREATE TRIGGER t AFTER INSERT ON events FOR EACH ROW WHEN (length(NEW.body) > 6e4) EXECUTE FUNCTION f()"
        )
        yield
        tables("DROP TRIGGER t ON events")
        return
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path(f"{path}-wal").stat().st_size + 60_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


async def test_a_full_disk_refuses_a_turn_before_the_model_is_asked(spec, tables, path):
    provider = ScriptedProvider(["One.", "Two."])
    async with RuntimeKernel(Agent(provider), store=spec) as kernel:
        await kernel.process_turn("s", "Hello")
        before = await kernel.verify_session("s")
        with no_room(tables, path), pytest.raises(StoreError, match=r"(?i)free (some )?space"):
            await kernel.process_turn("s", "long " * 20_000)
        assert (await kernel.verify_session("s"), len(provider.requests)) == (before, 1)
        assert (await kernel.process_turn("s", "long " * 20_000)).text == "Two."


async def test_a_disk_that_fills_during_a_tool_fails_the_turn_and_never_repeats_the_tool(spec, tables, path):
    ran = []

    def dump() -> str:
        ran.append("dump")
        return "long " * 20_000

    provider = ScriptedProvider(["Hello.", ToolCall("c", "dump"), "Done."])
    async with RuntimeKernel(Agent(provider, tools=[dump]), store=spec) as kernel:
        await kernel.process_turn("s", "Hello")
        with no_room(tables, path), pytest.raises(TurnFailed, match=r"(?i)free (some )?space"):
            await kernel.process_turn("s", "Dump it")
        assert (await kernel.resume_turn("s")).text == "Done."
        await kernel.verify_session("s")
    assert ran == ["dump"]
    assert "outcome unknown" in provider.requests[-1].messages[-1].text


async def test_a_read_only_file_is_refused_and_unchanged(agent, spawn):
    with tempfile.TemporaryDirectory() as name:  # Unlike tmp_path, an unprivileged user can reach this.
        path = Path(name, "sessions.db")
        async with RuntimeKernel(agent, store=path) as kernel:
            await kernel.process_turn("s", "Hello")
        path.parent.chmod(0o777)
        path.chmod(0o444)
        before = files(path.parent)
        body = """
        from foldline.kernel import RuntimeKernel
        await anyio.sleep(0)
        if os.geteuid() == 0:
            os.setuid(65534)
        try:
            async with RuntimeKernel(store=store) as kernel:
                await kernel.pin("s", "Rule")
        except StoreError as error:
            print(error)"""
        assert "is read-only" in spawn(path, body).stdout.read()
        assert files(path.parent) == before


async def test_another_programs_database_is_refused_and_unchanged(spec, tables):
    if tables.postgres:
        tables("CREATE SCHEMA foldline")
    tables("CREATE TABLE sessions AS SELECT 'theirs' AS id")
    with pytest.raises(StoreError, match="not a Foldline store"):
        await RuntimeKernel(store=spec).__aenter__()
    listing = "pg_tables WHERE schemaname = 'foldline'" if tables.postgres else "sqlite_master"
    assert (tables("SELECT * FROM sessions"), tables(f"SELECT count(*) FROM {listing}")) == ([("theirs",)], [(1,)])


async def test_a_newer_format_is_refused_and_the_kernel_can_be_opened_again(spec, agent, tables):
    version = "UPDATE store_format SET version = {}" if tables.postgres else "PRAGMA user_version = {}"
    async with RuntimeKernel(agent, store=spec) as kernel:
        await kernel.process_turn("s", "Hello")
        before = await kernel.verify_session("s")
    tables(version.format(3))
    with pytest.raises(StoreError, match=r"format 3.*Upgrade"):
        await kernel.__aenter__()
    tables(version.format(2))
    async with kernel:
        assert await kernel.verify_session("s") == before


async def test_an_image_is_stored_once_through_twenty_folds_and_five_forks(spec, agent, tables, tmp_path):
    async with RuntimeKernel(agent, store=spec) as kernel:
        await kernel.process_turn("s", ["See this.", IMAGE])
        for n in range(20):
            await converse(kernel, f"parcel {n}")
            if n % 4 == 0:
                await kernel.fork_session("s", f"fork{n}")
                await kernel.process_turn(f"fork{n}", ["And again.", IMAGE])
    if tables.postgres:
        ours = "relnamespace = 'foldline'::regnamespace AND relkind = 'r'"
        [(size,)] = tables(f"SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE {ours}")
    else:
        size = sum(map(len, files(tmp_path).values()))
    assert len(IMAGE.data) < size < 2 * len(IMAGE.data)


async def test_deleting_leaves_nothing_in_tables_index_or_files_and_harms_no_fork(spec, agent, tables, tmp_path):
    def script(request):
        return "Told." if isinstance(request.messages[-1], ToolResult) else ToolCall("c", "agent", '{"task":"zebra"}')

    parent = Agent(ScriptedProvider(script), tools=[Agent(ScriptedProvider(["A zebra."]))])
    shared, own = Media("image/png", b"shared picture"), Media("image/png", b"zebra picture")
    async with RuntimeKernel(agent, store=spec) as kernel:
        await kernel.process_turn("zebra", ["See this.", shared])
        await converse(kernel, "parcel", "zebra")
        await kernel.fork_session("zebra", "fork")
        before = await kernel.read_events("fork")
        await kernel.process_turn("zebra", ["Ask about it.", own], agent=parent, turn_id="zebra")
        await converse(kernel, "zebra", "zebra")
        assert await kernel.search_history("zebra", "zebra")
        assert len(await kernel.list_sessions(subagents=True)) == 3

        await kernel.delete_session("zebra")
        assert not any(b"zebra" in data for data in files(tmp_path).values())
        assert [session.session_id for session in await kernel.list_sessions()] == ["fork"]
        assert tables("SELECT data FROM blobs") == [(shared.data,)]
        with pytest.raises(NotFound):
            await kernel.verify_session("zebra")
        assert await kernel.read_events("fork") == before
        assert await kernel.search_history("fork", "parcel")
        await converse(kernel, "letter", "fork")
        await kernel.verify_session("fork")

        await kernel.delete_session("fork")
    for table in "sessions", "events", "blobs", "blob_uses", "index_pages":
        assert tables(f"SELECT * FROM {table}") == []
    assert runs(tmp_path / "trace") == ["charge"] * 3
