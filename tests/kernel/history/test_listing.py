import pytest

from foldline.kernel import Agent, InvalidCall, NotFound, tool
from support.model import Gate, Model, call, chatter, kernel_for, read, words
from support.stores import *  # noqa: F403

pytestmark = pytest.mark.anyio


def ids(sessions):
    return [info.session_id for info in sessions]


async def test_sessions_are_found_by_metadata_status_and_recency(spec):
    model = Model([call("scout", task="Go"), "OK", call("read", tokens=1)])
    async with kernel_for(model, Agent(Model(), name="scout"), tool(read, needs_approval=True), store=spec) as kernel:
        for session, user in zip("cab", ("ann", "ann", "bo"), strict=True):
            await kernel.set_metadata(session, {"user": user, "title": "' OR 1=1; 東京"})
            await kernel.process_turn(session, "Go")
        await kernel.set_metadata("c", {"title": None, "starred": ""})
        assert (await kernel.read_session("c")).metadata == {"user": "ann", "starred": ""}
        [newest] = await kernel.list_sessions(where={"user": "ann"}, order="recent", limit=1)
        rest = await kernel.list_sessions(where={"user": "ann"}, order="recent", after=newest)
        assert ids([newest, *rest]) == ["a", "c"]
        assert ids(await kernel.list_sessions(status="awaiting_approval")) == ["a"]
        assert ids(await kernel.list_sessions()) == ["a", "b", "c"]
        assert [info.parent for info in await kernel.list_sessions(subagents=True)] == ["", "", "", "c"]


async def test_metadata_set_first_does_not_get_in_the_way_of_an_imported_system_message():
    async with kernel_for(model := Model()) as kernel:
        await kernel.set_metadata("s", {"user": "ann"})
        await kernel.import_messages("s", [{"role": "system", "content": "Rules."}, *chatter(20)])
        await kernel.compact_session("s")
        await kernel.process_turn("s", "Go")
    assert model.asked[0].instructions == "Rules."


@pytest.mark.parametrize("bad", [{"": "x"}, {"n": 7}, {"k": "a\0b"}, {"k": "x" * 5000}, ["k"]])
async def test_bad_metadata_is_refused_and_creates_nothing(bad):
    async with kernel_for(Model()) as kernel:
        with pytest.raises(InvalidCall, match=r"[Mm]etadata"):
            await kernel.set_metadata("s", bad)
        with pytest.raises(NotFound):
            await kernel.read_session("s")
        for keywords in {"status": "done"}, {"order": "newest"}:
            with pytest.raises(InvalidCall, match="not '"):
                await kernel.list_sessions(**keywords)


async def test_a_fork_counts_only_its_own_usage():
    async with kernel_for(Model()) as kernel:
        await kernel.process_turn("s", "Go")
        await kernel.fork_session("s", "fork")
        assert (await kernel.process_turn("fork", "More")).usage == await kernel.read_usage("fork")


async def test_a_fork_of_a_running_turn_is_never_taken_for_what_a_dead_worker_left():
    async with kernel_for(Model(Gate())) as kernel:
        await kernel.start_turn("s", "Go")
        await kernel.fork_session("s", "fork")
        assert (await kernel.read_turn("fork")).status == "stopped"
        await kernel.pin("fork", "Be kind.")
        assert ids(await kernel.list_sessions(status="stopped")) == ["fork"]


async def test_a_completed_turn_that_has_been_folded_still_gives_a_fork_and_a_rewind_their_status():
    async with kernel_for(Model()) as kernel:
        await kernel.process_turn("s", words(2000))
        await kernel.compact_session("s")
        await kernel.fork_session("s", "fork")
        await kernel.rewind("s", (await kernel.process_turn("s", "More")).turn_id)
        assert ids(await kernel.list_sessions(status="completed")) == ["fork", "s"]
