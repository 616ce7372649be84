"""`foldline demo`: an agent reads Foldline's own source through a window that is far too small for it."""

from __future__ import annotations

import re
import shlex
import sys
from argparse import Namespace
from contextlib import aclosing
from functools import partial
from pathlib import Path

from rich.text import Text

from foldline import runtime
from foldline.cli.demo_model import reply_to
from foldline.cli.exits import Exit
from foldline.cli.ui.terminal import console_on, out, safe
from foldline.cli.ui.wording import Fold, counted, fold_line, gauge
from foldline.kernel import Agent, RuntimeKernel, Store, ToolError
from foldline.providers import ScriptedProvider
from foldline.runtime.ledger.excerpts import shorten
from foldline.runtime.log.events import AssistantMessage, CheckpointRecorded, Message, ResultsPruned, ToolResult
from foldline.runtime.provider import Provider
from foldline.runtime.sizing.size import size_of
from foldline.runtime.view.text import arguments_of

from .opening import length_of, required_provider, scratch_store

WINDOW = 6000
_FILES = 16
_RULE = "Only read files. Never change one."
_INSTRUCTIONS = "Read one file at a time, and say in a sentence what it is for. Search the history for what is gone."
_CONSTANT = re.compile(r"^([A-Z][A-Z_]+) = ([\d_.]+)", re.MULTILINE)
_SOURCES = {
    f"{path.parent.name}/{path.name}": path
    for path in sorted(Path(runtime.__file__).parent.glob("*/[a-z]*.py"), key=lambda path: (path.name, path))
}


def read_file(path: str) -> str:
    """Read one of Foldline's source files."""
    if path not in _SOURCES:
        raise ToolError(f"There is no such file. Give a path such as {next(iter(_SOURCES))}.")
    return _SOURCES[path].read_text(encoding="utf-8")


async def demo(args: Namespace) -> Exit:
    """`foldline demo`. It fails if a request outgrew the window or the pinned rule was lost."""
    provider, label = await _provider(args)
    window = (await provider.limits()).context_window
    _say(("Foldline demo", "bold"), indent=0)
    _say(("Model: ", "dim"), label, (". Window: ", "dim"), f"{window:,} tokens", (".", "dim"), indent=0)
    _say(("The kernel, the SQLite store, the tools and the files are real.", "dim"), indent=0)
    with scratch_store(args.store) as store:
        kernel = RuntimeKernel(Agent(provider, _INSTRUCTIONS, [read_file], max_steps=60), store=store)
        async with kernel:
            tour = _Tour(kernel, await _unused_id(store), window)
            await tour.read()
            await tour.recall()
        async with kernel:
            sound = await tour.check()
    if args.store:
        where = "URL" if "://" in args.store else shlex.quote(args.store)  # A URL may hold a password.
        hint = f"foldline report {tour.session_id} --store {where} -o report.html"
    else:
        hint = "foldline demo --store demo.db && foldline report demo --store demo.db -o report.html"
    _say(("\nTo see what each fold replaced:", "dim"), indent=0)
    out(f"  {hint}")
    return Exit.DONE if sound else Exit.FAILED


async def _provider(args: Namespace) -> tuple[Provider, str]:
    if not (args.model or args.base_url):
        script = partial(reply_to, pause=0.12 if sys.stdout.isatty() else 0)
        return ScriptedProvider(script, context_window=args.window or WINDOW), "scripted, so no key or network"
    async with aclosing(required_provider(args)) as provider:
        # In a wide window the task would fit, and there would be nothing to see.
        args.window = args.window or min((await provider.limits()).context_window, WINDOW)
    return required_provider(args), provider.model


async def _unused_id(store: Store) -> str:
    session_id, number = "demo", 1
    while await length_of(store, session_id):
        session_id = f"demo-{(number := number + 1)}"
    return session_id


def _say(*pieces: str | tuple[str, str], indent: int = 2) -> None:
    styled = [(piece, "") if isinstance(piece, str) else piece for piece in pieces]
    text, console = Text.assemble(*((safe(text), style) for text, style in styled)), console_on(sys.stdout)
    for line in text.wrap(console, max(console.width - indent, 20)):
        line.rstrip()
        console.print(Text(" " * indent) + line, soft_wrap=True)


def _verdict(holds: bool, claim: str) -> None:
    _say(("✓ ", "bold green") if holds else ("✗ ", "bold red"), claim)


