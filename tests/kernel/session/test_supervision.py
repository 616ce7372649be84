"""A crash in any child, or in an actor, ends with that turn or fold. The session and the kernel go on."""

import asyncio
import pickle
from contextlib import nullcontext

import anyio
import pytest

import foldline.kernel
from foldline.kernel import Agent, FoldlineError, InvalidCall, RuntimeKernel, SessionBusy, TurnFailed
from foldline.kernel.session import actor, core, fold_slot, turn_queue
from foldline.kernel.stores import open_store
from foldline.runtime import CompactionFailed, CompactionPolicy, Limits, NativeState, Turn, Usage, UserMessage
from support.model import Gate, Model, broken, chatter, idle, kernel_for, logged

pytestmark = pytest.mark.anyio

CRASHES = [KeyError("bug"), GeneratorExit(), SystemExit(3), BaseExceptionGroup("many", [SystemExit(), OSError()])]


def raising(error):
    async def crash(*_, **__):
        raise error

    return crash


@pytest.fixture
async def kernel():
    reports = []
    async with RuntimeKernel(Agent(Model(window=16_000)), store=":memory:", on_error=reports.append) as kernel:
        kernel.reports = reports
        yield kernel
        for session in "s", "other":
            assert (await kernel.process_turn(session, "Still there?")).status == "completed"
            await kernel.verify_session(session)


@pytest.mark.parametrize("error", [*CRASHES, asyncio.CancelledError()], ids=repr)
@pytest.mark.parametrize("part", ["generate", "limits", "runner"])
async def test_a_crash_in_a_turn_fails_that_turn(kernel, part, error):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TurnFailed):
        patch.setattr(
            *((turn_queue, "run_turn") if part == "runner" else (kernel.agent.provider, part)), raising(error)
        )
        await kernel.process_turn("s", "Go")
    assert [report.source for report in kernel.reports] == ["turn"]


@pytest.mark.parametrize("error", CRASHES, ids=repr)
async def test_a_crash_in_the_compactor_is_named_for_what_it_is(kernel, error):
    await kernel.import_messages("s", chatter(20))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fold_slot, "compact", raising(error))
        outcome = await kernel.compact_session("s")
    assert (outcome.kind, outcome.reason) == ("failed", "internal_error")
    assert [failure.reason for failure in await logged(kernel, CompactionFailed)] == ["internal_error"]
    assert [report.source for report in kernel.reports] == ["fold"]


@pytest.mark.parametrize("error", CRASHES, ids=repr)
@pytest.mark.parametrize(("child", "source"), [("is_fold_due", "monitor"), ("catch_up_index", "index")])
async def test_a_crash_in_a_background_child_fails_no_turn(kernel, child, source, error):
    reported = anyio.Event()

    async def crash(*_):
        reported.set()
        raise error

    await kernel.import_messages("s", chatter(75))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fold_slot, child, crash)
        assert (await kernel.process_turn("s", "Go")).status == "completed"
        await reported.wait()
        await idle(kernel)
    assert {report.source for report in kernel.reports} == {source}


@pytest.mark.parametrize("error", CRASHES, ids=repr)
@pytest.mark.parametrize("method", ["own", "append", "release"])
async def test_a_store_that_raises_anything_fails_only_the_call(method, error):
    store = open_store(":memory:")
    async with kernel_for(Model(), store=store) as kernel:
        real = getattr(store, method)

        async def once(*arguments):
            setattr(store, method, real)
            if method == "release":
                await real(*arguments)
            raise error

        setattr(store, method, once)
        with nullcontext() if method == "release" else pytest.raises(TurnFailed):  # By then the turn is complete.
            await kernel.process_turn("s", "Go")
        assert (await kernel.process_turn("s", "Again")).status == "completed"


async def test_an_actor_that_dies_leaves_nobody_waiting_and_is_replaced(kernel):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(FoldlineError):
        patch.setattr(actor.Actor, "_answer", raising(KeyError("bug")))
        await kernel.process_turn("s", "Go")
    await anyio.wait_all_tasks_blocked()
    assert [report.source for report in kernel.reports] == ["actor"]


async def test_a_callback_that_raises_changes_nothing():
    async with RuntimeKernel(Agent(Model([KeyError("bug")])), store=":memory:", on_error=lambda _: 1 / 0) as kernel:
        with pytest.raises(TurnFailed, match="KeyError"):
            await kernel.process_turn("s", "Go")


