import dataclasses
import os
import runpy
from pathlib import Path

import anyio
import pytest

from foldline.kernel import RuntimeKernel
from support.model import Model, call

pytestmark = pytest.mark.anyio

EXAMPLE = Path(__file__).parents[2] / "examples" / "coding_agent.py"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def kernel_with(*script):
    return RuntimeKernel(
        dataclasses.replace(runpy.run_path(EXAMPLE)["agent"], provider=Model(script)), store=":memory:"
    )


async def approve_and_resume(kernel):
    turn = await kernel.process_turn("s", "Go")
    while turn.pending_approvals:
        for asked in turn.pending_approvals:
            await kernel.approve("s", asked.call_id)
        turn = await kernel.resume_turn("s")


async def test_several_edits_of_one_file_in_one_reply_all_land_and_keep_its_line_ends():
    Path("list.txt").write_bytes(b"oats\r\nrye\r\nspelt\r\n")
    edits = [
        call("edit_file", old[:3], path="list.txt", old=old, new=old.upper()) for old in ("oats\n", "rye", "spelt")
    ]
    async with kernel_with(edits) as kernel:
        await approve_and_resume(kernel)
    assert Path("list.txt").read_bytes() == b"OATS\r\nRYE\r\nSPELT\r\n"


async def test_stopping_the_agent_ends_its_shells_children():
    os.mkfifo("alive")  # Reading it ends only when no process has it open for writing.
    command = ["sh", "-c", "(trap '' TERM; sleep 60) > alive & wait"]
    async with kernel_with(call("run", command=command)) as kernel, anyio.create_task_group() as group:
        group.start_soon(approve_and_resume, kernel)
        async with await anyio.open_file("alive", "rb", buffering=0) as alive:
            await kernel.stop("s")
            with anyio.fail_after(30):
                await anyio.wait_readable(alive.wrapped)
            assert await alive.read() == b""
