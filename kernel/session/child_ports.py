"""The ports that children are given. Each turns its calls into messages for the actor. `ports.py` documents them."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

from foldline.kernel.compaction.breaker import Breaker
from foldline.kernel.errors import ErrorSource
from foldline.kernel.hooks import HookChain
from foldline.kernel.ports import Beginning, FoldSpec, FoldWaitedFor, Look
from foldline.kernel.setup import AnyAgent, Setup
from foldline.kernel.tools.context import CallContext
from foldline.runtime.log.events import Event, UsageRecorded, UserMessage
from foldline.runtime.turn import Turn
from foldline.runtime.updates import FoldStarted, TextDelta, TextReset, ThinkingDelta, ToolProgress, Update
from foldline.runtime.view.view import View

from .core import Core
from .jobs import FoldJob, TurnJob
from .messages import Begin, Commit, Compact, Complete, Pause, Refresh, Watch


class ReadingPort:
    """A `SessionPort`."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.session_id, self.log = core.session_id, core.log

    @property
    def view(self) -> View:
        return self._core.writer.view

    def publish(self, update: Update) -> None:
        self._core.publish(update)

    def report(self, source: ErrorSource, error: Exception) -> None:
        self._core.report(source, error)

    async def wait_for_fold(self, spec: FoldSpec) -> FoldWaitedFor:
        wanted = FoldJob(log=self.log, spec=spec)
        job = await self._core.mailbox.ask(Compact(wanted))
        await job.done.wait()
        if job is wanted and job.error:
            raise job.error
        return FoldWaitedFor(job.outcome, job is wanted and job.outcome.reason not in ("stopped", "superseded"))


class RunnerPort(ReadingPort):
    """A `TurnPort`."""

    def __init__(self, core: Core, job: TurnJob) -> None:
        super().__init__(core)
        self._job = job
        self.hooks: HookChain | None = None

    @property
    def turn(self) -> Turn[Any]:
        return self._job.turn

    def publish(self, update: Update) -> None:
        if isinstance(update, TextDelta):
            self._job.reply.text.append(update.text)
        elif isinstance(update, ThinkingDelta):
            self._job.reply.thinking.append(update.text)
        elif isinstance(update, TextReset):
            self._job.reply.clear()
        elif isinstance(update, ToolProgress) and update.call_id in self.view.state.calls:
            self._job.progress[update.call_id] = update
        if self._core.running is self._job:  # A tool that was abandoned may report long after its turn.
            self._core.publish(update)

    async def refresh(self) -> None:
        if not (self._job.started_at and self._core.writer.is_consistent):
            await self._core.mailbox.ask(Refresh())

    async def set_up(self, agent: AnyAgent) -> Setup:
        spec = self._job.spec
        setup = await self._core.host.plugins.set_up(spec.agent, agent, spec.parent_hooks)
        self.hooks, self._job.output_type = setup.hooks, spec.output_type or setup.output_type
        return setup

    async def begin(self, setup: Setup, messages: Sequence[UserMessage]) -> Beginning:
        return await self._core.ask_patiently(Begin(self._job, setup, messages), self._job.submitted_at)

    def expect_reply(self, *, keep_if_stopped: bool) -> int:
        reply = self._job.reply
        reply.asked_at, reply.keep_if_stopped = self.view.head, keep_if_stopped
        return reply.asked_at

    async def commit(self, *events: Event) -> None:
        if events:
            await self._core.ask_patiently(Commit(self._job, events))

    async def complete(self, *events: Event) -> bool:
        return await self._core.ask_patiently(Complete(self._job, events))

    async def pause(self, call_ids: Sequence[str]) -> bool:
        return await self._core.ask_patiently(Pause(self._job, call_ids))

    def watch(self, look: Look) -> None:
        self._core.mailbox.tell(Watch(look, self._job, contextvars.copy_context()))

    def tool_context(self, call_id: str, report: Callable[[str], None]) -> CallContext:
        return self._core.host.tool_context(self, self._job.spec, call_id, report)


class CompactorPort(ReadingPort):
    """A `FoldPort`."""

    def __init__(self, core: Core, job: FoldJob, breaker: Breaker) -> None:
        super().__init__(core)
        self._job, self._breaker = job, breaker

    @property
    def needed_by(self) -> float:
        return self._job.needed_by

    def publish(self, update: Update) -> None:
        self._job.announced |= isinstance(update, FoldStarted)
        self._core.publish(update)

    def may_summarize(self, urgent: bool) -> bool:
        return self._breaker.allows(urgent)

    def spend(self, usage: Sequence[UsageRecorded]) -> None:
        self._job.spent += usage