async def test_a_summarizers_exception_and_native_compactions_are_reported():
    class Native(Model):
        async def compact(self, request, focus) -> tuple[NativeState, Usage]:
            raise OSError("no such endpoint")

    reports, agent = [], Agent(Native(), policy=CompactionPolicy(native=True), summarizer=broken)
    async with RuntimeKernel(agent, store=":memory:", on_error=reports.append) as kernel:
        await kernel.import_messages("s", chatter(20))
        await kernel.process_turn("s", "Go")
        assert (await kernel.compact_session("s")).reason == "summarizer_failed"
        native, _ = await logged(kernel, CompactionFailed)
    assert (native.reason, native.detail) == ("native_failed", "OSError: no such endpoint")
    assert [type(report.error) for report in reports] == [OSError, RuntimeError]


class Nameless:
    async def limits(self):
        return Limits(8000)

    async def generate(self, request, emit): ...


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"provider": Nameless()}, "needs a name"),
        ({"provider": Model}, "needs a provider"),
        ({"summarizer": "short"}, "summarizer"),
        ({"summarizer": foldline.kernel.ExtractiveSummarizer}, "the class ExtractiveSummarizer"),
        ({"policy": {"deadline": 1}}, "CompactionPolicy"),
        ({"settings": {"temperature": 0}}, "ModelSettings"),
        ({"instructions": ["Be brief."]}, "str"),
        ({"handoffs": ["billing"]}, "hand-off"),
        ({"tools": [Gate.open]}, "instance"),
    ],
)
def test_a_plug_in_that_cannot_work_is_refused_when_the_agent_is_made(options, said):
    with pytest.raises(TypeError, match=said):
        Agent(**{"provider": Model(), **options})


@pytest.mark.parametrize("name", foldline.kernel.__all__)
def test_every_public_error_survives_pickling(name):
    kind = getattr(foldline.kernel, name)
    if isinstance(kind, type) and issubclass(kind, Exception):
        arguments = (
            ("s", 3, "bad") if name == "CorruptLog" else ("Why.", Turn("s", "t"))[: 1 + issubclass(kind, TurnFailed)]
        )
        error = kind(*arguments)
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (kind, str(error), vars(error))


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_the_turns_in_a_queue_share_one_wait_for_another_process(tmp_path, monkeypatch):
    async def refused():
        with pytest.raises(SessionBusy):
            await two.process_turn("s", "Me too")

    async def own(session_id):
        tries.append(session_id)
        return False

    monkeypatch.setattr(core, "BUSY_SECONDS", 0.2)
    tries, store = [], open_store(":memory:")
    store.own = own
    async with kernel_for(Model(), store=store) as two:
        await refused()
        alone = len(tries)
        async with anyio.create_task_group() as group:
            for _ in range(10):
                group.start_soon(refused)
    assert len(tries) - alone < alone + 60  # Ten waits of their own would take ten times as many tries.


async def test_one_sessions_turns_keep_their_order_in_a_crowd_of_readers():
    async def read(number):
        async with kernel.follow(f"r{number}", forever=True) as updates:
            await anext(updates)

    async with kernel_for(Model()) as kernel, anyio.create_task_group() as group:
        for number in range(130):
            group.start_soon(read, number)
        async with anyio.create_task_group() as senders:
            for number in range(20):
                senders.start_soon(kernel.process_turn, "s", str(number))
                await anyio.lowlevel.checkpoint()
                await anyio.lowlevel.checkpoint()
                await anyio.lowlevel.checkpoint()
        assert [message.text for message in await logged(kernel, UserMessage)] == [str(n) for n in range(20)]
        group.cancel_scope.cancel()


async def test_a_kernel_can_be_opened_and_closed_from_different_tasks(tmp_path):
    kernel = kernel_for(Model(Gate()), store=tmp_path / "db")
    for method in kernel.open, lambda: kernel.start_turn("s", "Go"), kernel.aclose, kernel.aclose:
        async with anyio.create_task_group() as group:
            group.start_soon(method)
    async with kernel:
        turn = await kernel.read_turn("s")
        assert (turn.status, turn.reason) == ("stopped", "shutdown")
        assert (await kernel.resume_turn("s", agent=Agent(Model()), only_interrupted=True)).status == "completed"
        for method in kernel.open, kernel.aclose:
            with pytest.raises(InvalidCall):
                await method()
