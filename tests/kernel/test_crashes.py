"""Real processes die, and the next one carries on."""

import subprocess
import sys
from itertools import count
from pathlib import Path

import anyio
import pytest

from foldline.kernel import InvalidCall, NotFound, RuntimeKernel, SessionBusy
from foldline.kernel.session import core
from foldline.runtime import ToolResult, TurnEnded
from support.crashes import clerk, processes, router, runs, start, survives
from support.postgres import server_programs
from support.stores import *  # noqa: F403

pytestmark = pytest.mark.anyio

HISTORY = "Order 4711 came broken, and this is the long story of it. " * 100


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace"


@pytest.fixture
def stuck(spec, trace):
    """Start a process whose turn hangs in each of these tools."""
    started = []

    def begin(*tools):
        held = processes.Semaphore(0)
        started.append(start(spec, trace, [("process_turn", "s", " ".join(tools))], held=held))
        assert all(held.acquire(timeout=60) for _ in tools)
        return started[-1]

    yield begin
    for process in started:
        kill(process)


def kill(process):
    process.kill()
    process.join()


async def results(kernel, session):
    return {event.name: event.text for event in await kernel.read_events(session) if isinstance(event, ToolResult)}


async def last_turn(kernel, session):
    return await kernel.read_turn(session, (await kernel.read_events(session))[-1].turn_id)


async def test_a_resumed_turn_runs_again_only_the_tools_that_are_safe_to_repeat(spec, trace, stuck):
    kill(stuck("charge", "look"))
    async with RuntimeKernel(clerk(trace), store=spec) as kernel:
        assert (await kernel.resume_turn("s")).status == "completed"
        found = await results(kernel, "s")
        await kernel.verify_session("s")
    assert "outcome unknown" in found["charge"]
    assert found["look"] == "look is done"
    assert sorted(runs(trace)) == ["charge", "look", "look"]


async def test_a_new_message_after_a_crash_closes_the_turn_and_runs_nothing_again(spec, trace, stuck):
    kill(stuck("charge", "look"))
    async with RuntimeKernel(clerk(trace), store=spec) as kernel:
        await kernel.process_turn("s", "Hello?")
        assert ["outcome unknown" in text for text in (await results(kernel, "s")).values()] == [True, True]
        ends = [event.status for event in await kernel.read_events("s") if isinstance(event, TurnEnded)]
    assert ends == ["interrupted", "completed"]
    assert sorted(runs(trace)) == ["charge", "look"]


async def test_a_second_writer_is_refused_and_offered_a_fork_until_the_owner_dies(spec, trace, stuck, monkeypatch):
    owner = stuck("charge")
    async with RuntimeKernel(clerk(trace), store=spec) as kernel:
        before = await kernel.read_events("s")
        assert (await last_turn(kernel, "s")).status == "running"
        with monkeypatch.context() as patch:
            patch.setattr(core, "BUSY_SECONDS", 0)
            for call in kernel.resume_turn("s"), kernel.process_turn("s", "Me too"), kernel.delete_session("s"):
                with pytest.raises(SessionBusy, match="fork"):
                    await call
        assert await kernel.read_events("s") == before
        await kernel.fork_session("s", "fork")
        assert (await kernel.process_turn("fork", "Me too")).status == "completed"

        kill(owner)
        with anyio.fail_after(10):
            while (turn := await last_turn(kernel, "s")).status == "running":  # PostgreSQL must see the socket close.
                pass
        assert turn.status == "interrupted"
        assert (await kernel.resume_turn("s")).turn_id == turn.turn_id
    assert runs(trace) == ["charge"]


async def test_an_approval_asked_in_one_process_and_granted_in_another_runs_once_after_a_fold(spec, trace):
    assert survives(spec, trace, [("process_turn", "s", HISTORY), ("process_turn", "s", "refund")])
    async with RuntimeKernel(clerk(trace), store=spec) as kernel:
        [asked] = (await last_turn(kernel, "s")).pending_approvals
        assert (await kernel.compact_session("s")).checkpoint_id
        await kernel.fork_session("s", "fork")
        assert runs(trace) == []

        assert survives(spec, trace, [("approve", "s", asked.call_id), ("resume_turn", "s")])
        assert (await last_turn(kernel, "s")).text == "refund is done"
        with pytest.raises(InvalidCall):
            await kernel.resume_turn("s")
        for session in "s", "fork":
            with pytest.raises(NotFound):
                await kernel.approve(session, asked.call_id)
        assert (await kernel.resume_turn("fork")).status == "awaiting_approval"
    assert runs(trace) == ["refund"]


