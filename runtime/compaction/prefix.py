"""Where a history can be cut without parting a call from its result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, takewhile

from foldline.runtime.log.events import AssistantMessage, Event, Message, ToolResult


def safe_cuts(events: Iterable[Event]) -> Iterator[int]:
    """Each number of leading events after which no call is open, from 1 up."""
    unanswered: Counter[str] = Counter()
    for count, event in enumerate(events, 1):
        if isinstance(event, AssistantMessage):
            unanswered.update(call.id for call in event.calls)
        elif isinstance(event, ToolResult):
            unanswered[event.call_id] -= 1
            if unanswered[event.call_id] <= 0:
                del unanswered[event.call_id]
        if not unanswered:
            yield count


def select_safe_compaction_prefix(
    events: Sequence[Event], *, reserve_tail_events: int = 0, is_pinned: Callable[[Event], bool] | None = None
) -> int | None:
    """How many leading events can be folded, or `None` if none can.

    The prefix leaves the last `reserve_tail_events` alone, and stops before the first partial or pinned event.
    """

    def foldable(event: Event) -> bool:
        return not (isinstance(event, Message) and event.partial) and not (is_pinned and is_pinned(event))

    candidates = islice(events, max(len(events) - max(reserve_tail_events, 0), 0))
    return max(safe_cuts(takewhile(foldable, candidates)), default=None)
