import subprocess
import sys
from pathlib import Path

import pytest

# Under --strict an ignore that is not needed is an error, so each one asserts that its line is refused.
SAMPLE = """
from typing import assert_type

from foldline.kernel import Agent, Tool, tool
from foldline.runtime import Provider

@tool
def add(a: int, b: int = 1) -> int:
    return a + b

@tool(timeout=3, needs_approval=lambda arguments: arguments["city"] == "Oslo")
async def weather(city: str) -> str:
    return city

class Shop:
    @tool(parallel=True)
    def count(self, shelf: int) -> list[int]:
        return [shelf]

    @tool
    async def order(self, *, item: str) -> bool:
        return self.count(1) == [1]

async def use(provider: Provider) -> None:
    assert_type(add(1, b=2), int)
    assert_type(await weather("Oslo"), str)
    assert_type(Shop().count(1), list[int])
    assert_type(Shop.count(Shop(), 1), list[int])
    assert_type(await Shop().order(item="rye"), bool)
    assert_type(add.__name__ + add.spec.name, str)
    add("one")  # type: ignore[arg-type]
    Shop().count()  # type: ignore[call-arg]
    tool(timeot=3)  # type: ignore[call-overload]
    tools: list[Tool] = [add, weather, Shop().count]
    Agent(provider, tools=tools)
    Agent(provider, tools=[add, weather, Shop().order])
"""


@pytest.mark.slow
def test_a_type_checker_sees_through_the_decorator_and_passes_the_coding_agent(tmp_path):
    (tmp_path / "sample.py").write_text(SAMPLE)
    example = Path(__file__).parents[3] / "examples" / "coding_agent.py"
    command = [sys.executable, "-m", "mypy", "--strict", "sample.py", example]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
