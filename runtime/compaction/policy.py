"""When to fold, and how far."""

from __future__ import annotations

from msgspec import Struct

from .summarizer import Review


class _Default(float):
    """A mark that the user did not set."""


class CompactionPolicy(Struct, frozen=True, kw_only=True):
    """When a session folds, and how far.

    A mark up to 1 is a share of the usable window, which is the window less room for a reply. A larger mark is a number
    of tokens. A mark that would lie above the next is moved below it, so setting `high_water` alone is enough.

    If you set neither `soft_water` nor `high_water`, and the model's price rises above some size, the session folds
    before it gets there.

    Attributes:
        soft_water: At this size, a fold starts in the background.
        high_water: At this size, the next request waits for the fold.
        low_water: The size that a fold aims at.
        tail_tokens: How much of the newest history stays as it is. By default a fifth of the window, up to 20,000.
        automatic: With `False`, only `compact_session` folds.
        fallback: If the summarizer fails and the view cannot be sent, fold with the ledger alone.
        deadline: The seconds that a summary may take in all. By default a summarizer may go on for as long as it makes
            progress, and is given up after 180 s without any.
        native: Let the provider compact, if it can.
        review: Called with each summary and its span. It returns `None` to accept the summary, returns a better one,
            or raises `SummaryRejected`.

    Raises:
        ValueError: A mark or the deadline is not above 0, or `tail_tokens` is negative.
    """

    soft_water: float = _Default(0.7)
    high_water: float = _Default(0.9)
    low_water: float = 0.4
    tail_tokens: int | None = None
    automatic: bool = True
    fallback: bool = True
    deadline: float | None = None
    native: bool = False
    review: Review | None = None

    def __post_init__(self) -> None:
        for name in ("soft_water", "high_water", "low_water", "deadline"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} must be above 0, not {value!r}.")
        if self.tail_tokens is not None and self.tail_tokens < 0:
            raise ValueError(f"tail_tokens must be 0 or more, not {self.tail_tokens!r}.")

    @property
    def has_default_marks(self) -> bool:
        """Whether it is left to Foldline when to fold."""
        return isinstance(self.soft_water, _Default) and isinstance(self.high_water, _Default)
