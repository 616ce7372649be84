"""The errors that the pure code and providers raise."""

from __future__ import annotations

from typing import Literal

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
    """The base of every error that Foldline defines."""


class ProviderError(FoldlineError):
    """A request failed, after any retries. The kernel acts on `kind`, and learns from the figures that were stated."""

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
        self.window = window  # For `exceeds_rate_allowance`, the allowance.
        self.prompt_tokens = prompt_tokens
        self.max_output_tokens = max_output_tokens
        self.retry_after = retry_after

    @property
    def too_large(self) -> bool:
        """Whether a shorter input would help."""
        return self.kind in ("context", "input_plus_output", "bytes", "exceeds_rate_allowance")


class SummaryRejected(FoldlineError):
    """A summarizer or a review hook raises this to fail a fold, with `reason` as the outcome's."""

    def __init__(self, detail: str = "", reason: str = "rejected") -> None:
        super().__init__(detail)
        self.reason = reason


class CorruptLog(FoldlineError):
    """The stored log is not what was written. `seq` is the first event that is wrong or missing."""

    def __init__(self, session_id: str, seq: int, problem: str) -> None:
        super().__init__(f"Session {session_id!r} is damaged at event {seq}: {problem}. Restore it from a backup.")
        self.session_id = session_id
        self.seq = seq
