"""The way out to the terminal. Text from a model or a file can show there, but can never act."""

from __future__ import annotations

import functools
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

import msgspec

if TYPE_CHECKING:
    from rich.console import Console

# DEL, the C1 controls, line separators, and the marks that reorder text. JSON lets all of these through.
_BEYOND_C0 = r"\x7f-\x9f\u2028-\u202e\u2066-\u2069"
_UNSAFE = re.compile(rf"[\x00-\x08\x0b-\x1f\ud800-\udfff{_BEYOND_C0}]")
_UNSAFE_IN_JSON = re.compile(f"[{_BEYOND_C0}]")
_SLOW_SECONDS = 2
# Advice in errors that is meant for a Python caller, and what to say on the command line in its place.
_ADVICE = {
    "pass api_key=": "pass --api-key-env",
    "Pass agent= to say which agent should resume it": "Give the same --agent, --model and --mcp as then",
}


def safe(text: str) -> str:
    """`text` with each control character but newline and tab spelled out, as in `\\x1b`."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def safe_json(value: object) -> bytes:
    """JSON that means the same as ever, and is harmless to print."""
    data = msgspec.json.encode(value)
    if data.isascii() and b"\x7f" not in data:
        return data
    return _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", data.decode()).encode()


@functools.cache
def console_on(stream: TextIO) -> Console:
    """A console that reads no markup in what it prints."""
    from rich.console import Console

    class Piped(Console):
        def on_broken_pipe(self) -> None:
            self.quiet = True
            raise BrokenPipeError

    return Piped(file=stream, markup=False, emoji=False, highlight=False)


def write(stream: TextIO, text: str, style: str = "", end: str = "\n") -> None:
    """Write `text`, made `safe`. It has `style` only on a terminal."""
    if style and stream.isatty():
        console_on(stream).print(safe(text), style=style, end=end, soft_wrap=True)
    else:
        stream.write(safe(text) + end)


def out(text: str = "", style: str = "") -> None:
    """Print a line of the command's data."""
    write(sys.stdout, text, style)


def note(text: str, style: str = "dim") -> None:
    """Tell the user something that is not the command's data."""
    sys.stdout.flush()
    write(sys.stderr, text, style)


def complain(error: Exception) -> None:
    """Print an error, with any advice in it reworded for the command line."""
    text = str(error)
    for in_python, in_a_shell in _ADVICE.items():
        text = text.replace(in_python, in_a_shell)
    note(f"foldline: {text}", "red")


def out_json(value: object) -> None:
    """Print `value` as one line of JSON."""
    sys.stdout.buffer.write(safe_json(value) + b"\n")


@contextmanager
def progress(doing: str) -> Iterator[Callable[[str], None]]:
    """Show what is going on: as a spinner on a terminal, and elsewhere as lines, once it has proved slow."""
    if sys.stderr.isatty():
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        with Progress(*columns, console=console_on(sys.stderr), transient=True, redirect_stdout=False) as spinner:
            task = spinner.add_task(safe(doing), total=None)
            yield lambda stage: spinner.update(task, description=safe(stage))
        return

    def move_on(stage: str) -> None:
        nonlocal doing
        if timer.finished.is_set() and stage != doing:
            note(f"{stage}...")
        doing = stage

    timer = threading.Timer(_SLOW_SECONDS, lambda: note(f"{doing}..."))
    timer.start()
    try:
        yield move_on
    finally:
        timer.cancel()
