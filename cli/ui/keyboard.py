"""What the user types: edited lines on a terminal, plain lines from a pipe, and Ctrl-C."""

from __future__ import annotations

import asyncio
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import anyio
from anyio import to_thread
from prompt_toolkit import PromptSession
from prompt_toolkit.auto_suggest import AutoSuggestFromHistory
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.styles import Style

from .terminal import note, safe

_STYLE = Style.from_dict({"prompt": "bold ansicyan", "bottom-toolbar": "noreverse ansibrightblack"})


class Keyboard:
    """Both methods return `None` at the end of the input."""

    def __init__(self, commands: Iterable[str] = (), earlier: Iterable[str] = ()) -> None:
        self._history = InMemoryHistory([safe(line) for line in earlier])
        self._completer = WordCompleter(list(commands), sentence=True)

    async def message(self, status: Callable[[], str], begun: str = "") -> str | None:
        """A line that starts as `begun`, typed above the text that `status` gives. Ctrl-C drops it."""
        if not sys.stdin.isatty():
            return await _piped_line()
        keys = KeyBindings()
        for combination in (("escape", "enter"), ("c-j",)):
            keys.add(*combination)(lambda event: event.current_buffer.insert_text("\n"))
        session: PromptSession[str] = PromptSession(
            [("class:prompt", "> ")],
            history=self._history,
            completer=self._completer,
            complete_while_typing=False,
            reserve_space_for_menu=0,
            auto_suggest=AutoSuggestFromHistory(),
            key_bindings=keys,
            bottom_toolbar=lambda: safe(status()),
            refresh_interval=0.5,
            style=_STYLE,
        )
        return await _edited_line(session, interrupted="", begun=begun)

    async def answer(self, question: str, *, hidden: bool = False) -> str | None:
        """An answer, which is drawn as stars if it is `hidden`. Ctrl-C gives none."""
        if not sys.stdin.isatty():
            note(question, "")
            return await _piped_line()
        session: PromptSession[str] = PromptSession(
            safe(question), is_password=hidden, output=create_output(sys.stderr)
        )
        return await _edited_line(session, interrupted=None)


async def _edited_line(session: PromptSession[str], interrupted: str | None, begun: str = "") -> str | None:
    try:
        return (
            await session.prompt_async(default=safe(begun), handle_sigint=False, set_exception_handler=False)
        ).strip()
    except KeyboardInterrupt:
        return interrupted
    except EOFError:
        return None


async def _piped_line() -> str | None:
    line = await to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True)
    return line.strip() if line else None


@contextmanager
def stoppable() -> Iterator[anyio.CancelScope]:
    """A scope that Ctrl-C cancels, in place of ending the program."""
    loop = asyncio.get_running_loop()
    with anyio.CancelScope() as scope:
        before = signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(scope.cancel))
        try:
            yield scope
        finally:
            signal.signal(signal.SIGINT, before)
