"""A coding agent that works in the current folder, and asks before it writes a file or runs a command.

foldline chat --agent examples.coding_agent:agent
"""

import os
import subprocess
from pathlib import Path

import anyio

from foldline.kernel import Agent, ToolError, tool
from foldline.providers import from_name


def inside(path: str) -> Path:
    resolved = Path(path).resolve()
    if not resolved.is_relative_to(Path.cwd()):
        raise ToolError(f"{path} is outside the project.")
    return resolved


@tool(safe_to_repeat=True)
def list_folder(path: str = ".") -> list[str]:
    """List a folder. The names of folders end in a slash."""
    return sorted(entry.name + "/" * entry.is_dir() for entry in inside(path).iterdir())


@tool(safe_to_repeat=True)
def read_file(path: str) -> str:
    """Read a text file."""
    return inside(path).read_text()  # However long it is: the model is shown its ends, and can page through the rest.


@tool(needs_approval=True)
def edit_file(path: str, old: str, new: str) -> None:
    """Replace one passage of a file.

    Args:
        path: The file, which is created if it does not exist.
        old: The exact text to replace, which must occur once. It is empty for a new file.
        new: What to put in its place.
    """
    file = inside(path)
    text = file.read_text() if file.exists() else ""
    if text.count(old) != 1:
        raise ToolError(f"The old text occurs {text.count(old)} times in {path}.")
    file.write_text(text.replace(old, new))


@tool(needs_approval=True, timeout=300)
async def run(command: list[str]) -> str:
    """Run a program, and get its exit code and output."""
    done = await anyio.run_process(command, check=False, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT)
    return f"Exit code {done.returncode}\n{done.stdout.decode(errors='replace')}"


agent = Agent(
    from_name(os.environ.get("FOLDLINE_MODEL", "anthropic:claude-opus-5-6")),
    instructions="You work on the project in the current folder. Read before you edit, and run its tests afterwards.",
    tools=[list_folder, read_file, edit_file, run],
)
