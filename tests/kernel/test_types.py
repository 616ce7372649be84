"""`turn.output` and `deps` as type checkers see them. Each line that must be refused says so, and must be."""

import re
import subprocess
import sys

import pytest

SAMPLE = """
from dataclasses import dataclass
from typing import assert_type

from foldline.kernel import Agent, HookContext, Hooks, RuntimeKernel, ToolContext, tool
from foldline.runtime import Provider

@dataclass
class Account:
    balance: int

@dataclass
class Verdict:
    spam: bool

class Audit(Hooks[Account]):
    async def on_input(self, context: HookContext[Account], text: str) -> str:
        return f"{context.deps.balance} {text}"

@tool(parallel=True)
def balance(context: ToolContext[Account], currency: str) -> int:
    context.deps.balanse  # refused
    return context.deps.balance

async def use(provider: Provider, context: ToolContext[Account]) -> None:
    assert_type(balance(context, "EUR"), int)
    balance(context, 7)  # refused
    agent = Agent(provider, tools=[balance], hooks=[Audit()], deps_type=Account, output_type=Verdict)
    async with RuntimeKernel(agent, store=":memory:") as kernel:
        assert_type((await kernel.process_turn("s", "Go", deps=Account(1))).output, Verdict | None)
        assert_type((await kernel.resume_turn("s", output_type=list[int])).output, list[int] | None)
        assert_type((await kernel.read_turn("s")).output, Verdict | None)
        async with kernel.stream_turn("s", None, only_interrupted=True) as stream:
            assert_type(stream.turn.output, Verdict | None)
        await kernel.process_turn("s", "Go", deps="account 7")  # refused
        await kernel.process_turn("s", "Go", turnid="t")  # refused
    async with RuntimeKernel(Agent(provider), store=":memory:") as plain:
        assert_type((await plain.process_turn("s", "Go", deps=7, output_type=int | str)).output, int | str | None)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "checker", [["mypy", "--strict"], ["pyright", "--pythonpath", sys.executable]], ids=lambda c: c[0]
)
def test_a_type_checker_refuses_exactly_the_wrong_lines(checker, tmp_path):
    (tmp_path / "sample.py").write_text(SAMPLE)
    done = subprocess.run([sys.executable, "-m", *checker, "sample.py"], cwd=tmp_path, capture_output=True, text=True)
    refused = {int(line) for line in re.findall(r"sample\.py:(\d+):.*error", done.stdout)}
    assert refused == {n for n, line in enumerate(SAMPLE.split("\n"), 1) if line.endswith("# refused")}, done.stdout
