"""How large a request may be: a policy's marks, laid on a model's limits.

All sizes are in tokens.

    0        floor             low          soft      high    usable   ceiling  window
    ├──────────┼────────┬───────┼────────────┼─────────┼────────┼─────────┼───────┤
     what no     room     tail    a session    a fold    a request  the room for a reply
     fold can   for the           grows here   runs in   waits for
     remove    checkpoint                    background  the fold

- The *window* is what a request and its reply share.
- The *ceiling* is the largest request that is sent at all. It leaves room for only a short reply.
  A window that was only inferred from a refusal (`LimitLearned.ceiling`) moves all the others down and leaves this one
  where it is, so that a wrong guess causes early folds and never a refused message.
- *Usable* is the largest request that leaves proper room for a reply. The marks are shares of it.
- The *floor* is the instructions, the tools, and the messages that survive every fold.
- The *load* is a request's size, or more if its bytes are nearer to their limit than its tokens are.
"""

from __future__ import annotations

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from foldline.runtime.log.events import NOTHING_LEARNED, LimitLearned
from foldline.runtime.provider import Limits

from .policy import CompactionPolicy

DEFAULT_WINDOW = 128_000  # For a history whose model is not known.

_USUAL_REPLY = 16_384  # The room that is kept for a reply if the model has no output cap.
_SHORT_REPLY = 1024  # The room that the ceiling leaves.
_SHORTEST_REPLY = 16  # Some providers refuse a lower cap.
_MAX_TAIL = 20_000
_MAX_BATCH = 25_000  # The most that the results of one reply's calls may show together.
_MIN_RESULT = 100
_ESTIMATE_ERROR = 50  # An estimate may be low by one part in this many.


class Marks(NamedTuple):
    low: int
    soft: int
    high: int


class Budget(Struct, frozen=True, gc=False):
    window: int  # It may be lower than the one that the provider claims, after a refusal.
    ceiling: int  # Only a window that a server stated lowers it. An inferred one does not.
    usable: int
    marks: Marks
    tail: int
    max_output: int | None
    max_bytes: int
    bytes_ceiling: int  # Like `ceiling`, it is not lowered by a limit that was only inferred.

    @classmethod
    def of(cls, policy: CompactionPolicy, limits: Limits, learned: LimitLearned = NOTHING_LEARNED) -> Budget:
        stated = _least(limits.context_window, learned.context_window)
        window = _least(stated, learned.ceiling)
        max_output = _least(limits.max_output_tokens or 0, learned.max_output_tokens) or None
        reply = min(max_output or _USUAL_REPLY, window // 4)
        usable = window - reply
        affordable = _least(usable, limits.price_step or 0) if policy.has_default_marks else usable
        return cls(
            window=window,
            ceiling=stated - min(reply, stated // 16, _SHORT_REPLY),
            usable=usable,
            marks=_marks(policy, affordable),
            tail=min(window // 5, _MAX_TAIL) if policy.tail_tokens is None else policy.tail_tokens,
            max_output=max_output,
            max_bytes=_least(limits.max_request_bytes, learned.max_bytes),
            bytes_ceiling=limits.max_request_bytes,
        )

    def load(self, tokens: int, size_in_bytes: int) -> int:
        """One figure for both limits: a share of the most bytes counts as the same share of the usable window."""
        return max(tokens, size_in_bytes * self.usable // self.max_bytes)

    def marks_above(self, floor: int) -> Marks:
        """The marks, squeezed upwards if `floor` is so high that a fold would leave no room to work in."""
        usual_floor = self.marks.low // 2
        if floor <= usual_floor:
            return self.marks
        # A very high floor may take some of the reply's room, but no more than half of what is left above it.
        top = max(self.usable, min((floor + self.ceiling) // 2, floor + self.usable // 4))
        space, usual_space = max(top - floor, 0), self.usable - usual_floor
        return Marks(*(floor + (mark - usual_floor) * space // usual_space for mark in self.marks))

    def below(self, load: int) -> Budget:
        """A budget under which `load` is too much, for when the provider refuses what the estimate allowed."""
        if load >= self.usable:
            return self
        marks = Marks(*(mark * load // self.usable for mark in self.marks))
        return replace(self, usable=load, marks=marks, max_bytes=max(self.max_bytes * load // self.usable, 1))

    def output_cap(self, tokens: int) -> int | None:
        """The cap to send with a request of this size: the model's own, or what is left of the window."""
        left = self.window - tokens - tokens // _ESTIMATE_ERROR
        return self.max_output and min(self.max_output, max(left, self.window // 32, _SHORTEST_REPLY))

    def result_share(self, floor: int, calls: int) -> int:
        """What each result of a reply's `calls` may show. Together they get a quarter of the room to work in."""
        batch = min((self.marks_above(floor).high - floor) // 4, _MAX_BATCH)
        return max(batch // calls, _MIN_RESULT)


def halved_cap(cap: int | None, times: int) -> int | None:
    return cap and max(cap >> times, _SHORTEST_REPLY) if times else cap


def _marks(policy: CompactionPolicy, usable: int) -> Marks:
    def tokens(mark: float) -> int:
        return int(mark * usable if mark <= 1 else min(mark, usable))

    low, soft, high = tokens(policy.low_water), tokens(policy.soft_water), tokens(policy.high_water)
    # A mark that is out of order is put where the defaults (0.4, 0.7 and 0.9) would have it.
    soft = soft if soft <= high else high * 7 // 9
    low = low if low < soft else soft * 4 // 7
    return Marks(low, soft, high)


def _least(first: int, second: int) -> int:
    """The lesser of two limits, where 0 is no limit."""
    return min(first, second) if first and second else first or second


def exceeds_high_water(tokens: int, context_window: int, policy: CompactionPolicy | None = None) -> bool:
    """Whether a request should wait for a fold.

    Args:
        tokens: The request's size, as `estimate_next_request_tokens` gives it.
        context_window: The model's window.
        policy: The marks, if not the default ones.

    Returns:
        Whether the size is above the high mark.
    """
    return tokens > Budget.of(policy or CompactionPolicy(), Limits(context_window)).marks.high
