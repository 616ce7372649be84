"""Takes turns in one session and shows them: the reply, each call and fold, and the questions that tools raise."""

from __future__ import annotations

import sys
from contextlib import aclosing
from typing import Any

import anyio

from foldline.kernel import FoldlineError, PendingApproval, RuntimeKernel, Turn
from foldline.runtime.ledger.excerpts import shorten
from foldline.runtime.log.events import AssistantMessage, CompactionFailed, Event, ToolResult
from foldline.runtime.log.normalize import Prompt
from foldline.runtime.updates import FoldEnded, FoldProgress, TextDelta, TextReset, ThinkingDelta, ToolProgress, Update

from .keyboard import Keyboard, stoppable
from .reply import MarkdownReply, PlainReply
from .steering import LineReader
from .tasks import beside
from .terminal import note
from .wording import Fold, counted, fold_line

_WIDTH = 100  # Characters of a call's arguments or of a result.


class Conversation:
    """Takes turns in one session.

    Args:
        kernel: The kernel that runs them.
        session_id: The session.
        seen: The last event that has been shown.
        keyboard: Where approvals are asked. With none, a turn that needs one ends there.
        silent: Do not show the reply's text.
        steerable: On a terminal, a line that is typed during a turn steers it.
    """

    def __init__(
        self,
        kernel: RuntimeKernel,
        session_id: str,
        seen: int,
        keyboard: Keyboard | None,
        *,
        silent: bool = False,
        steerable: bool = False,
    ) -> None:
        self.kernel, self.session_id, self.keyboard = kernel, session_id, keyboard
        self.seen = seen
        self.typing = LineReader(self._draw_typed)
        self.commands: list[str] = []  # Those that were typed during a turn, and wait for its end.
        self._steerable = steerable and sys.stdin.isatty() and sys.stdout.isatty()
        self._silent = silent
        self._reply = MarkdownReply() if sys.stdout.isatty() and not silent else PlainReply()
        self._running: dict[str, str] = {}  # What to say of each running call, by its id.
        self._speaking = False
        self._held: list[tuple[str, str]] = []  # Lines that came in the middle of a reply, with their styles.
        self._trusted: set[str] = set()

    async def take_turn(self, prompt: Prompt | None) -> Turn[Any] | None:
        """Take a turn, or with no `prompt` resume one. Returns `None` if Ctrl-C stopped it."""
        with stoppable():
            turn = await self._stream(prompt)
            while turn.status == "awaiting_approval" and await self._answer_all(turn):
                turn = await self._stream(None)
            return turn
        return None

    async def _stream(self, prompt: Prompt | None) -> Turn[Any]:
        self._running.clear()
        try:
            self._wait()
            async with self.kernel.stream_turn(self.session_id, prompt) as stream, beside(self._steer):
                async for update in stream:
                    self._show(update)
        finally:
            self._end_text()
        return stream.turn

    async def _steer(self) -> None:
        if not self._steerable:
            return
        async with aclosing(self.typing.lines()) as lines:
            async for line in lines:
                if is_command(line):
                    self.commands.append(line)
                    self._mention(f"[{line} will run when the turn ends.]", "dim")
                    continue
                try:
                    with anyio.CancelScope(shield=True):  # The turn may end meanwhile, and the line must not be lost.
                        await self.kernel.steer(self.session_id, as_message(line))
                except (FoldlineError, ValueError) as error:
                    self._mention(f"[Not sent: {error}]", "red")
                else:
                    self._mention(f"> {line}", "bold cyan")

    def _draw_typed(self, typed: str) -> None:
        if isinstance(self._reply, MarkdownReply):
            self._reply.typed = typed

    def _show(self, update: Update) -> None:
        match update:
            case TextDelta() if not self._silent:
                self._speaking = True
                self._reply.add(update.text)
            case ThinkingDelta():
                self._reply.wait("thinking")
            case TextReset():
                self._aside("[Retrying, so the unfinished text above is void.]", "yellow")
            case FoldProgress():
                self._reply.wait(f"folding: {update.stage}")
            case FoldEnded():
                self._wait()
            case AssistantMessage():
                self._running = {call.id: call.name for call in update.calls}
                self._end_text()
                for call in update.calls:
                    self._aside(f"→ {call.name} {shorten(call.arguments, _WIDTH)}", "blue")
                if update.finish in ("length", "window"):
                    self._aside("[The reply was cut off.]", "yellow")
            case ToolProgress() if isinstance(self._reply, MarkdownReply):
                self._running[update.call_id] = f"{update.name}: {shorten(update.message, _WIDTH)}"
                self._wait()
            case ToolProgress():
                self._aside(f"… {update.name}: {shorten(update.message, _WIDTH)}", "dim")
            case ToolResult():
                self._running.pop(update.call_id, None)
                size = f" ({counted(len(update.text), 'character')})" if len(update.text) > _WIDTH else ""
                line = f"{'✗' if update.is_error else '←'} {update.name}: {shorten(update.text, _WIDTH)}{size}"
                self._aside(line, "red" if update.is_error else "dim")
            case _ if isinstance(update, Fold):
                self._mention(*fold_notice(update))
        if isinstance(update, Event):
            self.seen = update.seq

    def _wait(self) -> None:
        self._reply.wait(f"running {', '.join(self._running.values())}" if self._running else "")

    def _end_text(self) -> None:
        self._reply.end()
        self._speaking = False
        while self._held:
            note(*self._held.pop(0))

    def _mention(self, line: str, style: str) -> None:
        """Print a line now, or after the reply if one is streaming."""
        if self._speaking:
            self._held.append((line, style))
            self._reply.wait(shorten(line, _WIDTH))
        else:
            self._aside(line, style)

    def _aside(self, line: str, style: str) -> None:
        self._end_text()
        note(line, style)
        self._wait()

    async def _answer_all(self, turn: Turn[Any]) -> bool:
        for asked in turn.pending_approvals:
            if (answer := await self._ask(asked)) is None:
                return False
            if answer.lower() in ("a", "always"):
                self._trusted.add(asked.name)
            if answer.lower() in ("y", "yes", "a", "always"):
                await self.kernel.approve(self.session_id, asked.call_id)
            else:
                await self.kernel.deny(self.session_id, asked.call_id, "" if answer.lower() in ("n", "no") else answer)
        return bool(turn.pending_approvals)

    async def _ask(self, asked: PendingApproval) -> str | None:
        if asked.name in self._trusted:
            return "yes"
        if not self.keyboard:
            return None
        note(f"{asked.name} needs your approval:", "bold yellow")
        for name, value in asked.arguments.items():  # Never shortened, and indented so that none can pose as a prompt.
            note(f"  {name}: {value}".replace("\n", "\n    "), "")
        return await self.keyboard.answer("Run it? [y]es, [N]o, [a]lways, or say why not: ")


def is_command(line: str) -> bool:
    """Whether the line is a slash command. One that begins with a path, or with `//`, is a message."""
    return line.startswith("/") and "/" not in line.split()[0][1:]


def as_message(line: str) -> str:
    """The message in a line that is no command."""
    return line[1:] if line.startswith("//") else line


def fold_notice(fold: Fold) -> tuple[str, str]:
    """A line about a fold, and its style."""
    return f"≡ {fold_line(fold)}", "yellow" if isinstance(fold, CompactionFailed) else "magenta"


def unfinished(turn: Turn[Any]) -> str:
    """Why a turn did not complete."""
    why = turn.reason or ", ".join(
        [*(it.name for it in turn.pending_approvals), *(it.name for it in turn.pending_results)]
    )
    return f"The turn ended as {turn.status}{f' ({why})' if why else ''}."
