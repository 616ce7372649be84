"""The two kinds of work that a session's actor supervises, and all the messages that it takes."""

from __future__ import annotations

import contextvars
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import anyio
from msgspec import Struct

from foldline.kernel.agent import Agent
from foldline.kernel.errors import SessionBusy
from foldline.kernel.stores.base import Head
from foldline.kernel.tools.schema import Codec
from foldline.kernel.tools.tool import Tool
from foldline.runtime.compaction.budget import Budget
from foldline.runtime.compaction.policy import CompactionPolicy
from foldline.runtime.compaction.summarizer import Summarizer
from foldline.runtime.log.checkpoint import ContextCompactionOutcome, Trigger
from foldline.runtime.log.content import Usage
from foldline.runtime.log.events import AgentConfigured, Event, Status, UserMessage
from foldline.runtime.provider import Limits
from foldline.runtime.turn import Turn
from foldline.runtime.view.view import View

from .feed import Feed

if TYPE_CHECKING:
    from .actor import Session


class Setup(Struct, frozen=True):
    """An agent, with what had to be fetched before it could take a turn."""

    agent: Agent
    limits: Limits
    tools: dict[str, Tool]

    def budget(self, view: View) -> Budget:
        return Budget.of(self.agent.policy, self.limits, view.state.learned)

    def is_repeatable(self, name: str) -> bool:
        return name in self.tools and self.tools[name].safe_to_repeat


@dataclass(eq=False, slots=True)
class Job:
    """A turn, from when it is asked for. With no `messages`, it resumes the session's last turn."""

    session: Session
    turn: Turn[Any]
    agent: Agent
    messages: Sequence[UserMessage]
    may_repeat: bool = False  # The caller chose the turn's id.
    may_switch: bool = False  # The caller chose the agent.
    deps: Any = None
    output: Codec[Any] | None = None
    feed: Feed | None = None
    announced: anyio.Event | None = None  # Set once the turn is durable or over, for a caller who waits only for that.

    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    done: anyio.Event = field(default_factory=anyio.Event)
    started_at: int = 0  # The `seq` of its `TurnStarted`.
    text: list[str] = field(default_factory=list)  # Of the reply that is streaming.
    asked_at: int = 0
    error: Exception | None = None


@dataclass(eq=False, slots=True)
class Fold:
    """One attempt at compaction. An `urgent` one holds up a request."""

    session: Session
    trigger: Trigger
    setup: Setup | None
    urgent: bool = False
    turn_id: str = ""  # This and the next three are for a manual fold.
    focus: str | None = None
    summarize: Summarizer | None = None
    checkpoint_id: str | None = None

    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    done: anyio.Event = field(default_factory=anyio.Event)
    spent: list[tuple[str, Usage]] = field(default_factory=list)  # By each request, with its model's name.
    outcome: ContextCompactionOutcome = ContextCompactionOutcome("unchanged", "stopped")  # noqa: RUF009
    error: Exception | None = None

    @property
    def policy(self) -> CompactionPolicy:
        return self.setup.agent.policy if self.setup else CompactionPolicy()


# The turns and folds that the running code is part of, outermost first.
inside: contextvars.ContextVar[tuple[Job | Fold, ...]] = contextvars.ContextVar("foldline_inside", default=())


def refuse_self_wait(session: Session, call: str, *kinds: type) -> None:
    if any(work.session is session and isinstance(work, kinds) and not work.done.is_set() for work in inside.get()):
        raise SessionBusy(f"{call} on session {session.id!r} would wait for the turn or fold that it was called from.")


class Submit(Struct, frozen=True):
    """Queue a turn."""

    job: Job


class Begin(Struct, frozen=True):
    """From the runner: take the session and log the turn's opening. Answered with whether there is a turn to run."""

    job: Job
    setup: Setup
    configured: AgentConfigured


class Commit(Struct, frozen=True):
    """From the runner: log these as part of the running turn."""

    job: Job
    events: Sequence[Event]


class End(Struct, frozen=True):
    """From the runner: log these and end the turn. Answered with `False` if steering has come that it must hear."""

    job: Job
    events: Sequence[Event]
    status: Status
    reason: str = ""


class Append(Struct, frozen=True):
    """From a caller: log whatever `write` makes of the current view. Answered with the logged events."""

    write: Callable[[View], Awaitable[Sequence[Event]]]


class Compact(Struct, frozen=True):
    """From any trigger. Answered with the fold under way, which may be an earlier one."""

    fold: Fold


class Propose(Struct, frozen=True):
    """From the compactor: log these, unless the log that they were made from has been folded or replaced since."""

    fold: Fold
    events: Sequence[Event]
    head: Head
    folded_at: int


class Delete(Struct, frozen=True):
    """Remove the log."""


Command = Submit | Begin | Commit | End | Append | Compact | Propose | Delete
