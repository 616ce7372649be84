"""`foldline chat`: a prompt, its slash commands, and a gauge that follows the session between turns."""

from __future__ import annotations

import sys
from argparse import Namespace

from prompt_toolkit.application import in_terminal

from foldline.cli.exits import Exit
from foldline.cli.ui.conversation import Conversation, as_message, fold_notice, is_command, unfinished
from foldline.cli.ui.keyboard import Keyboard, stoppable
from foldline.cli.ui.tasks import beside
from foldline.cli.ui.terminal import complain, note, out
from foldline.cli.ui.wording import Fold, counted, fullness, gauge, part_text
from foldline.kernel import FoldlineError, RuntimeKernel, Store
from foldline.runtime.ledger.excerpts import shorten
from foldline.runtime.log.content import Media
from foldline.runtime.log.events import Event, UserMessage
from foldline.runtime.log.normalize import Prompt
from foldline.runtime.provider import model_name
from foldline.runtime.updates import FoldEnded, FoldProgress

from .attachments import read_attachment
from .editing import fold
from .opening import agent_from, length_of, open_kernel, session_for, store_for
from .reading import print_hits, size_line

_COMMANDS = {
    "/attach": ("[FILE]", "send an image or a PDF with the next message, or drop those that wait"),
    "/compact": ("[focus]", "fold the session now"),
    "/pin": ("[rule]", "add a rule that survives every fold, or list the rules"),
    "/unpin": ("ID", "drop a rule"),
    "/context": ("", "print what the model sees"),
    "/search": ("QUERY", "search the whole history"),
    "/resume": ("", "continue a turn that was stopped or awaits approval"),
    "/help": ("", "print this"),
    "/quit": ("", "leave, as Ctrl-D does"),
}
_KEYS = "A line typed during a turn steers it. Ctrl-C stops it. Alt-Enter starts a new line, and // sends a leading /."
_RECALLED_EVENTS = 500  # The requests among these come back with the up arrow.


async def chat(args: Namespace) -> Exit:
    """`foldline chat`."""
    agent, store = agent_from(args), store_for(args)
    async with open_kernel(agent, store) as kernel:
        window = (await agent.provider.limits()).context_window
        session_id = await session_for(args, kernel)
        length = await length_of(store, session_id)
        recent = await kernel.read_events(session_id, after=length - _RECALLED_EVENTS)
        requests = [event.text for event in recent if isinstance(event, UserMessage) and event.kind == "request"]
        model = model_name(agent.provider)
        note(f"{model}, session {session_id} ({counted(length, 'event') if length else 'new'}). /help lists commands.")
        if requests:
            note(f"Last asked: {shorten(requests[-1], 100)}")
        repl = _Chat(kernel, store, session_id, length, Keyboard(_COMMANDS, requests), model, window)
        await repl.serve()
        if await length_of(store, session_id):
            note(f"The session is kept. Continue it with --session {session_id}.")
    return Exit.FAILED if repl.failed and not sys.stdin.isatty() else Exit.DONE


