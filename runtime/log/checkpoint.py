"""The record of a fold, and what came of asking for one."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from .ledger import Ledger

Trigger = Literal["manual", "pre_turn", "mid_turn", "refusal"]


class Coverage(Struct, frozen=True, gc=False):
    """A checkpoint stands in for events 1 to `boundary`. `source_digest` is the hash chain's value there, in hex."""

    boundary: int
    source_digest: str

    @property
    def event_count(self) -> int:
        """How many events are covered."""
        return self.boundary


class NativeState(Struct, frozen=True, gc=False, omit_defaults=True):
    """A provider's own compaction of a history: JSON in `data`, about `tokens` long, of use only to `origin`."""

    origin: str
    data: str
    tokens: int = 0
    text: str = ""  # A readable form, where the provider gives one.


class Trimming(Struct, frozen=True, gc=False, omit_defaults=True):
    """What was done to the tail of a history that has no log to record it in. The kernel's checkpoints have none.

    Attributes:
        planned_at: How many events the history had. Thinking from before then is no longer shown.
        pruned_through: The last event that is pruned, counting from 1.
        clips: The place of each clipped result, and how many of its characters are shown.
    """

    planned_at: int
    pruned_through: int = 0
    clips: tuple[tuple[int, int], ...] = ()


class HistoryCompactCheckpoint(Struct, frozen=True, omit_defaults=True):
    """Stands in for a prefix of the log: with a `summary` (version 2), or with a provider's `native` state (3).

    Attributes:
        checkpoint_id: Its id.
        coverage: The events that it stands in for.
        author: The name of the summarizer that wrote it.
        summary: What the summarizer wrote.
        native: The provider's own compaction, in place of a summary.
        ledger_text: The part of `ledger` that is shown beside the summary.
        ledger: What code has noted of all the covered events.
        previous_checkpoint_id: The checkpoint that this one rolls forward.
        carried: Covered events that still hold, such as pins and the current turn's request.
        degraded: The summarizer failed, so `summary` is an older one, or empty.
        stale_boundary: The last event that such an older summary tells of.
        trimming: Set only by `plan_history_compaction`.
    """

    checkpoint_id: str
    coverage: Coverage
    author: str
    summary: str = ""
    native: NativeState | None = None
    ledger_text: str = ""
    ledger: Ledger | None = None
    previous_checkpoint_id: str | None = None
    carried: tuple[int, ...] = ()
    degraded: bool = False
    stale_boundary: int = 0
    trimming: Trimming | None = None

    @property
    def version(self) -> int:
        """2 for a summary, and 3 for a provider's native state."""
        return 3 if self.native else 2

    @property
    def source_digest(self) -> str:
        """The hash chain's value at the last covered event, in hex."""
        return self.coverage.source_digest

    @property
    def summarized(self) -> int:
        """The last event that `summary` tells of."""
        return self.stale_boundary if self.degraded or self.native else self.coverage.boundary

    def serves(self, origin: str) -> bool:
        """Whether the provider named `origin` can read this checkpoint."""
        return self.native is None or self.native.origin == origin


class ContextCompactionOutcome(Struct, frozen=True, gc=False, omit_defaults=True):
    """What came of a fold. `str()` gives a notice fit to show a user.

    Attributes:
        kind: Whether the view was `compacted`, was left `unchanged`, or the fold `failed`.
        reason: A stable word for why. A fold that only pruned old results is `compacted`, with the reason `pruned`.
        detail: More about a failure, in words.
        checkpoint_id: The new checkpoint, if there is one.
        tokens_before: The request's size before the fold.
        tokens_after: Its size after.
        turn_id: The turn that the fold was part of. A fold by hand is a turn of its own.
    """

    kind: Literal["compacted", "unchanged", "failed"]
    reason: str | None = None
    detail: str = ""
    checkpoint_id: str | None = None
    tokens_before: int = 0
    tokens_after: int = 0
    turn_id: str = ""

    def __str__(self) -> str:
        why = _REASONS.get(self.reason or "", self.reason)
        if self.kind == "compacted":
            sizes = f"Context compacted from {self.tokens_before:,} to {self.tokens_after:,} tokens"
            return f"{sizes}{f' ({why})' if why else ''}. The full history is kept."
        lead = "Context unchanged" if self.kind == "unchanged" else "Compaction failed"
        return f"{lead}: {why}{f' ({self.detail})' if self.detail else ''}."


_REASONS = {
    "pruned": "old tool results set aside",
    "degraded": "with no new summary, as the summarizer was unavailable",
    "empty_history": "there is no history yet",
    "already_compacted": "nothing has happened since the last fold",
    "no_safe_completed_span": "no finished step can be folded yet",
    "no_gain": "a summary would be no shorter than the history",
    "superseded": "the history changed while the fold was under way",
    "stopped": "the fold was stopped",
    "summarizer_failed": "the summarizer raised an error",
    "deadline": "the summarizer did not finish in time",
    "empty_summary": "the summary was empty",
    "malformed_summary": "the summary was not in the form asked for",
    "output_length": "the summary was cut off",
    "summary_too_long": "the summary left too little room",
    "rejected": "the summary was rejected in review",
    "breaker_open": "folds keep failing, so the summarizer is given a rest",
    "session_busy": "another process is using the session",
    "store_failed": "the checkpoint could not be stored",
    "corrupt_log": "the log is damaged",
    "internal_error": "the fold met an unexpected error",
    "native_failed": "the provider's own compaction failed",
    "context_budget_exhausted": "the request does not fit the model's window",
}
