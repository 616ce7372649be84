"""When to fold, and how far."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from msgspec import Struct

from .summarizer import Span

Review = Callable[[str, Span], Awaitable[str | None] | str | None]


class CompactionPolicy(Struct, frozen=True, kw_only=True):
    """A mark up to 1 is a share of the usable window, and a larger one is a number of tokens.

    A mark that would lie above the next is moved below it, so setting `high_water` alone is enough.
    """

    soft_water: float = 0.7  # A fold starts in the background.
    high_water: float = 0.9  # The next request waits for it.
    low_water: float = 0.4  # What a fold aims at.
    tail_tokens: int | None = None  # Recent events kept as they are: by default a fifth of the window, up to 20,000.
    automatic: bool = True
    fallback: bool = True  # If the summarizer fails and the view cannot be sent, fold with the ledger alone.
    deadline: float = 180.0  # Seconds that one fold may take.
    native: bool = False  # Let the provider compact, if it can.
    review: Review | None = None  # Returns `None` to accept a summary or a better one, or raises `SummaryRejected`.

    def __post_init__(self) -> None:
        for name in ("soft_water", "high_water", "low_water", "deadline"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be above 0, not {getattr(self, name)!r}.")
        if self.tail_tokens is not None and self.tail_tokens < 0:
            raise ValueError(f"tail_tokens must be 0 or more, not {self.tail_tokens!r}.")
