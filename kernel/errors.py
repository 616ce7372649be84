"""The errors that the kernel raises."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from foldline.runtime.errors import FoldlineError
from foldline.runtime.log.checkpoint import ContextCompactionOutcome
from foldline.runtime.log.content import clean
from foldline.runtime.secrets import mask_secrets
from foldline.runtime.turn import Turn


class TurnFailed(FoldlineError):
    """An error, which is this one's `__cause__`, ended the turn.

    What the turn did is logged. The session can resume it, or take another.

    Attributes:
        turn: The turn as it ended.
    """

    def __init__(self, message: str, turn: Turn[Any]) -> None:
        super().__init__(message)
        self.turn = turn


class ContextBudgetExhausted(TurnFailed):
    """The request does not fit the model, and no fold that the policy allows can make it fit."""


class SessionBusy(FoldlineError):
    """Another process kept the session for too long, or the call would have had to wait for itself."""


class InUseElsewhere(SessionBusy):
    """Another kernel has the session at this moment, so it is worth trying again."""


class NotFound(FoldlineError, LookupError):
    """There is no such session, turn, pin, approval or external call."""


class InvalidCall(FoldlineError, ValueError):
    """The arguments are wrong, or the session is in no state for this call. Nothing was changed."""


class EventRefused(FoldlineError, ValueError):
    """An event is too large or malformed, so nothing was logged."""


class Blocked(FoldlineError):
    """Raise this in a hook to refuse an input, a reply or a tool call.

    Attributes:
        reason: Why. The caller is told, or for a tool call the model.
    """

    def __init__(self, reason: str = "It was blocked.") -> None:
        super().__init__(reason)
        self.reason = reason


ErrorSource = Literal["turn", "tool", "fold", "monitor", "index", "actor", "signal", "provider"]


class ErrorReport(Struct, frozen=True):
    """An exception that the kernel caught, as its `on_error` callback is given it.

    Attributes:
        session_id: The session in which it was raised, or `""`.
        source: The part of the kernel that caught it.
        error: The exception itself, with its traceback and with nothing masked.
    """

    session_id: str
    source: ErrorSource
    error: Exception


def closed() -> InvalidCall:
    return InvalidCall("The kernel is closing.")


def exhausted(session_id: str, problem: str) -> ContextBudgetExhausted:
    outcome = ContextCompactionOutcome("failed", "context_budget_exhausted", problem)
    turn: Turn[Any] = Turn(
        session_id, "", "failed", reason="context_budget_exhausted", context_compaction_outcome=outcome
    )
    return ContextBudgetExhausted(f"Session {session_id!r} does not fit its model: {problem}.", turn)


def describe(error: BaseException) -> str:
    """An error in words that are safe to log and to show a model."""
    text = str(error) if isinstance(error, FoldlineError) else f"{type(error).__name__}: {error}".removesuffix(": ")
    return mask_secrets(clean(text))
