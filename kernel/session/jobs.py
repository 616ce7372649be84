"""The actor's records of its turns and folds. Only the actor's side writes them: callers wait on them and read them."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import anyio

from foldline.kernel.errors import SessionBusy
from foldline.kernel.history.reader import LogReader
from foldline.kernel.ports import FoldSpec, TurnSpec
from foldline.runtime.log.checkpoint import ContextCompactionOutcome
from foldline.runtime.log.events import UsageRecorded
from foldline.runtime.turn import Turn
from foldline.runtime.updates import ToolProgress, Update

STOPPED = ContextCompactionOutcome("unchanged", "stopped")


@dataclass(eq=False, slots=True, kw_only=True)
class Job:
    log: LogReader  # Its actor's, and so a way to tell whose job this is.
    context: contextvars.Context = field(default_factory=contextvars.copy_context)  # Its caller's, for its child.
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)  # Cancelled to stop its child.
    done: anyio.Event = field(default_factory=anyio.Event)
    error: Exception | None = None  # For its caller to raise.


@dataclass(eq=False, slots=True)
class ReplyInProgress:
    asked_at: int = 0
    keep_if_stopped: bool = False
    text: list[str] = field(default_factory=list)
    thinking: list[str] = field(default_factory=list)

    def clear(self) -> None:
        self.text.clear()
        self.thinking.clear()


@dataclass(eq=False, slots=True, kw_only=True)
class TurnJob(Job):
    spec: TurnSpec
    turn: Turn[Any]  # As its logged events leave it.
    listener: Callable[[Update | None], None] | None = None  # Gets its updates, and `None` once it is done.
    durable: anyio.Event | None = None  # Set once it has begun or is done, if a caller waits only for that.
    submitted_at: float = field(default_factory=anyio.current_time)
    started_at: int = 0  # The `seq` of its `TurnStarted`.
    output_type: object = None  # Its own, or that of the agent in charge.
    reply: ReplyInProgress = field(default_factory=ReplyInProgress)
    progress: dict[str, ToolProgress] = field(default_factory=dict)  # The latest of each running call, by its id.


@dataclass(eq=False, slots=True, kw_only=True)
class FoldJob(Job):
    spec: FoldSpec
    turn_id: str = ""  # A fold by hand is a turn of its own.
    needed_by: float = float("inf")
    announced: bool = False  # Readers have been told that it began.
    spent: list[UsageRecorded] = field(default_factory=list)
    outcome: ContextCompactionOutcome = STOPPED


# The jobs that the running code is part of, outermost first. A tool that calls the kernel is inside its turn.
enclosing_jobs: contextvars.ContextVar[tuple[Job, ...]] = contextvars.ContextVar("foldline_jobs", default=())


def refuse_self_wait(log: LogReader, call: str, kind: type[Job] = Job) -> None:
    """Raise if `call` comes from inside a job of this `kind` and this actor, which it would wait for."""
    if any(job.log is log and isinstance(job, kind) and not job.done.is_set() for job in enclosing_jobs.get()):
        raise SessionBusy(
            f"{call} on session {log.session_id!r} would wait for the turn or fold that it was called from."
        )
