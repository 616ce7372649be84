"""What passes between the event loop, which retries a call until its deadline, and the threads that make each try."""

from __future__ import annotations

from msgspec import Struct

from foldline.kernel.stores.worker import Unavailable

SILENCE = "it did not answer in time"


class Attempt(Struct, gc=False):
    """The terms on which one call is tried.

    Attributes:
        deadline: The `time.monotonic()` after which nothing is sent, and soon after which an answer is given up on.
        extra_seconds: How much longer the answer may take, for work that grows with a session.
        unsure: An earlier try lost its connection, and may have been committed.
    """

    deadline: float
    extra_seconds: float = 0.0
    unsure: bool = False


class Signal(Struct, gc=False):
    """A signal that waits to be sent, and is dropped after its deadline."""

    deadline: float
    message: bytes
    to: str | None


class Setback(Unavailable):
    """A try failed for a reason that may pass. It never reaches the store's callers.

    Attributes:
        sent: The statement was sent and its answer was lost.
        blocked: It was rolled back, because it waited too long for a lock.
        full: The server has all the connections that it allows.
    """

    def __init__(self, reason: str, *, sent: bool = False, blocked: bool = False, full: bool = False) -> None:
        super().__init__(reason)
        self.sent = sent
        self.blocked = blocked
        self.full = full
