"""The errors that the kernel raises."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import anyio

from ..runtime.errors import FoldlineError
from ..runtime.turn import Turn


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


@contextmanager
def contained() -> Iterator[None]:
    """Turn whatever a user's code raises into one plain `Exception`, unless it is a real cancellation or Ctrl-C."""
    try:
        yield
    except BaseException as error:
        cancelled = anyio.current_effective_deadline() == float("-inf")
        first = error
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        if isinstance(first, Exception):
            raise first from first.__cause__
        if isinstance(first, KeyboardInterrupt | GeneratorExit):
            raise
        if cancelled and isinstance(first, anyio.get_cancelled_exc_class()):
            raise
        raise RuntimeError(f"it raised {describe(first)}") from error
