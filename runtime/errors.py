"""The errors that the pure code and providers raise."""

from __future__ import annotations

from typing import Any, Literal

ErrorKind = Literal[
    "context",  # The input is longer than the window.
    "input_plus_output",  # The input may fit, but not together with the output cap.
    "max_tokens",  # The output cap is too high, whatever the input.
    "bytes",  # The request has too many bytes.
    "exceeds_rate_allowance",  # This one request is larger than the allowance per minute, so waiting cannot help.
    "thinking",  # Replayed thinking or reasoning was refused.
    "tools_unsupported",
    "rate_limit",
    "capacity",  # The server is overloaded or failed.
    "connection",  # No connection, a timeout or a cut stream.
    "billing",
    "auth",
    "bad_request",
]


class FoldlineError(Exception):
    """The base of every error that Foldline defines.

    Each can be pickled or copied with all of its fields, so it can cross from a worker process to its parent.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        # By default an exception is rebuilt by calling its class with `args`, which fails for a constructor that
        # takes anything but the message. This goes around the constructor.
        return _rebuild, (type(self), self.args), vars(self)


def _rebuild(kind: type[FoldlineError], args: tuple[Any, ...]) -> FoldlineError:
    error = kind.__new__(kind)
    error.args = args
    return error


class ProviderError(FoldlineError):
    """A request to a model failed, after any retries.

    The kernel acts on `kind`, and learns from the figures. A figure that the server did not state is `None`.
    Each argument is also an attribute.

    Args:
        message: What happened. It may be logged, so it must hold no key.
        kind: The cause, which decides the remedy.
        status: The HTTP status, which is 200 for an error inside a stream.
        window: The context window in tokens. For `exceeds_rate_allowance`, the allowance.
        prompt_tokens: The size of the refused request, by the server's count.
        max_output_tokens: The highest output cap that the model takes.
        retry_after: The seconds that the server asked us to wait.
    """

    def __init__(
        self,
        message: str,
        kind: ErrorKind = "bad_request",
        *,
        status: int | None = None,
        window: int | None = None,
        prompt_tokens: int | None = None,
        max_output_tokens: int | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.status = status
        self.window = window
        self.prompt_tokens = prompt_tokens
        self.max_output_tokens = max_output_tokens
        self.retry_after = retry_after

    @property
    def too_large(self) -> bool:
        """Whether a shorter input would help."""
        return self.kind in ("context", "input_plus_output", "bytes", "exceeds_rate_allowance")

    @property
    def transient(self) -> bool:
        """Whether the same request may succeed later."""
        return self.kind in ("rate_limit", "capacity", "connection")


class SummaryRejected(FoldlineError):
    """A summarizer or a review hook raises this to fail a fold.

    Args:
        detail: What was wrong with the summary. It becomes the outcome's `detail`.
        reason: A short, stable word for it. It becomes the outcome's `reason`.
    """

    def __init__(self, detail: str = "", reason: str = "rejected") -> None:
        super().__init__(detail)
        self.reason = reason


class CorruptLog(FoldlineError):
    """The stored log is not what was written.

    Args:
        session_id: The damaged session. It is also an attribute.
        seq: The first event that is wrong or missing. It is also an attribute.
        problem: What is wrong with that event.
    """

    def __init__(self, session_id: str, seq: int, problem: str) -> None:
        super().__init__(f"Session {session_id!r} is damaged at event {seq}: {problem}. Restore it from a backup.")
        self.session_id = session_id
        self.seq = seq
