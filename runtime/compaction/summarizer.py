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
from foldline.runtime.secrets import mask_secrets

T = TypeVar("T")


class Span(Struct, frozen=True, kw_only=True):
    """What a summarizer is asked to summarize.

    Attributes:
        events: The messages that follow whatever `previous_summary` tells of. A result is cut to its start and end if
            it has over 200,000 characters, or over 2,000 where an earlier fold left it without a summary.
        token_budget: How long the summary may be.
        previous_summary: The summary of everything before `events`, which the new one replaces.
        focus: What the user wants the summary to give most room to.
        ledger: The ledger, already rolled forward over `events`.
        omitted: How many events between the previous summary and `events` were left out, to bound the work.
        request: The same history as the provider named `origin` has been seeing it, and so has cached.
        request_tokens: The size of `request`.
        origin: The name of the session's provider.
        context_window: That provider's window, as far as the session has learned it.
        report: Call it with a few words to tell readers what the summarizer is doing. It counts as progress.
        progress: Call it now and then during slow work. A summarizer that is silent for 180 s is given up.
        spent: Add the name and the usage of each model that is called, so that the session counts them.
    """

    events: Sequence[Message]
    token_budget: int
    previous_summary: str | None = None
    focus: str | None = None
    ledger: Ledger | None = None
    omitted: int = 0
    request: Request | None = None
    request_tokens: int = 0
    origin: str = ""
    context_window: int = 0
    report: Callable[[str], None] = lambda stage: None
    progress: Callable[[], None] = lambda: None
    spent: list[tuple[str, Usage]] = field(default_factory=list)


Summarizer = Callable[[Span], Awaitable[str]]
"""Writes the summary of a span. It may raise `SummaryRejected` to fail the fold with a reason of its own."""

Review = Callable[[str, Span], Awaitable[str | None] | str | None]


async def awaited(value: Awaitable[T] | T) -> T:
    """The result of calling a user's function, which may or may not be async."""
    return await value if inspect.isawaitable(value) else value


async def summarize_span(span: Span, summarize: Summarizer, review: Review | None = None) -> str:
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
        raise SummaryRejected(mask_secrets(f"{type(error).__name__}: {error}"), "summarizer_failed") from error
    return summary


def _checked(summary: object) -> str:
    if not isinstance(summary, str) or not summary.strip():
        raise SummaryRejected("" if isinstance(summary, str) else f"it was {type(summary).__name__}", "empty_summary")
    return clean(summary.strip())
