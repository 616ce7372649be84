"""What kernels that share a store say to each other. None of it is stored, and any of it can be lost."""

from __future__ import annotations

import msgspec
from msgspec import Struct

from foldline.kernel.errors import Blocked, EventRefused, InvalidCall, NotFound, describe, exhausted
from foldline.kernel.errors import ContextBudgetExhausted as Exhausted
from foldline.runtime.errors import FoldlineError
from foldline.runtime.log.events import UserMessage
from foldline.runtime.updates import Delta, FoldEnded, FoldProgress, FoldStarted, ToolProgress

from .feed import Logged

LiveUpdate = Delta | FoldStarted | FoldProgress | FoldEnded | ToolProgress | Logged

_ERRORS: dict[str, type[FoldlineError]] = {
    kind.__name__: kind for kind in (Blocked, EventRefused, InvalidCall, NotFound)
}


class _Signal(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Request(_Signal, frozen=True):
    """To all. The kernel that runs the session's turn sends a `Reply` to the address `sender`, and the rest ignore it.

    With a `message`, it logs that steering or pin. With none, it stops the turn, if that had started by `started_by`.
    """

    request_id: str
    sender: str
    session_id: str
    message: UserMessage | None = None
    started_by: int = 0
    queued_too: bool = False


class Reply(_Signal, frozen=True):
    """Unless `is_final`, it only says that the request is being worked on."""

    request_id: str
    is_final: bool = True
    succeeded: bool = False
    error_type: str = ""
    error: str = ""

    @classmethod
    def of_error(cls, request_id: str, error: Exception) -> Reply:
        outcome = error.turn.context_compaction_outcome if isinstance(error, Exhausted) else None
        return cls(request_id, error_type=type(error).__name__, error=outcome.detail if outcome else describe(error))

    def raise_any_error(self, session_id: str) -> None:
        if self.error_type == Exhausted.__name__:
            raise exhausted(session_id, self.error)
        if self.error_type:
            raise _ERRORS.get(self.error_type, FoldlineError)(self.error)


class Following(_Signal, frozen=True):
    """To all, again and again: the kernel at `sender` has these readers. Each is given with its session's id."""

    sender: str
    readers: dict[str, str]


class Updates(_Signal, frozen=True):
    """To the kernel that has this reader. Each `sender` numbers what it sends a reader from 0, so a loss shows."""

    reader: str
    sender: str
    number: int
    updates: list[LiveUpdate]


Signal = Request | Reply | Following | Updates

encode = msgspec.json.Encoder().encode
_decoder: msgspec.json.Decoder[Signal] = msgspec.json.Decoder(Signal)
decode = _decoder.decode
