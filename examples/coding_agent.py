"""A coding agent that works in the current folder, and asks before it writes a file or runs a command.

foldline chat --agent examples.coding_agent:agent
"""

import os
import signal
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import anyio

from foldline.kernel import Agent, ToolError, tool
from foldline.providers import from_name

# One reply's edits run in the order written. The lock is for sessions that work in the folder at the same time.
editing = threading.Lock()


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
    # However long it is: the model is shown its ends, and can page through the rest.
    return inside(path).read_text(encoding="utf-8")


@tool(needs_approval=True)
def edit_file(path: str, old: str, new: str) -> None:
    """Replace one passage of a file.

    Args:
        path: The file, which is created if it does not exist.
        old: The exact text to replace, which must occur once. It is empty for a new file.
        new: What to put in its place.
    """
    file = inside(path)
    with editing:
        text = file.read_bytes().decode() if file.exists() else ""
        # read_file shows plain line ends, and the file keeps its own.
        if "\r\n" in text and old.replace("\n", "\r\n") in text:
            old, new = old.replace("\n", "\r\n"), new.replace("\n", "\r\n")
        if text.count(old) != 1:
            raise ToolError(f"The old text occurs {text.count(old)} times in {path}.")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text.replace(old, new).encode())


@tool(needs_approval=True, timeout=300)
async def run(command: list[str]) -> str:
    """Run a program, and get its exit code and output. Whatever it leaves in the background is ended."""
    with tempfile.TemporaryFile() as output:  # A pipe would stay open for as long as any child held it.
        # In a session of its own, the program and all that it starts are one process group, which one signal ends.
        with anyio.CancelScope(shield=True):
            process = await anyio.open_process(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        try:
            code = await process.wait()
        finally:  # Also on a timeout or a stop.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with anyio.CancelScope(shield=True):
                await process.wait()
        output.seek(0)
        return f"Exit code {code}\n{output.read().decode(errors='replace')}"


agent = Agent(
    from_name(os.environ.get("FOLDLINE_MODEL", "anthropic:claude-opus-5-6")),
    instructions="You work on the project in the current folder. Read before you edit, and run its tests afterwards.",
    tools=[list_folder, read_file, edit_file, run],
)
