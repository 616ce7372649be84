import dataclasses
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from foldline.kernel import RuntimeKernel
from foldline.runtime import ToolResult
from support.fake_chat import FakeChat
from support.model import SUMMARY, Model, call, logged

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def run(*arguments, cwd=None):
    environment = {**os.environ, "FOLDLINE_MODEL": "fake"}
    return subprocess.check_output([sys.executable, *arguments], text=True, cwd=cwd, env=environment)


@pytest.mark.anyio
async def test_the_coding_agent_mends_a_file_once_it_is_allowed_to(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sum.py").write_text("print(2 - 3)\n")
    script = [
        call("list_folder"),
        call("read_file", path="../secret"),
        call("edit_file", path="sum.py", old="-", new="+"),
        call("run", command=[sys.executable, "sum.py"]),
    ]
    agent = dataclasses.replace(runpy.run_path(EXAMPLES / "coding_agent.py")["agent"], provider=Model(script))
    async with RuntimeKernel(agent, store=":memory:") as kernel:
        turn = await kernel.process_turn("s", "Mend the sum")
        assert "-" in Path("sum.py").read_text()
        while turn.pending_approvals:
            await kernel.approve("s", turn.pending_approvals[0].call_id)
            turn = await kernel.resume_turn("s")
        results = [result.text for result in await logged(kernel, ToolResult)]
    assert results == ['["sum.py"]', "../secret is outside the project.", "Done.", "Exit code 0\n5\n"]


def test_the_support_agent_hides_an_address_hands_off_and_runs_an_edited_refund(tmp_path):
    script = [
        [call("find_order", "a", order_id="A100"), call("send_return_label", "b", order_id="A100")],
        call("transfer_to_billing", "c"),
        [call("find_order", "d", order_id="A100"), call("refund", "e", order_id="A100", dollars=80)],
        "It is on its way.",
    ]
    with FakeChat(script) as fake:
        command = EXAMPLES / "support_agent.py", "--base-url", fake.url
        asked = run(*command, "ticket", "I am ann@example.com, and it is broken", cwd=tmp_path)
        assert "Refunded" not in asked
        answered = run(*command, "ticket", "--approve", asked.split()[-1], "--dollars", "50", cwd=tmp_path)
    assert answered == "Refunded $50 on A100.\nIt is on its way.\n"
    instructions = [request["messages"][0]["content"] for request in fake.requests]
    assert instructions == ["You help customers with their orders."] * 2 + ["You settle refunds."] * 2

    assert {path.name.partition("-")[0] for path in tmp_path.iterdir()} == {"support.db"}
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    for scrubbed in b"I am [email]", b'email\\":\\"[email]', b"ConnectionError: Could not deliver to [email]":
        assert scrubbed in stored
    assert b"ann@" not in stored and b"example.com" not in stored and "example.com" not in str(fake.requests)


def test_a_loop_of_ones_own_folds_and_keeps_its_log():
    output = run(EXAMPLES / "own_loop.py")
    assert output.count("folded") >= 2 and "The log has 161 messages" in output and "A003 left in parcel" in output


def test_the_program_in_the_readme_runs_and_its_session_goes_on(tmp_path):
    program = re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1]
    with FakeChat([call("weather", city="Oslo"), "Yes.", SUMMARY, "Still yes.", SUMMARY]) as fake:
        program = re.sub(r"from_name\(.*?\)", f"from_name('fake', base_url='{fake.url}')", program)
        assert [run("-c", program, cwd=tmp_path).splitlines()[0] for _ in range(2)] == ["Yes.", "Still yes."]
    assert "It is raining in Oslo." in str(fake.requests[1]) and "<checkpoint>" in str(fake.requests[3])
