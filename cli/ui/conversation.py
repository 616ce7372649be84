"""Takes turns in one session and shows them: the reply, each call and fold, and the questions that tools raise."""

from __future__ import annotations

import sys
from typing import Any

from foldline.kernel import PendingApproval, RuntimeKernel, Turn
from foldline.runtime.ledger.excerpts import shorten
from foldline.runtime.log.events import AssistantMessage, CompactionFailed, Event, ToolResult
from foldline.runtime.updates import FoldEnded, FoldProgress, TextDelta, TextReset, ThinkingDelta, Update

from .keyboard import Keyboard, stoppable
from .reply import MarkdownReply, PlainReply
from .terminal import note
from .wording import Fold, counted, fold_line

_WIDTH = 100  # Characters of a call's arguments or of a result.


class Conversation:
    """With no `keyboard`, a turn that needs an approval ends there. With `silent`, the reply's text is not shown."""

    def __init__(
        self, kernel: RuntimeKernel, session_id: str, seen: int, keyboard: Keyboard | None, *, silent: bool = False
    ) -> None:
        self.kernel, self.session_id, self.keyboard = kernel, session_id, keyboard
        self.seen = seen  # The last event that has been shown.
        self._silent = silent
        self._reply = MarkdownReply() if sys.stdout.isatty() and not silent else PlainReply()
        self._running: dict[str, str] = {}
        self._speaking = False
        self._held: list[Fold] = []  # Folds that landed in the middle of a reply, to be shown after it.
        self._trusted: set[str] = set()

    async def take_turn(self, prompt: str | None) -> Turn[Any] | None:
        """Or resume one, with no `prompt`. Returns `None` if Ctrl-C stopped it."""
        with stoppable():
            turn = await self._stream(prompt)
            while turn.status == "awaiting_approval" and await self._answer_all(turn):
                turn = await self._stream(None)
            return turn
        return None

    async def _stream(self, prompt: str | None) -> Turn[Any]:
        self._running.clear()
        try:
            self._wait()
            async with self.kernel.stream_turn(self.session_id, prompt) as stream:
                async for update in stream:
                    self._show(update)
        finally:
            self._end_text()
        return stream.turn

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
            case ToolResult():
                self._running.pop(update.call_id, None)
                size = f" ({counted(len(update.text), 'character')})" if len(update.text) > _WIDTH else ""
                line = f"{'✗' if update.is_error else '←'} {update.name}: {shorten(update.text, _WIDTH)}{size}"
                self._aside(line, "red" if update.is_error else "dim")
            case _ if isinstance(update, Fold) and self._speaking:
                self._held.append(update)
            case _ if isinstance(update, Fold):
                self._aside(*fold_notice(update))
        if isinstance(update, Event):
            self.seen = update.seq

    def _wait(self) -> None:
        self._reply.wait(f"running {', '.join(self._running.values())}" if self._running else "")

    def _end_text(self) -> None:
        self._reply.end()
        self._speaking = False
        while self._held:
            note(*fold_notice(self._held.pop(0)))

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


def fold_notice(fold: Fold) -> tuple[str, str]:
    return f"≡ {fold_line(fold)}", "yellow" if isinstance(fold, CompactionFailed) else "magenta"


def unfinished(turn: Turn[Any]) -> str:
    why = turn.reason or ", ".join(asked.name for asked in turn.pending_approvals)
    return f"The turn ended as {turn.status}{f' ({why})' if why else ''}."
