"""Reads the keyboard while a turn runs, so that the user can steer it."""

from __future__ import annotations

import math
import signal
from collections.abc import AsyncGenerator, Callable

import anyio
from prompt_toolkit.input import create_input
from prompt_toolkit.key_binding import KeyPress
from prompt_toolkit.keys import Keys

_SIGNALS: dict[str, signal.Signals] = {Keys.ControlC: signal.SIGINT, Keys.ControlBackslash: signal.SIGQUIT}


class LineReader:
    """A line editor that draws nothing, since the reply has the screen. It calls `on_change` with the line so far."""

    def __init__(self, on_change: Callable[[str], None]) -> None:
        self.unsent = ""
        self._on_change = on_change

    async def lines(self) -> AsyncGenerator[str, None]:
        """Each line as Enter ends it. The terminal is in raw mode until this is cancelled or closed."""
        terminal = create_input()
        send, receive = anyio.create_memory_object_stream[str](math.inf)

        def read() -> None:
            if line := self._edit(terminal.read_keys()):
                send.send_nowait(line)
            self._on_change(self.unsent)

        with send, receive, terminal.raw_mode(), terminal.attach(read):
            async for line in receive:
                yield line

    def _edit(self, presses: list[KeyPress]) -> str:
        """Returns what was sent, if anything. Lines that arrive at once were pasted, and are sent as one."""
        sent: list[str] = []
        for press in presses:
            if press.key in (Keys.Enter, Keys.ControlJ):
                sent.append(self.unsent)
                self.unsent = ""
            elif press.key == Keys.Backspace:
                self.unsent = self.unsent[:-1]
            elif press.key == Keys.ControlW:
                self.unsent = self.unsent[: self.unsent.rstrip().rfind(" ") + 1]
            elif press.key == Keys.ControlU:
                self.unsent = ""
            elif press.key in _SIGNALS:  # Raw mode makes keys of these.
                signal.raise_signal(_SIGNALS[press.key])
            elif press.key in (Keys.BracketedPaste, Keys.Tab) or not isinstance(press.key, Keys):
                self.unsent += press.data
        return "\n".join(sent).strip()
