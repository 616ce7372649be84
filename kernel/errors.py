"""The errors that the kernel raises."""

from __future__ import annotations

from typing import Any

from foldline.runtime.errors import FoldlineError
from foldline.runtime.turn import Turn


class TurnFailed(FoldlineError):
    """The turn's `__cause__` ended it. What it did is logged, and the session can take another turn or resume this."""

    def __init__(self, message: str, turn: Turn[Any]) -> None:
        super().__init__(message)
        self.turn = turn


class ContextBudgetExhausted(TurnFailed):
    """The request does not fit the model, and no fold that the policy allows can make it fit."""


class SessionBusy(FoldlineError):
    """Another process kept the session for too long, or the call would have had to wait for itself."""


class NotFound(FoldlineError, LookupError):
    """There is no such session, turn, pin or approval."""


class InvalidCall(FoldlineError, ValueError):
    """The session is in no state for this call. Nothing was changed."""


def closed() -> InvalidCall:
    return InvalidCall("The kernel is closing.")


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, FoldlineError) else f"{type(error).__name__}: {error}".removesuffix(": ")
