"""What a summarizer is given, and how its answer is taken."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from msgspec import Struct, field

from foldline.runtime.errors import SummaryRejected
from foldline.runtime.log.content import Usage, clean
from foldline.runtime.log.events import Message
from foldline.runtime.log.ledger import Ledger
from foldline.runtime.provider import Request

T = TypeVar("T")


class Span(Struct, frozen=True, kw_only=True):
    """The messages to be summarized, whole, which follow whatever `previous_summary` tells of."""

    events: Sequence[Message]
    token_budget: int
    previous_summary: str | None = None
    focus: str | None = None
    ledger: Ledger | None = None  # Already rolled forward over `events`.
    omitted: int = 0  # How many events between the previous summary and `events` were left out, to bound a rebuild.

    # The same history as the provider named `origin` has been seeing it, and so has cached.
    request: Request | None = None
    request_tokens: int = 0
    origin: str = ""
    context_window: int = 0  # That provider's, as far as the session has learned it.

    report: Callable[[str], None] = lambda stage: None  # Tells stream readers what the summarizer is doing.
    progress: Callable[[], None] = lambda: None  # Tells the kernel that the summarizer has not stalled.
    spent: list[tuple[str, Usage]] = field(default_factory=list)  # A summarizer adds each model's name and usage.


Summarizer = Callable[[Span], Awaitable[str]]


async def awaited(value: Awaitable[T] | T) -> T:
    """The result of calling a user's function, which may or may not be async."""
    return await value if inspect.isawaitable(value) else value


async def summarize_span(
    span: Span, summarize: Summarizer, review: Callable[[str, Span], Awaitable[str | None] | str | None] | None = None
) -> str:
    """A summary with something in it. Every failure is raised as `SummaryRejected`, with its reason."""
    try:
        summary = _checked(await awaited(summarize(span)))
        if review:
            span.report("reviewing")
            verdict: object = await awaited(review(summary, span))
            if verdict is False:
                raise SummaryRejected
            if isinstance(verdict, str):
                summary = _checked(verdict)
    except SummaryRejected:
        raise
    except Exception as error:
        raise SummaryRejected(f"{type(error).__name__}: {error}", "summarizer_failed") from error
    return summary


def _checked(summary: object) -> str:
    if not isinstance(summary, str) or not summary.strip():
        raise SummaryRejected("" if isinstance(summary, str) else f"it was {type(summary).__name__}", "empty_summary")
    return clean(summary.strip())