async def test_a_crash_at_any_moment_of_asking_never_runs_an_unapproved_call(spec, trace):
    async with RuntimeKernel(clerk(trace), store=spec) as kernel:
        for moment in count(2):  # At the first, nothing is logged.
            session = f"s{moment}"
            survived = survives(spec, trace, [("process_turn", session, "refund")], moment)
            turn = await kernel.resume_turn(session)
            assert (turn.status, len(turn.pending_approvals), runs(trace)) == ("awaiting_approval", 1, [])
            if survived:
                break
    assert moment > 4


async def test_a_crash_at_any_moment_after_an_approval_never_runs_the_call_twice(spec, trace):
    seen = set()
    async with RuntimeKernel(clerk(trace), store=spec) as kernel:
        for moment in count(1):
            session = f"s{moment}"
            trace.write_text("")
            await kernel.process_turn(session, HISTORY)
            [asked] = (await kernel.process_turn(session, "refund")).pending_approvals
            assert (await kernel.compact_session(session)).checkpoint_id
            survived = survives(spec, trace, [("approve", session, asked.call_id), ("resume_turn", session)], moment)
            if moment == 1:
                await kernel.approve(session, asked.call_id)
            if "is done" not in (await last_turn(kernel, session)).text:
                assert (await kernel.resume_turn(session)).status == "completed"
            seen.add((len(runs(trace)), "outcome unknown" in (await results(kernel, session))["refund"]))
            await kernel.verify_session(session)
            if survived:
                break
    assert seen == {(1, False), (1, True), (0, True)}


async def test_a_crash_at_any_moment_keeps_the_order_of_calls_the_hooks_the_hand_off_and_the_external_result(
    spec, trace
):
    seen = set()
    async with RuntimeKernel(router(trace), store=spec) as kernel:
        for moment in count(2):
            session = f"s{moment}"
            trace.write_text("")
            calls = [("process_turn", session, "Go SECRET"), ("submit_result", session, "l", "Oslo SECRET")]
            survived = survives(spec, trace, calls, moment, router)
            for asked in (turn := await kernel.resume_turn(session)).pending_results:
                await kernel.submit_result(session, asked.call_id, "Oslo SECRET")
                turn = await kernel.resume_turn(session)
            assert (turn.status, turn.text) == ("completed", "Oslo -")
            assert "SECRET" not in str(await kernel.read_events(session))
            await kernel.verify_session(session)
            seen.add(tuple(runs(trace)))
            if survived:
                break
    assert seen == {("charge", "ship"), ("ship",), ("charge",)}  # A call that may have begun is never begun again.


async def test_a_commit_torn_by_a_crash_is_dropped_whole(path, trace):
    assert not survives(path, trace, [("process_turn", "s", "First"), ("process_turn", "s", "東京" * 50)], die_at=6)
    wal = Path(f"{path}-wal")
    data = wal.read_bytes()
    wal.write_bytes(data[: data.rindex("東".encode()) + 1])
    for text in "Second", "Third":
        async with RuntimeKernel(clerk(trace), store=path) as kernel:
            await kernel.process_turn("s", text)
            await kernel.verify_session("s")
            said = [message["content"] for message in await kernel.export_messages("s")]
    assert said[-6::2] == ["First", "Second", "Third"]


def soak(name, *arguments):
    """The exit code, and the table's figures by their labels."""
    command = [sys.executable, "-m", f"bench.{name}", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    rows = [line.rsplit(maxsplit=1) for line in done.stdout.splitlines()[1:]]
    assert rows, done.stderr
    return done.returncode, {label.strip(): int(figure.replace(",", "")) for label, figure in rows}


@pytest.mark.parametrize("store", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def test_a_worker_killed_at_random_moments_loses_and_repeats_nothing(store):
    if store == "postgres" and not server_programs():
        pytest.skip("PostgreSQL's server programs are not installed")
    code, table = soak("kill_soak", "--store", store, "--kills=8")
    assert code == 0, table
    assert table["turns interrupted"] and table["events acknowledged"]


@pytest.mark.slow
def test_the_soak_notices_a_worker_that_loses_and_repeats_things():
    code, table = soak("kill_soak", "--store=sqlite", "--kills=12", "--sabotage")
    assert code == 1
    for check in "acknowledged events missing or changed", "logs that do not verify", "invalid requests":
        assert table[f"check: {check}"]


def test_four_workers_share_sessions_while_one_is_killed():
    code, table = soak("worker_soak", "--store=sqlite", "--turns=100", "--sessions=8", "--pause=0", "--meddle")
    assert code == 0, table
    assert table["turns acknowledged"] >= 96


@pytest.mark.slow
def test_four_workers_lose_nothing_else_while_a_fifth_stops_steers_rewinds_and_redacts():
    code, table = soak("worker_soak", "--store=sqlite", "--turns=200", "--sessions=8", "--pause=0")
    assert code == 0, table
    assert table["turns acknowledged"] >= 150
