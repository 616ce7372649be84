"""A turn's snapshot, which is a function of its events."""

from __future__ import annotations

from typing import Any, Generic

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from typing_extensions import TypeVar

from .log.checkpoint import ContextCompactionOutcome
from .log.content import NO_USAGE, ToolCall, Usage
from .log.events import (
    ApprovalAnswered,
    ApprovalRequested,
    AssistantMessage,
    CheckpointRecorded,
    CompactionFailed,
    Event,
    Finish,
    ResultsPruned,
    Status,
    ToolResult,
    TurnEnded,
    TurnStarted,
    UsageRecorded,
)

Output = TypeVar("Output", default=Any)


class PendingApproval(Struct, frozen=True):
    """A call that waits for `approve` or `deny`. `call_id` is the kernel's, and `call` is what the model wrote."""

    call_id: str
    call: ToolCall

    @property
    def name(self) -> str:
        return self.call.name

    @property
    def arguments(self) -> dict[str, Any]:
        return msgspec.json.decode(self.call.arguments.strip() or "{}", type=dict[str, Any])


class Turn(Struct, Generic[Output], frozen=True):
    """`text`, `finish` and `calls` are those of the latest reply. `reason` says why a turn did not complete."""

    session_id: str
    turn_id: str
    status: Status = "running"
    text: str = ""
    output: Output | None = None
    reason: str = ""
    finish: Finish = "stop"
    calls: tuple[ToolCall, ...] = ()
    steps: int = 0
    usage: Usage = NO_USAGE
    pending_approvals: tuple[PendingApproval, ...] = ()
    context_compaction_outcome: ContextCompactionOutcome | None = None
    first_seq: int = 0


def outcome_of(event: CheckpointRecorded | ResultsPruned | CompactionFailed) -> ContextCompactionOutcome:
    if isinstance(event, CompactionFailed):
        return ContextCompactionOutcome("failed", event.reason, event.detail, turn_id=event.turn_id)
    reason, checkpoint_id = "pruned", None
    if isinstance(event, CheckpointRecorded):
        reason, checkpoint_id = "degraded" if event.checkpoint.degraded else "", event.checkpoint.checkpoint_id
    sizes = event.tokens_before, event.tokens_after
    return ContextCompactionOutcome("compacted", reason or None, "", checkpoint_id, *sizes, event.turn_id)


def advance(turn: Turn[Output], event: Event) -> Turn[Output]:
    """The turn after one more of its events."""
    match event:
        case AssistantMessage():
            usage, calls = turn.usage + event.usage, tuple(event.calls)
            return replace(turn, text=event.text, finish=event.finish, calls=calls, steps=turn.steps + 1, usage=usage)
        case TurnStarted():
            return replace(turn, status="running", reason="", first_seq=turn.first_seq or event.seq)
        case TurnEnded():
            outcome = event.outcome or turn.context_compaction_outcome
            return replace(turn, status=event.status, reason=event.reason, context_compaction_outcome=outcome)
        case ToolResult() | ApprovalAnswered() if turn.pending_approvals:
            pending = tuple(asked for asked in turn.pending_approvals if asked.call.id != event.call_id)
            return replace(turn, pending_approvals=pending)
        case ApprovalRequested():
            asked = [PendingApproval(event.approval_id, call) for call in turn.calls if call.id == event.call_id]
            return replace(turn, pending_approvals=(*turn.pending_approvals, *asked))
        case UsageRecorded():
            return replace(turn, usage=turn.usage + event.usage)
        case CheckpointRecorded() | ResultsPruned() | CompactionFailed():
            return replace(turn, context_compaction_outcome=outcome_of(event))
    return turn
