"""Rolls a ledger forward over newly folded events.

Each part is gathered from the newest event back, and only until it has more than could be kept.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from msgspec.structs import replace

from foldline.runtime.log.events import AssistantMessage, Event, Message, UserMessage
from foldline.runtime.log.ledger import Entry, Failure, Ledger, Tally
from foldline.runtime.secrets import mask_secrets

from .budget import entry_size, fit, fit_requests, take
from .errors import error_line
from .excerpts import ends_of, gist, prose_of, start_of, statements_in
from .render import page_size
from .sources import extend_sources
from .steps import Step, steps_in
from .upgrade import LONGEST_SHORT_ASK, upgraded

# The stored ledger is larger than its page, so that what was just crowded out can come back at a later fold.
_STORED_PAGES = 1.1
_STORED_ASKS = 0.9  # Pages.
_STORED_NAMES = 1.4  # Pages. Names are stored with their weights, and many are spelled out elsewhere on the page.

# The most characters that are kept of one event.
_LONG_ASK_WIDTH = 6000
_REPLY_WIDTH = 900
_REMARK_WIDTH = 450
_OUTCOME_WIDTH = 70

_TYPICAL_EXCERPT = 350
_REPLY_READ = 3000  # Characters of a reply that its gist is drawn from.
_SHORTEST_REMARK = 50  # Bytes.
_LATEST_CALLS = 3
_POSITION = re.compile(r"\(\d++,\d++\)|:\d++:\d*+|line \d++")  # The same error moves as its file is edited.
# A request that is made again is kept once, at its latest place. But each "yes" answers another question.
_LONGEST_ANSWER, _REPEATED_ANSWERS = 24, 6


def extend_ledger(ledger: Ledger | None, events: Sequence[Event], tokens: int) -> Ledger:
    """Add newly folded events to a ledger. Credentials are masked in all that is kept.

    Args:
        ledger: That of the previous checkpoint, from this release or an earlier one, or `None` at the first fold.
        events: The events since that checkpoint, in order and with their `seq`.
        tokens: The most that the ledger will be shown in, which bounds how much of it is stored.
    """
    ledger = upgraded(ledger or Ledger())
    page = page_size(tokens)
    messages = [event for event in events if isinstance(event, Message) and _is_work(event)]
    requests = [message for message in messages if isinstance(message, UserMessage) and message.kind != "context"]
    replies = [message for message in reversed(messages) if isinstance(message, AssistantMessage)]
    steps = steps_in(messages)

    short = [request for request in requests if len(request.text) <= LONGEST_SHORT_ASK]
    long = [request for request in requests if len(request.text) > LONGEST_SHORT_ASK]
    actions = (_outcome(step) for step in reversed(steps) if step.effect == "acts" and not step.failed)
    # One fold with little room, as beside a huge request, must not cost the later ones the user's words.
    asks_room = max(int(page * _STORED_ASKS), sum(map(entry_size, ledger.asks)))
    asks = fit_requests(_requests(ledger.asks, short, asks_room), asks_room)
    crowding = min(sum(map(entry_size, asks)), page) // 2  # The more requests there are, the less else will be shown.
    extended = replace(
        ledger,
        asked=ledger.asked + len(requests),
        asks=asks,
        long_asks=_requests(ledger.long_asks, long, page),
        replies=_newest(_conclusions(replies), ledger.replies, page * 3 // 4 - crowding),
        remarks=_newest(_remarks(replies), ledger.remarks, page // 3),
        failures=_failures(ledger.failures, steps, page // 4),
        actions=_newest(actions, ledger.actions, page // 4),
        calls=(*ledger.calls, *map(_outcome, steps[-_LATEST_CALLS:]))[-_LATEST_CALLS:],
        tallies=_tallies(ledger.tallies, steps),
        sources=extend_sources(ledger.sources, messages, steps, int(page * _STORED_NAMES) - crowding),
    )
    kept = fit(extended, int(page * _STORED_PAGES))
    listed = {source.label for source in kept.sources}
    sources = tuple(source for source in extended.sources if source.names or source.label in listed)
    return replace(kept, asks=asks, sources=sources)


def _is_work(message: Message) -> bool:
    """Pins and instructions outlive a fold by themselves, and the runtime's notices are about the moment."""
    return not isinstance(message, UserMessage) or message.kind in ("request", "steer", "context")


