"""All the messages that a session's actor takes. `Command[T]` is answered with a `T`."""

from __future__ import annotations

import contextvars
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, TypeVar

from msgspec import Struct

from foldline.kernel.ports import Beginning, Ending, Look, Proposal
from foldline.kernel.setup import Setup
from foldline.runtime.log.checkpoint import ContextCompactionOutcome
from foldline.runtime.log.events import Event, UserMessage
from foldline.runtime.view.view import View

from .jobs import FoldJob, Job, TurnJob

Answer = TypeVar("Answer")

Edit = Callable[[View], Awaitable[Sequence[Event]]]


class Command(Struct, Generic[Answer], frozen=True):
    pass


# From callers


class Submit(Command[TurnJob], frozen=True):
    """Queue a turn. If it wants to know when it is `durable`, and its id is in the queue, the answer is that turn."""

    job: TurnJob


class Stop(Command[list[Job]], frozen=True):
    """Stop this `job`, or else the turn and the fold that are under way. Answered with what was told to stop."""

    job: Job | None = None
    queued_too: bool = False
    started_by: int | None = None  # Spare a turn that started after this event, since the caller cannot have meant it.


class HoldQueue(Command[None], frozen=True):
    """Start no queued turn until each such hold has been ended by another of these, with `holds` false."""

    holds: bool


class Append(Command[list[Event]], frozen=True):
    """Log whatever `edit` makes of the current view. Answered with the logged events."""

    edit: Edit


class Erase(Command[Answer], frozen=True):
    """Own the session and those of its sub-agents, and have `work` delete or rewrite them. It is given their ids."""

    work: Callable[[list[str]], Awaitable[Answer]]


class Refresh(Command[None], frozen=True):
    """Bring the view up to date with the store."""


# From the turn runner, and from the task that attends it


class Begin(Command[Beginning], frozen=True):
    job: TurnJob
    setup: Setup
    messages: Sequence[UserMessage]


class Commit(Command[None], frozen=True):
    job: TurnJob
    events: Sequence[Event]


class Complete(Command[bool], frozen=True):
    """Log the answer, and end the turn unless steering has come that it has not heard."""

    job: TurnJob
    events: Sequence[Event]


class Pause(Command[bool], frozen=True):
    """End the turn as waiting for these calls, unless one of them has been answered."""

    job: TurnJob
    call_ids: Sequence[str]


class End(Command[None], frozen=True):
    """The runner is gone without having completed or paused the turn. Log how it ended."""

    job: TurnJob
    ending: Ending


# About folds


class Watch(Command[None], frozen=True):
    """Have the monitor take a look. `context` is for the fold that may follow."""

    look: Look
    job: TurnJob | None
    context: contextvars.Context


class Compact(Command[FoldJob], frozen=True):
    """Start a fold. Answered with the fold under way, which may be an earlier one."""

    job: FoldJob


class Propose(Command[ContextCompactionOutcome], frozen=True):
    """The compactor is gone. Log what it proposed, unless the log has been rewritten since, and what it spent."""

    job: FoldJob
    proposal: Proposal


AnyCommand = (
    Submit
    | Stop
    | HoldQueue
    | Append
    | Erase[Any]
    | Refresh
    | Begin
    | Commit
    | Complete
    | Pause
    | End
    | Watch
    | Compact
    | Propose
)