class _Tour:
    def __init__(self, kernel: RuntimeKernel, session_id: str, window: int) -> None:
        self.kernel, self.session_id, self.window = kernel, session_id, window
        self._seen = 0
        self._opened: set[str] = set()

    async def read(self) -> None:
        paths = list(_SOURCES)[:_FILES]
        _say((f"\n1. Read {len(paths)} of Foldline's own source files", "bold"), indent=0)
        await self.kernel.pin(self.session_id, _RULE)
        _say(("pinned  ", "cyan"), _RULE)
        _say((f"{'size of each request':24}tokens", "dim"))
        await self._turn(f"Read these files, and say what each is for: {', '.join(paths)}")
        for path in paths:  # A small model may stop early.
            if path not in self._opened:
                await self._turn(f"Now read {path}, and say what it is for.")

    async def recall(self) -> None:
        _say(("\n2. Ask for something that has left the window", "bold"), indent=0)
        shown = str(await self.kernel.read_context(self.session_id))
        results = [event for event in await self.kernel.read_events(self.session_id) if isinstance(event, ToolResult)]
        facts = ((result.seq, match) for result in results for match in _CONSTANT.finditer(result.text))
        if not (gone := next(((seq, fact) for seq, fact in facts if fact[0] not in shown), None)):
            _say("No constant that the model read has left the window, so there is nothing to recall.")
            return
        seq, fact = gone
        question = f"Without reading a file again, what is the value of {fact[1]}?"
        _say(("asked   ", "cyan"), question)
        answer = await self._turn(question)
        _say(("answer  ", "cyan"), shorten(answer, 300))
        right = fact[2].replace("_", "") in re.sub("[_,]", "", answer)
        _verdict(right, f"Event {seq}, no longer in view, says: {fact[0]}")

    async def check(self) -> bool:
        await self._show_folds()
        _say(("\n3. Reopen the store, and check that nothing was lost", "bold"), indent=0)
        events = await self.kernel.read_events(self.session_id)
        taken = sum(size_of(event).tokens() for event in events if isinstance(event, Message))
        largest = max(event.usage.input_tokens for event in events if isinstance(event, AssistantMessage))
        folds, prunes = (sum(isinstance(e, kind) for e in events) for kind in (CheckpointRecorded, ResultsPruned))
        _say(
            (f"{taken:,} tokens", "bold"),
            f" went through, {taken / self.window:.1f} times the window, ",
            f"with {counted(folds, 'fold')} and {counted(prunes, 'prune')}.",
        )
        if largest:
            _verdict(largest <= self.window, f"The largest request had {largest:,} of {self.window:,} tokens.")
        seen = await self.kernel.read_context(self.session_id)
        kept = any(message.text.endswith(_RULE) for message in seen.messages)
        _verdict(kept, "The pinned rule is still in view, word for word.")
        _verdict(True, str(await self.kernel.verify_session(self.session_id)))  # It raises if the log is damaged.
        return kept and largest <= self.window

    async def _turn(self, prompt: str) -> str:
        async with self.kernel.stream_turn(self.session_id, prompt) as stream:
            async for update in stream:
                if isinstance(update, AssistantMessage):
                    await self._show_folds(update.asked_at)
                    self._step(update)
        return stream.turn.text

    async def _show_folds(self, through: int | None = None) -> None:
        """From the log, since one may land between turns. Each goes before the first request that it shrank."""
        limit = None if through is None else through - self._seen
        for event in await self.kernel.read_events(self.session_id, after=self._seen, limit=limit):
            self._seen = event.seq
            if isinstance(event, Fold):
                _say((f"≡ {fold_line(event)}", "magenta"))

    def _step(self, reply: AssistantMessage) -> None:
        tokens = reply.usage.input_tokens
        self._opened.update(value for call in reply.calls for _, value in arguments_of(call))
        bar = gauge(tokens, self.window, 22)
        calls = [" ".join([call.name, *(value for _, value in arguments_of(call))]) for call in reply.calls]
        _say(
            (bar.rstrip("░"), "yellow" if tokens > self.window // 2 else "green"),
            (bar.lstrip("█"), "bright_black"),
            f"{tokens:>8,}  " if tokens else f"{'?':>8}  ",
            (shorten(", ".join(calls), 44), "") if calls else ("replies", "dim"),
        )
