"""The size of every request that a session made, and what each fold, prune and rewind took out of the view."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from foldline.cli.ui.wording import Fold
from foldline.runtime.log.content import Opaque, Thinking, Usage
from foldline.runtime.log.events import (
    AgentConfigured,
    AssistantMessage,
    CheckpointRecorded,
    CompactionFailed,
    Event,
    LimitLearned,
    Message,
    ResultsPruned,
    Rewound,
    SummaryImported,
)
from foldline.runtime.log.rewind import is_taken_back, remaining_ranges, taken_back
from foldline.runtime.log.state import State
from foldline.runtime.sizing.size import size_of
from foldline.runtime.view.view import View

E = TypeVar("E", CheckpointRecorded, SummaryImported)

_BYTES_PER_TOKEN = 4


class Step(Struct, frozen=True, gc=False):
    """The request made after the event `asked_at`, which the event `seq` answered. With no agent, `window` is 0."""

    seq: int
    asked_at: int
    tokens: int
    cached: int
    estimated: bool  # The provider reported no usage.
    window: int
    marks: tuple[int, int, int]


class Shrink(Struct, frozen=True):
    """Something that made the view smaller, or tried to.

    Attributes:
        event: What the log says of it.
        replaced: The events that it covered, turned into markers or took back.
        step: The index of the first step that could show it.
        released: Events that earlier folds covered but kept word for word, and that this fold let go.
    """

    event: Fold | Rewound | SummaryImported
    replaced: Sequence[int]
    step: int
    released: Sequence[int] = ()


class History(Struct, frozen=True):
    """All that `trace` finds. `taken_back` is as of the log's end."""

    steps: list[Step]
    shrinks: list[Shrink]
    taken_back: list[range]
    messages: int
    models: list[str]


def trace(events: Sequence[Event]) -> History:
    """Follow a log from its start. It is read twice, in order, and no more of it is held than a view's worth."""
    asks = {
        event.asked_at or event.seq - 1: _Ask(event.seq, event.usage, is_imported=not event.asked_at)
        for event in events
        if isinstance(event, AssistantMessage)
    }
    tracer = _Tracer(events)
    for event in events:
        if ask := asks.get(event.seq - 1):
            tracer.add_step(ask)
        tracer.apply(event)
    return History(tracer.steps, tracer.shrinks, tracer.taken_back, tracer.messages, list(tracer.models))


class _Ask(Struct, frozen=True, gc=False):
    seq: int
    usage: Usage
    is_imported: bool


class _Tracer:
    def __init__(self, events: Sequence[Event]) -> None:
        self.steps: list[Step] = []
        self.shrinks: list[Shrink] = []
        self.taken_back: list[range] = []
        self.messages = 0
        self.models: dict[str, None] = {}
        self._events = events
        self._head = 0
        self._rewinds: list[Rewound] = []
        self._limits = State()  # It is told only of agents and their limits.
        self._has_usage = False
        # The view is built only when it is needed, since that of a long import holds the whole transcript.
        self._view: View | None = None
        self._shown = 0  # How many messages the view had at the last step.

    def add_step(self, ask: _Ask) -> None:
        tokens = ask.usage.input_tokens or (self._estimate_imported() if ask.is_imported else self._estimate())
        agent = self._limits.agent
        window = self._limits.learned.context_window or (agent.context_window if agent else 0)
        marks, reported = agent.marks if agent else (0, 0, 0), bool(ask.usage.input_tokens)
        self.steps.append(Step(ask.seq, self._head, tokens, ask.usage.cached_tokens, not reported, window, marks))
        self._has_usage |= reported
        self._shown = len(self._view.messages) if self._view else 0

    def apply(self, event: Event) -> None:
        if isinstance(event, Fold | Rewound | SummaryImported):
            self.shrinks.append(self._shrink(event))
        elif isinstance(event, AgentConfigured | LimitLearned):
            self._limits.apply(event)
            self.models |= {event.model: None} if isinstance(event, AgentConfigured) else {}
        if isinstance(event, Rewound):
            self._rewinds.append(event)
            self.taken_back = taken_back(self._rewinds)
        if isinstance(event, Rewound | CheckpointRecorded):
            self._view, self._shown = None, 0
        elif self._view:
            self._view.apply(event)
        self.messages += isinstance(event, Message)
        self._head = event.seq

    def _shrink(self, event: Fold | Rewound | SummaryImported) -> Shrink:
        step = len(self.steps)
        match event:
            case CheckpointRecorded(checkpoint=checkpoint):
                earlier = self._latest(CheckpointRecorded)
                first = earlier.checkpoint.coverage.boundary + 1 if earlier else 1
                released = sorted(set(earlier.checkpoint.carried) - set(checkpoint.carried)) if earlier else ()
                return Shrink(event, list(self._remaining(first, checkpoint.coverage.boundary)), step, released)
            case SummaryImported():
                summary = self._latest(SummaryImported)
                first = (summary.kept_from or summary.seq + 1) if summary else 1
                return Shrink(event, list(self._remaining(first, (event.kept_from or event.seq) - 1)), step)
            case ResultsPruned():
                view = self._built_view()
                pairs = zip(view.messages, view.after_pruning(event.through), strict=True)
                return Shrink(event, [before.seq for before, after in pairs if after is not before], step)
            case Rewound():
                return Shrink(event, list(self._remaining(event.first, self._head)), step)
            case CompactionFailed():
                return Shrink(event, (), step)

    def _remaining(self, first: int, last: int) -> Iterator[int]:
        for start, end in remaining_ranges(first, last, self.taken_back):
            yield from range(start, end + 1)

    def _latest(self, kind: type[E]) -> E | None:
        events = (shrink.event for shrink in reversed(self.shrinks))
        return next((e for e in events if isinstance(e, kind) and not is_taken_back(e.seq, self.taken_back)), None)

    def _built_view(self) -> View:
        if not self._view:
            fold = self._latest(CheckpointRecorded)
            checkpoint = fold.checkpoint if fold else None
            carried, boundary = (checkpoint.carried, checkpoint.coverage.boundary) if checkpoint else ((), 0)
            events = (self._events[seq - 1] for seq in (*carried, *self._remaining(boundary + 1, self._head)))
            self._view = View(checkpoint, (event for event in events if not isinstance(event, Rewound)))
        return self._view

    def _estimate(self) -> int:
        """Build on the step before, whose size the provider may have reported, unless the view was reset since."""
        view = self._built_view()
        if self._shown and view.reset_at <= self.steps[-1].asked_at:
            return self.steps[-1].tokens + sum(size.tokens() for size in view.sizes[self._shown :])
        return view.total.tokens()

    def _estimate_imported(self) -> int:
        """Build on the last step of this branch, or on the other program's summary if that came since."""
        base = next((step for step in reversed(self.steps) if not is_taken_back(step.seq, self.taken_back)), None)
        tokens, first = (base.tokens, base.seq) if base else (0, 1)
        if (summary := self._latest(SummaryImported)) and summary.seq > first:
            tokens, first = len(summary.text.encode()) // _BYTES_PER_TOKEN, summary.kept_from or summary.seq
        for seq in self._remaining(first, self._head):
            if isinstance(message := self._events[seq - 1], AssistantMessage):
                message = replace(
                    message, parts=tuple(p for p in message.parts if not isinstance(p, Thinking | Opaque))
                )
            if isinstance(message, Message):
                size = size_of(message)
                # To fill a gap between reported sizes, bytes are close enough, and spare loading the tokenizer.
                tokens += size.text_bytes // _BYTES_PER_TOKEN + size.guess if self._has_usage else size.tokens()
        return tokens
