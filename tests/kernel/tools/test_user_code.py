import asyncio
import contextvars
import os

import anyio
import pytest

from foldline.kernel import ToolError, tool, user_code
from foldline.kernel.user_code import call_user_code
from foldline.runtime import ToolResult
from support.model import Model, call, kernel_for, logged
from support.tool_calls import result_of

pytestmark = pytest.mark.anyio
on_both = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])


class Unprintable(Exception):
    def __str__(self):
        raise ValueError


class Transfer:
    """Plain asyncio code, whose cleanup needs the event loop."""

    def __init__(self):
        self.begun, self.steps = anyio.Event(), []

    async def transfer(self):
        self.begun.set()
        try:
            await asyncio.Future()
        finally:
            await self.roll_back("tool")

    async def roll_back(self, who):
        for _ in range(5):
            await asyncio.sleep(0)
        self.steps.append(who)


async def cancelled(function, begun):
    """Cancel a call once it has begun. Gives its result in a list, which is empty if it had none."""
    results = []

    async def caller():
        results.append(await call_user_code(function))

    async with anyio.create_task_group() as group:
        group.start_soon(caller)
        await begun.wait()
        group.cancel_scope.cancel()
    return results


@pytest.mark.parametrize("how", ["timeout", "stop", "exit"])
async def test_a_tools_cleanup_finishes_however_it_is_ended(how):
    work = Transfer()
    made = tool(work.transfer, timeout=0.01 if how == "timeout" else None)
    async with kernel_for(Model([call("transfer")]), made) as kernel:
        turn = asyncio.ensure_future(kernel.process_turn("s", "Go"))
        await work.begun.wait()
        if how != "exit":
            await (kernel.stop("s") if how == "stop" else turn)
            assert work.steps == ["tool"]
    await asyncio.wait([turn])
    assert work.steps == ["tool"]


async def test_nested_calls_clean_up_from_the_inside_out():
    work = Transfer()

    async def hook():
        try:
            await call_user_code(work.transfer)
        finally:
            await work.roll_back("hook")

    assert await cancelled(hook, work.begun) == [] and work.steps == ["tool", "hook"]


@pytest.mark.parametrize("kind", [anyio.create_task_group, asyncio.TaskGroup])
async def test_a_task_group_in_the_users_code_does_not_swallow_the_cancellation(kind):
    work = Transfer()

    async def grouped():
        try:
            async with kind():
                await work.transfer()
            work.steps.append("went on")
        finally:
            await work.roll_back("outside")

    assert await cancelled(grouped, work.begun) == [] and work.steps == ["tool", "outside"]


@on_both
async def test_a_shield_in_the_users_code_holds():
    begun, steps = anyio.Event(), []

    async def commit():
        with anyio.CancelScope(shield=True):
            begun.set()
            for _ in range(20):
                await anyio.lowlevel.checkpoint()
            steps.append("committed")
        await anyio.sleep_forever()

    assert await cancelled(commit, begun) == [] and steps == ["committed"]


async def test_a_program_under_run_process_is_killed_without_waiting_for_the_grace_period(tmp_path):
    work, begun = Transfer(), anyio.Event()
    os.mkfifo(tmp_path / "started")

    async def build():
        try:
            await anyio.run_process(["sh", "-c", "exec sleep 60 > started"], cwd=tmp_path)
        finally:
            await work.roll_back("tool")

    opening = asyncio.ensure_future(asyncio.to_thread(open, tmp_path / "started"))
    opening.add_done_callback(lambda _: begun.set())
    assert await cancelled(build, begun) == [] and work.steps == ["tool"]
    with opening.result() as output:
        assert output.read() == ""


async def test_cleanup_that_hangs_is_abandoned(monkeypatch):
    monkeypatch.setattr(user_code, "GRACE_SECONDS", 0.01)
    begun, released = anyio.Event(), anyio.Event()

    async def stubborn():
        begun.set()
        while not released.is_set():
            try:
                await released.wait()
            except asyncio.CancelledError:
                continue

    assert await cancelled(stubborn, begun) == []
    released.set()


async def test_a_result_that_comes_despite_a_stop_is_logged():
    begun = anyio.Event()

    async def pay():
        begun.set()
        try:
            await asyncio.Future()
        except asyncio.CancelledError:
            return "Paid already."

    async with kernel_for(model := Model([call("pay")]), pay) as kernel:
        turn = asyncio.ensure_future(kernel.process_turn("s", "Go"))
        await begun.wait()
        await kernel.stop("s")
        await turn
        assert [result.text for result in await logged(kernel, ToolResult)] == ["Paid already."]
    assert len(model.asked) == 1


async def test_a_hook_that_was_cancelled_cannot_start_its_tool_again():
    work = Transfer()

    async def retrying():
        try:
            await call_user_code(work.transfer)
        except asyncio.CancelledError:
            await call_user_code(work.steps.append, "again")

    assert await cancelled(retrying, work.begun) == [] and work.steps == ["tool"]


async def test_asyncios_own_timeout_around_a_call_works():
    work = Transfer()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):
            await call_user_code(work.transfer)
    assert work.steps == ["tool"]


@on_both
async def test_context_variables_carry_over():
    user = contextvars.ContextVar("user")
    user.set("ada")
    assert await call_user_code(user.get) == "ada"


@on_both
@pytest.mark.parametrize(
    "error",
    [
        GeneratorExit(),
        SystemExit(2),
        asyncio.CancelledError(),
        Unprintable(),
        ExceptionGroup("two", [OSError("disk"), KeyError("key")]),
        BaseExceptionGroup("one", [SystemExit()]),
    ],
    ids=lambda error: type(error).__name__,
)
async def test_whatever_is_raised_comes_out_as_a_plain_exception(error):
    def fail():
        raise error

    async def fail_later():
        await anyio.lowlevel.checkpoint()
        raise error

    with pytest.raises(RuntimeError, match=r"it raised \w+") as raised:
        await call_user_code(fail_later)
    assert raised.value.__cause__ is error
    for function in fail, fail_later:
        result = await result_of(function)
        assert result.is_error and "it raised" in result.text


@on_both
async def test_an_ordinary_error_comes_out_as_it_is_even_from_a_group():
    error = ToolError("No seats.")
    error.__cause__ = cause = OSError()

    def fail():
        raise ExceptionGroup("one", [error])

    with pytest.raises(ToolError) as raised:
        await call_user_code(fail)
    assert raised.value is error and error.__cause__ is cause
