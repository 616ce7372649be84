"""How large a request may be: a policy's marks, laid on a model's limits."""

from __future__ import annotations

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from foldline.runtime.log.events import NOTHING_LEARNED, LimitLearned
from foldline.runtime.provider import Limits

from .policy import CompactionPolicy


class Marks(NamedTuple):
    low: int
    soft: int
    high: int


class Budget(Struct, frozen=True, gc=False):
    """Sizes in tokens, from large to small: `window`, `ceiling`, then `usable` and the marks."""

    window: int  # What input and output share. It may be lower than the stated one, after a refusal.
    ceiling: int  # The largest request that is sent at all. Only a stated window lowers it.
    usable: int  # The largest request that leaves proper room for a reply.
    marks: Marks
    tail: int
    max_output: int | None
    max_bytes: int

    @classmethod
    def of(cls, policy: CompactionPolicy, limits: Limits, learned: LimitLearned = NOTHING_LEARNED) -> Budget:
        stated = _least(limits.context_window, learned.context_window)
        window = _least(stated, learned.ceiling)
        max_output = _least(limits.max_output_tokens or 0, learned.max_output_tokens) or None
        reserve = min(max_output or 16_384, window // 4)
        usable = window - reserve

        def tokens(mark: float) -> int:
            return int(mark * usable if mark <= 1 else min(mark, usable))

        low, soft, high = tokens(policy.low_water), tokens(policy.soft_water), tokens(policy.high_water)
        soft = soft if soft <= high else high * 7 // 9
        low = low if low < soft else soft * 4 // 7
        tail = min(window // 5, 20_000) if policy.tail_tokens is None else policy.tail_tokens
        ceiling = stated - min(reserve, stated // 16, 1024)
        max_bytes = _least(limits.max_request_bytes, learned.max_bytes)
        return cls(window, ceiling, usable, Marks(low, soft, high), tail, max_output, max_bytes)

    def load(self, tokens: int, weight: int) -> int:
        """One figure for both limits: `weight`, in bytes, counts as the same share of the usable window."""
        return max(tokens, weight * self.usable // self.max_bytes)

    def marks_above(self, floor: int) -> Marks:
        """The marks, moved up if the `floor` that no fold can remove would leave them too close to it."""
        base = self.marks.low // 2
        if floor <= base:
            return self.marks
        top = max(self.usable, min((floor + self.ceiling) // 2, floor + self.usable // 4))
        return Marks(*(floor + (mark - base) * max(top - floor, 0) // (self.usable - base) for mark in self.marks))

    def below(self, load: int) -> Budget:
        """A budget under which `load` is too much, for when the provider refuses what the estimate allowed."""
        if load >= self.usable:
            return self
        marks = Marks(*(mark * load // self.usable for mark in self.marks))
        return replace(self, usable=load, marks=marks, max_bytes=max(self.max_bytes * load // self.usable, 1))

    def output_cap(self, tokens: int) -> int | None:
        """The cap to send with a request of this size."""
        room = self.window - tokens - tokens // 50
        return self.max_output and min(self.max_output, max(room, self.window // 32, 16))

    def result_share(self, floor: int, calls: int) -> int:
        """The tokens that each result of a batch may show."""
        return max(min((self.marks_above(floor).high - floor) // 4, 25_000) // calls, 100)


def _least(first: int, second: int) -> int:
    """The lesser of two limits, where 0 is no limit."""
    return min(first, second) if first and second else first or second


def exceeds_high_water(tokens: int, context_window: int, policy: CompactionPolicy | None = None) -> bool:
    """Whether a request of this size should wait for a fold."""
    return tokens > Budget.of(policy or CompactionPolicy(), Limits(context_window)).marks.high
