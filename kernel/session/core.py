"""What the parts of a session's actor share: the log and the right to write it, the mailbox, and the readers."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from functools import partial
from typing import Protocol

import anyio

from foldline.kernel import tracing
from foldline.kernel.errors import ErrorSource, InUseElsewhere, SessionBusy
from foldline.kernel.history.family import status_of_unfinished
from foldline.kernel.history.reader import LogReader
from foldline.kernel.history.writer import LogWriter
from foldline.kernel.ports import TurnPort, TurnSpec
from foldline.kernel.setup import Plugins
from foldline.kernel.tools.context import CallContext
from foldline.runtime.log.events import AssistantMessage, Event, ToolResult, TurnEnded, TurnStarted
from foldline.runtime.log.recovery import recover
from foldline.runtime.turn import advance
from foldline.runtime.updates import Update
from foldline.runtime.view.view import View

from .feed import Feed
from .jobs import TurnJob
from .mailbox import Mailbox
from .messages import Answer, Command
from .supervisor import Supervisor

BUSY_SECONDS = 5.0  # How long a write waits for another process to let go of the session.

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.02  # Seconds between two tries.


class Host(Protocol):
    """What an actor needs from its kernel."""

    @property
    def plugins(self) -> Plugins: ...

    @property
    def is_closing(self) -> bool: ...

    def report(self, session_id: str, source: ErrorSource, error: Exception) -> None: ...

    def is_repeatable(self, tool_name: str) -> bool:
        """Whether a call that a dead process left open may stay open, for a resumed turn to decide about."""

    def tool_context(self, port: TurnPort, spec: TurnSpec, call_id: str, report: Callable[[str], None]) -> CallContext:
        """The `ToolContext` for one call."""


class Core:
    children: Supervisor  # There from when the actor starts.

    def __init__(self, host: Host, log: LogReader) -> None:
        self.host, self.log = host, log
        self.session_id = log.session_id
        self.writer = LogWriter(log)
        self.mailbox = Mailbox()
        self.feeds: list[Feed] = []
        self.running: TurnJob | None = None  # The turn that has begun. While there is one, the actor owns the session.
        self._in_use_since: float | None = None

    @property
    def view(self) -> View:
        return self.writer.view

    def report(self, source: ErrorSource, error: Exception) -> None:
        self.host.report(self.session_id, source, error)

    def start_child(self, context: Context, source: ErrorSource, task: Callable[[], Awaitable[None]]) -> None:
        self.children.start(context, task, partial(self.report, source))

    def publish(self, update: Update) -> None:
        if self.running and self.running.listener:
            self.running.listener(update)
        for feed in self.feeds:
            feed.put(update)

    async def ask_patiently(self, command: Command[Answer], since: float | None = None) -> Answer:
        """As `Mailbox.ask`, but try again while another process has the session.

        The wait counts from `since`, or from when the session was first found in use if that is later. So the turns in
        a queue do not each wait anew.
        """
        pause = _FIRST_PAUSE
        while True:
            try:
                return await self.mailbox.ask(command)
            except InUseElsewhere as error:
                now = anyio.current_time()
                since = now if since is None else since
                if now > max(since, self._in_use_since or since) + BUSY_SECONDS:
                    raise SessionBusy(str(error)) from None
            await anyio.sleep(pause := min(pause * 1.5, _LONGEST_PAUSE))

    # The rest is for the actor's own task.

    async def own(self) -> None:
        try:
            await self.writer.own()
        except InUseElsewhere:
            self._in_use_since = self._in_use_since or anyio.current_time()
            raise
        self._in_use_since = None

    async def refresh(self) -> None:
        """Make the view current. While a turn runs, nobody else can have changed the log."""
        if not (self.running and self.writer.is_consistent):
            await self.writer.catch_up()

    async def take_over(self) -> None:
        """Own the session, with its view current, and with no turn left running by a process that died."""
        await self.own()
        await self.refresh()
        state = self.view.state
        if not self.running and state.started and state.status == "running":
            status = await status_of_unfinished(self.log, state.started.seq)
            await self.append(recover(state, self.host.is_repeatable, status))

    async def append(
        self, events: Sequence[Event], *, turn_id: str = "", opening: TurnJob | None = None
    ) -> list[Event]:
        """Log events and tell the readers. They belong to the running turn, or the one `opening`, unless they say."""
        if not events:
            return []
        job = opening or self.running
        parent = opening.spec.parent if opening else ""
        logged = await self.writer.append(events, turn_id or (job.turn.turn_id if job else ""), parent)
        for event in logged:
            if job and event.turn_id == job.turn.turn_id:
                job.turn = advance(job.turn, event)
                if isinstance(event, TurnStarted):
                    job.started_at, self.running = event.seq, job
                elif isinstance(event, AssistantMessage):
                    job.reply.clear()
                elif isinstance(event, ToolResult):
                    job.progress.pop(event.call_id, None)
            if isinstance(event, TurnEnded):
                fields = {"session_id": self.session_id, "turn_id": event.turn_id, "status": event.status}
                tracing.log(logging.INFO, "turn_ended", **fields)
            self.publish(event)
        return logged