def _distinct(entries: Iterable[Entry]) -> Iterator[Entry]:
    seen: Counter[str] = Counter()
    for entry in entries:
        seen[entry.text] += 1
        if seen[entry.text] <= (_REPEATED_ANSWERS if len(entry.text) <= _LONGEST_ANSWER else 1):
            yield entry


def _newest(fresh: Iterable[Entry], earlier: Sequence[Entry], room: int) -> tuple[Entry, ...]:
    """The newest entries that could fit once they are shortened, from old to new. `fresh` runs from new to old."""
    entries = _distinct(chain(fresh, reversed(earlier)))
    kept = take(entries, room + 2 * _TYPICAL_EXCERPT, lambda entry: min(len(entry.text), _TYPICAL_EXCERPT))
    return tuple(reversed(kept))


def _requests(earlier: Sequence[Entry], requests: Sequence[UserMessage], room: int) -> tuple[Entry, ...]:
    """The newest requests that fit, and the very first."""
    kept = _newest(map(_request, reversed(requests)), earlier, room)
    first = [*earlier[:1], *map(_request, requests[:1])][:1]
    return (*(entry for entry in first if all(entry.text != other.text for other in kept)), *kept)


def _request(request: UserMessage) -> Entry:
    text = request.text.strip()
    text = mask_secrets(text) if len(text) <= _LONG_ASK_WIDTH else ends_of(text, _LONG_ASK_WIDTH)
    return Entry(request.seq, text or "(no text)")


def _conclusions(replies: Iterable[AssistantMessage]) -> Iterator[Entry]:
    for reply in replies:
        if not reply.calls and (text := reply.text.strip()):
            yield Entry(reply.seq, gist(prose_of(text, _REPLY_READ), _REPLY_WIDTH))


def _remarks(replies: Iterable[AssistantMessage]) -> Iterator[Entry]:
    for reply in replies:
        if reply.calls and len(reply.text.encode(errors="replace")) >= _SHORTEST_REMARK:
            statements = statements_in(prose_of(reply.text, _REPLY_READ))
            if len(statements.encode(errors="replace")) >= _SHORTEST_REMARK:
                yield Entry(reply.seq, gist(statements, _REMARK_WIDTH))


def _outcome(step: Step) -> Entry:
    if step.result is None:
        return Entry(step.seq, f"{step.label} -> (no result)")
    if step.failed:
        return Entry(step.seq, f"{step.label} -> failed")
    is_short = len(step.output) <= _OUTCOME_WIDTH
    # A command says itself what it changed. Another tool's result starts with what it made, such as a new id.
    is_telling = not step.command if step.effect == "acts" else step.effect == "looks" and is_short
    outcome = start_of(step.output, _OUTCOME_WIDTH) if is_telling else ""
    return Entry(step.seq, f"{step.label} -> {outcome}" if outcome else step.label)


def _failures(earlier: Sequence[Failure], steps: Sequence[Step], room: int) -> tuple[Failure, ...]:
    """Each call and error once, with when the call next worked, so that the reader does not fix it a second time."""
    failing_tools = {step.tool for step in steps if step.failed} | {old.call.partition("(")[0] for old in earlier}
    found: dict[tuple[str, str], Failure] = {}
    next_success: dict[str, int] = {}

    def add(failure: Failure) -> None:
        later = found.get(key := (failure.call, _POSITION.sub("", failure.error)))
        found[key] = replace(later, count=later.count + failure.count) if later else failure

    for step in reversed(steps):
        if step.failed:
            add(Failure(step.seq, step.label, error_line(step.output), 1, next_success.get(step.label, 0)))
            if sum(len(call) + len(error) for call, error in found) > room:
                break
        elif step.result and step.tool in failing_tools:
            next_success[step.label] = step.seq
    else:
        for old in reversed(earlier):
            add(replace(old, worked_at=old.worked_at or next_success.get(old.call, 0)))
    return tuple(reversed(found.values()))


def _tallies(earlier: Iterable[Tally], steps: Sequence[Step]) -> tuple[Tally, ...]:
    calls, failures = Counter(step.tool for step in steps), Counter(step.tool for step in steps if step.failed)
    for tally in earlier:
        calls[tally.tool] += tally.calls
        failures[tally.tool] += tally.failures
    return tuple(Tally(tool, count, failures[tool]) for tool, count in calls.most_common())
