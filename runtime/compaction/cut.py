"""Chooses where a fold cuts a view, and how much room its checkpoint gets. `budget.py` explains the terms.

Two kinds of size meet here. *Loads* are by the provider's count, and are compared with the marks. *Tokens* are by the
local tokenizer, which is all that a checkpoint can be measured with before it is sent. `density` converts between them.
"""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

from msgspec import Struct

from foldline.runtime.ledger.share import MAX_CHECKPOINT_TOKENS
from foldline.runtime.log.events import AssistantMessage, Message, ToolResult
from foldline.runtime.sizing.size import Size, Total, size_of, size_of_setup
from foldline.runtime.view.view import View

from .budget import Budget, Marks
from .prefix import safe_cuts

FRAME_TOKENS = 64  # The checkpoint's own wording.

_DECENT_ROOM = (
    600  # A checkpoint gets this much even if that misses the low mark, as long as it is well under the soft.
)
_BYTES_PER_TOKEN = 7  # What a token of prose weighs on the wire, rounded up.
_MOST_FLOOR_WITH_KEPT_CALLS = 0.75  # Of the usable window. Beyond it they are folded too, or nothing else would fit.


class Cut(Struct, frozen=True, gc=False, kw_only=True):
    """All sizes but `before` and `shown_tokens` are by the local tokenizer."""

    boundary: int  # The last event that is covered.
    new_messages: int  # How many of the covered messages no checkpoint has covered before.
    keeps_calls: bool  # The newest calls of `keep_latest` tools are carried over.
    shown: int  # How many of the view's messages are covered, or 0 if those would not make a valid request.
    shown_tokens: int
    before: int  # The request now.
    kept: int  # The request after the fold, without its checkpoint.
    room: int  # What the checkpoint's text should take.
    limit: int  # What the request may come to, for the fold to be worth making.
    gain: int  # What a fold would save if its checkpoint were empty.
    soft: int
    after_pruning: int | None  # The request after a prune, if that alone would reach the low mark.


class Pressure(NamedTuple):
    """The next request's load, and the marks that it is held to."""

    load: int
    marks: Marks


class _Entry(NamedTuple):
    message: Message
    size: Size


def floor_of(view: View, budget: Budget) -> int:
    parts: list[Size | Total] = [view.setup_size, view.standing_size(), view.kept_size()]
    return sum(budget.load(part.tokens(), part.bytes) for part in parts)


def pressure_on(view: View, budget: Budget) -> Pressure:
    return Pressure(budget.load(view.tokens(), view.total.bytes), budget.marks_above(floor_of(view, budget)))


def choose_cut(view: View, budget: Budget, tail: int, last: int | None = None) -> Cut:
    """Keep as much of `tail` as the low mark allows, and cover nothing after the event `last`."""
    return _Cutter(view, budget).cut(tail, view.head if last is None else last)


