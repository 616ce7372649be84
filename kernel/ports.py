"""The boundary between a session's actor and its children.

A child is given a *spec*, which says what to do, and a *port*, which is all that it can reach of the session. It reads
the view, and never changes it. It asks for events to be logged, and gives its result by returning it.

    child          spec       port        result
    turn runner    TurnSpec   TurnPort    Ending
    monitor        Look       SessionPort whether to fold
    compactor      FoldSpec   FoldPort    Proposal
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from foldline.runtime.compaction.summarizer import Summarizer
from foldline.runtime.log.checkpoint import ContextCompactionOutcome, Trigger
from foldline.runtime.log.events import (
    CheckpointRecorded,
    CompactionFailed,
    Event,
    ResultsPruned,
    Status,
    UsageRecorded,
    UserMessage,
)
from foldline.runtime.provider import ModelSettings
from foldline.runtime.turn import Turn
from foldline.runtime.updates import Update
from foldline.runtime.view.view import View

from .errors import ErrorSource
from .history.reader import LogReader
from .hooks import HookChain
from .setup import AnyAgent, Folding, Setup
from .stores.base import Head
from .tools.context import CallContext


class TurnSpec(Struct, frozen=True, kw_only=True):
    """A turn as its caller asked for it. With no `messages`, it resumes the session's last turn."""

    turn_id: str
    agent: AnyAgent
    messages: Sequence[UserMessage]
    deps: Any = None
    output_type: Any = None
    settings: ModelSettings | None = None
    passed: frozenset[str] = frozenset()  # The keywords that the caller passed.
    only_interrupted: bool = False
    parent: str = ""  # For a sub-agent's turn, the session that it works for.
    parent_hooks: HookChain | None = None  # And the hooks in force there, which stay in force.


class Ending(Struct, frozen=True):
    """How a turn ended."""

    status: Status
    reason: str = ""


class Look(Struct, frozen=True):
    """Asks the monitor whether a fold is due."""

    folding: Folding
    trigger: Trigger


class FoldSpec(Struct, frozen=True):
    """A fold as it was asked for."""

    folding: Folding
    trigger: Trigger
    urgent: bool = False  # A request is waiting for it.
    needed_by: float = float("inf")  # On the event loop's clock: when that request must do without a summary.
    focus: str | None = None  # This and the next two are for a fold by hand.
    summarize: Summarizer | None = None
    checkpoint_id: str | None = None


FoldEvent = CheckpointRecorded | ResultsPruned | CompactionFailed


class Proposal(Struct, frozen=True):
    """What a compactor has made of the log as it was at `head`. With no `events`, `outcome` says why."""

    head: Head
    events: Sequence[FoldEvent] = ()
    outcome: ContextCompactionOutcome | None = None
    keeps_calls: bool = True


class FoldWaitedFor(Struct, frozen=True):
    """`is_own` is false if the fold was under way already, or was stopped or superseded."""

    outcome: ContextCompactionOutcome
    is_own: bool


class SessionPort(Protocol):
    """What every child has."""

    @property
    def session_id(self) -> str: ...

    @property
    def view(self) -> View:
        """Read-only. A fold replaces it, so ask again after each `await`."""

    @property
    def log(self) -> LogReader: ...

    def publish(self, update: Update) -> None:
        """Tell the session's readers. It never waits."""

    def report(self, source: ErrorSource, error: Exception) -> None:
        """Give the application an exception that the child has dealt with."""


class RequestPort(SessionPort, Protocol):
    """What it takes to keep requests within the model's window."""

    async def commit(self, *events: Event) -> None:
        """Log these in one write. Cancellation does not take them back."""

    def watch(self, look: Look) -> None:
        """Have the monitor take a look, beside whatever the caller does next."""

    async def wait_for_fold(self, spec: FoldSpec) -> FoldWaitedFor:
        """Start a fold, or join the one that is under way. Cancellation leaves it running."""


Beginning = Literal[
    "begun",
    "repeated",  # The turn's id has been used for the same request, so the turn is that earlier one.
    "handed_off",  # Another process has handed the session to another agent, which must be set up instead.
]


class TurnPort(RequestPort, Protocol):
    @property
    def turn(self) -> Turn[Any]:
        """The turn, as its logged events leave it."""

    @property
    def hooks(self) -> HookChain | None:
        """Those in force since the last `set_up`."""

    async def refresh(self) -> None:
        """Make the view current."""

    async def set_up(self, agent: AnyAgent) -> Setup: ...

    async def begin(self, setup: Setup, messages: Sequence[UserMessage]) -> Beginning:
        """Take the session, and log the turn's opening."""

    def expect_reply(self, *, keep_if_stopped: bool) -> int:
        """Note that a request is going out, and return the last event that it shows."""

    async def complete(self, *events: Event) -> bool:
        """Log the answer and end the turn. False if steering has come that it must hear first: the turn goes on."""

    async def pause(self, call_ids: Sequence[str]) -> bool:
        """End the turn as waiting for these calls. False if one has been answered meanwhile: the turn goes on."""

    def tool_context(self, call_id: str, report: Callable[[str], None]) -> CallContext: ...


class FoldPort(SessionPort, Protocol):
    @property
    def needed_by(self) -> float:
        """As in the spec, but a request that starts to wait for the fold later brings it forward."""

    def may_summarize(self, urgent: bool) -> bool:
        """False while the summarizer keeps failing."""

    def spend(self, usage: Sequence[UsageRecorded]) -> None:
        """These are logged whatever becomes of the fold, unless the session is deleted."""