class _Chat:
    """The prompt between turns, and the slash commands."""

    def __init__(
        self,
        kernel: RuntimeKernel,
        store: Store,
        session_id: str,
        length: int,
        keyboard: Keyboard,
        model: str,
        window: int,
    ) -> None:
        self.kernel, self.store, self.session_id, self.keyboard = kernel, store, session_id, keyboard
        self.talk = Conversation(kernel, session_id, length, keyboard, steerable=True)
        self.attachments: list[Media] = []
        self.model, self.window, self.tokens, self.folding = model, window, 0, ""
        self.failed = False

    async def serve(self) -> None:
        while (line := await self._next_line()) not in (None, "/quit", "/exit"):
            try:
                if line:
                    await self._handle(line)
            except (FoldlineError, ValueError, PermissionError) as error:
                self.failed = True
                complain(error)

    async def _next_line(self) -> str | None:
        if self.talk.commands:
            return self.talk.commands.pop(0)
        begun, self.talk.typing.unsent = self.talk.typing.unsent, ""
        async with beside(self._watch):
            line = await self.keyboard.message(self._status, begun)
        for event in await self.kernel.read_events(self.session_id, after=self.talk.seen):
            await self._notice(event)
        return line

    def _status(self) -> str:
        facts = f"{gauge(self.tokens, self.window, 12)} {fullness(self.tokens, self.window)}", self.folding, self.model
        attached = ", ".join(media.name for media in self.attachments)
        return " · ".join(filter(None, (*facts, attached and f"attached: {attached}")))

    async def _watch(self) -> None:
        """A fold can start or land while the user types."""
        self.folding = ""
        async with self.kernel.follow(self.session_id, after=self.talk.seen, forever=True) as updates:
            await self._measure()
            async for update in updates:
                if isinstance(update, FoldProgress | FoldEnded):
                    self.folding = f"folding: {update.stage}" if isinstance(update, FoldProgress) else ""
                elif isinstance(update, Event):
                    await self._notice(update)
                if isinstance(update, Fold):
                    await self._measure()

    async def _notice(self, event: Event) -> None:
        if isinstance(event, Fold):
            async with in_terminal():
                note(*fold_notice(event))
        self.talk.seen = event.seq

    async def _measure(self) -> None:
        if sys.stdin.isatty() and await length_of(self.store, self.session_id):
            seen = await self.kernel.read_context(self.session_id)
            self.tokens = seen.tokens
            self.window = seen.context_window or self.window

    async def _handle(self, line: str) -> None:
        kernel, session_id = self.kernel, self.session_id
        if not is_command(line):
            attachments, self.attachments = self.attachments, []
            await self._take_turn([as_message(line), *attachments])
            return
        command, *rest = line.split(maxsplit=1)
        length = await length_of(self.store, session_id)
        match command, *rest:
            case ("/help",):
                for name, (takes, does) in _COMMANDS.items():
                    out(f"{f'{name} {takes}':18}{does}")
                out(_KEYS)
            case "/attach", name:
                self.attachments.append(media := read_attachment(name))
                out(f"{part_text(media)} will be sent with your next message.")
            case ("/attach",):
                self.attachments.clear()
                out("Nothing is attached now. /attach FILE adds an image or a PDF.")
            case "/pin", rule:
                out(f"Pinned as {await kernel.pin(session_id, rule)}.")
            case _ if command in _COMMANDS and not length:
                note("The session is empty so far.")
            case ("/pin",):
                pins = (await kernel.read_context(session_id)).pins
                out("\n".join(f"{pin.seq}: {pin.text}" for pin in pins) or "Nothing is pinned.")
            case "/unpin", number if number.isdecimal():
                await kernel.unpin(session_id, int(number))
                out(f"Unpinned {number}.")
            case ("/context",):
                seen = await kernel.read_context(session_id)
                out(f"{seen}\n")
                out(size_line(seen), "bold")
            case "/compact", *focus:
                with stoppable() as scope:
                    out(str(await fold(kernel, session_id, length, focus[0] if focus else None)))
                    self.talk.seen = await length_of(self.store, session_id)
                if scope.cancelled_caught:
                    note("Stopped.")
            case "/search", query:
                print_hits(await kernel.search_history(session_id, query))
            case ("/resume",):
                await self._take_turn(None)
            case _ if command in _COMMANDS:
                raise ValueError(f"Write it as: {command} {_COMMANDS[command][0]}".rstrip())
            case _:
                raise ValueError(f"There is no command {command}. /help lists them.")

    async def _take_turn(self, prompt: Prompt | None) -> None:
        if sys.stdout.isatty():
            out()
        if not (turn := await self.talk.take_turn(prompt)):
            note("Stopped. /resume continues the turn.", "yellow")
        elif turn.status != "completed":
            note(f"{unfinished(turn)} /resume continues it.", "yellow")