class _Cutter:
    def __init__(self, view: View, budget: Budget) -> None:
        self.view, self.budget = view, budget
        self.before, self.estimate = view.tokens(), view.total.tokens()
        self.density = max(self.before / self.estimate, 1)

        # After a fold the recall tools are offered, even to an agent that has no others.
        own_tools = view.state.agent.tools if view.state.agent else ()
        self.setup = size_of_setup(view.instructions, view.tools_with_recall(own_tools))
        self.survivors = view.state.standing()
        self.fixed: list[Size | Total] = [self.setup, view.standing_size()]
        kept_calls = view.kept_size()
        with_kept_calls = sum(map(self.load, [*self.fixed, kept_calls]))
        self.keeps_calls = with_kept_calls <= budget.usable * _MOST_FLOOR_WITH_KEPT_CALLS
        if self.keeps_calls:
            self.survivors.update(kept.result for kept in view.state.kept.values())
            self.fixed.append(kept_calls)
        self.floor = sum(map(self.load, self.fixed)) + FRAME_TOKENS
        self.marks = budget.marks_above(self.floor)

        # A checkpoint covers a prefix of the log, and the view's order is not always the log's.
        folded = view.checkpoint.coverage.boundary if view.checkpoint else 0
        entries = (_Entry(*entry) for entry in zip(view.messages, view.sizes, strict=True))
        self.unfolded = sorted((e for e in entries if e.message.seq > folded), key=lambda entry: entry.message.seq)

    def load(self, size: Size | Total) -> int:
        return self.budget.load(int(size.tokens() * self.density), size.bytes)

    def cut(self, tail: int, last: int) -> Cut:
        view, budget = self.view, self.budget
        room = self.wanted_room(tail)
        count = self.count_to_cover(tail, room, last)
        covered, staying = self.unfolded[:count], self.unfolded[count:]
        boundary = min(staying[0].message.seq - 1, last) if staying else last
        kept = sum(size.tokens() for size in self.fixed)
        kept += sum(size.tokens() for message, size in staying if message.seq not in self.survivors)

        # The request must shrink. An image is heavy in bytes and light in tokens, so shedding bytes counts as well.
        limited_by_bytes = budget.load(self.before, view.total.bytes) > self.before
        most = max(self.marks.high if limited_by_bytes else 0, min(self.before, self.estimate) - 1)
        gain = most - kept - FRAME_TOKENS
        room = int(room / max(self.density, _BYTES_PER_TOKEN * budget.usable / budget.max_bytes))
        soft = int(self.marks.soft / self.density)
        shown = self.shown_prefix(boundary)
        unshown_tokens = sum(size.tokens() for size in view.sizes[shown:]) * min(self.before / self.estimate, 1)
        return Cut(
            boundary=boundary,
            new_messages=sum(message.seq not in self.survivors for message, _ in covered),
            keeps_calls=self.keeps_calls,
            shown=shown,
            shown_tokens=self.before - int(unshown_tokens),
            before=self.before,
            kept=kept,
            room=max(min(room, gain * 2 // 3), 0),  # A fold gives back at least a third of what it covers.
            limit=min(most, max(soft, kept + FRAME_TOKENS + room)),
            gain=gain,
            soft=soft,
            after_pruning=self.size_after_pruning(boundary),
        )

    def wanted_room(self, tail: int) -> int:
        """The checkpoint and the tail share what lies between the floor and the low mark."""
        shared = self.marks.low - self.floor
        half, all_but_the_tail = shared // 2, shared - tail
        decent = min((self.marks.soft - self.floor) // 2, _DECENT_ROOM)
        return min(max(half, all_but_the_tail, decent), MAX_CHECKPOINT_TOKENS)

    def count_to_cover(self, tail: int, room: int, last: int) -> int:
        """The fewest unfolded messages that leave a small enough tail, without parting a call from its result."""
        messages = [message for message, _ in self.unfolded]
        loads = [0 if message.seq in self.survivors else self.load(size) for message, size in self.unfolded]
        tail_after = [*accumulate(reversed(loads), initial=0)][::-1]  # For each number of messages covered.
        cuts = [0, *(cut for cut in safe_cuts(messages) if messages[cut - 1].seq <= last)]
        longest_tail = min(tail, self.marks.low - self.floor - room)
        count = next((cut for cut in cuts if tail_after[cut] <= longest_tail), cuts[-1])

        # In a turn, results that the model asked for and has not seen yet are worth missing the low mark for.
        replied = self.view.state.replied if self.view.state.asked else 0
        reply_at = next((at for at in range(count) if messages[at].seq == replied), None)
        if reply_at is not None and any(isinstance(message, ToolResult) for message in messages[reply_at:]):
            before_reply = max(cut for cut in cuts if cut <= reply_at)
            if self.floor + room + tail_after[before_reply] <= self.marks.soft:
                return before_reply
        return count

    def shown_prefix(self, boundary: int) -> int:
        """A summarizer can reuse the provider's cache if the covered messages are the view's first ones."""
        covered = [message.seq <= boundary for message in self.view.messages]
        count = sum(covered)
        if not count or not all(covered[:count]):
            return 0
        last = self.view.messages[count - 1]
        return 0 if isinstance(last, AssistantMessage) and last.calls else count

    def size_after_pruning(self, boundary: int) -> int | None:
        view = self.view
        pairs = zip(view.after_pruning(boundary), view.messages, view.sizes, strict=True)
        pruned = Total([self.setup, *(size if new is old else size_of(new) for new, old, size in pairs)])
        native = view.checkpoint.native.tokens if view.checkpoint and view.checkpoint.native else 0
        tokens = pruned.tokens() + native
        reaches_low = self.budget.load(int(tokens * self.density), pruned.bytes) <= self.marks.low
        return tokens if reaches_low and pruned.bytes < view.total.bytes else None
