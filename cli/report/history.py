"""The size of every request that a session made, and what each fold replaced, from one pass over its log."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from foldline.cli.ui.wording import Fold
from foldline.runtime.log.events import AssistantMessage, CheckpointRecorded, Event, ResultsPruned
from foldline.runtime.view.view import View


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
    """`replaced` are the events that left the view or became markers. `step` is the first that could show that."""

    event: Fold
    replaced: Sequence[int]
    step: int


class History(Struct, frozen=True):
    steps: list[Step]
    shrinks: list[Shrink]


def trace(events: Sequence[Event]) -> History:
    """`events` is a log from its start. A fold replays only its tail, and only requests with no usage are counted."""
    replies = {event.asked_at or event.seq - 1: event for event in events if isinstance(event, AssistantMessage)}
    history, view, shown = History([], []), View(), 0
    for done, event in enumerate(events):
        if reply := replies.get(done):
            tokens = reply.usage.input_tokens or _estimate(view, history.steps, shown)
            history.steps.append(_step(reply, done, tokens, view))
            shown = len(view.messages)
        replaced: Sequence[int] = ()
        if isinstance(event, CheckpointRecorded):
            checkpoint, boundary = event.checkpoint, event.checkpoint.coverage.boundary
            replaced = range(view.checkpoint.coverage.boundary + 1 if view.checkpoint else 1, boundary + 1)
            view = View(checkpoint, [*(events[seq - 1] for seq in checkpoint.carried), *events[boundary:done]])
        elif isinstance(event, ResultsPruned):
            pairs = zip(view.messages, view.after_pruning(event.through), strict=True)
            replaced = [before.seq for before, after in pairs if after is not before]
        if isinstance(event, Fold):
            history.shrinks.append(Shrink(event, replaced, len(history.steps)))
        view.apply(event)
    return history


def _estimate(view: View, steps: list[Step], shown: int) -> int:
    """Build on the step before, of `shown` messages. An import's usage knows of compactions that its log does not."""
    if steps and view.reset_at <= steps[-1].asked_at:
        return steps[-1].tokens + sum(size.tokens() for size in view.sizes[shown:])
    return view.total.tokens()


def _step(reply: AssistantMessage, asked_at: int, tokens: int, view: View) -> Step:
    agent, usage = view.state.agent, reply.usage
    window = view.state.learned.context_window or (agent.context_window if agent else 0)
    marks = agent.marks if agent else (0, 0, 0)
    return Step(reply.seq, asked_at, tokens, usage.cached_tokens, not usage.input_tokens, window, marks)
