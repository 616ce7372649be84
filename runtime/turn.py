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
    Message,
    ResultRequested,
    ResultsPruned,
    Status,
    ToolResult,
    TurnEnded,
    TurnStarted,
    UsageRecorded,
)

Output = TypeVar("Output", default=Any)


class _PendingCall(Struct, frozen=True):
    """A call that a turn is waiting on.

    Attributes:
        call_id: The id to answer it by.
        call: The call, with the arguments that it would run with.
    """

    call_id: str
    call: ToolCall

    @property
    def name(self) -> str:
        """The tool's name."""
        return self.call.name

    @property
    def arguments(self) -> dict[str, Any]:
        """The call's arguments, as plain JSON values."""
        return msgspec.json.decode(self.call.arguments.strip() or "{}", type=dict[str, Any])


class PendingApproval(_PendingCall, frozen=True):
    """A call that waits for `RuntimeKernel.approve` or `RuntimeKernel.deny`."""


class PendingResult(_PendingCall, frozen=True):
    """A call of an external tool that waits for `RuntimeKernel.submit_result`."""


class Turn(Struct, Generic[Output], frozen=True):
    """One request and all that has followed from it so far.

    Attributes:
        session_id: Its session.
        turn_id: Its id.
        status: Whether it is running, or how it ended.
        text: The text of the latest reply.
        output: The answer as an `output_type`, once the turn has completed.
        reason: Why the turn did not complete.
        finish: How the latest reply ended. `length` means that the output cap cut `text` off.
        calls: The calls of the latest reply.
        steps: How many replies there have been.
        usage: Its tokens, with those of its sub-agents and folds.
        pending_approvals: The calls that wait to be approved or denied.
        context_compaction_outcome: What came of the latest fold during it.
        first_seq: Its first event.
        pending_results: The external calls that wait for their results.
        last_seq: The event that ended it, or 0 while it runs.
    """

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
    pending_results: tuple[PendingResult, ...] = ()
    last_seq: int = 0


def outcome_of(event: CheckpointRecorded | ResultsPruned | CompactionFailed) -> ContextCompactionOutcome:
    if isinstance(event, CompactionFailed):
        return ContextCompactionOutcome("failed", event.reason, event.detail, turn_id=event.turn_id)
    reason, checkpoint_id = "pruned", None
    if isinstance(event, CheckpointRecorded):
        reason, checkpoint_id = "degraded" if event.checkpoint.degraded else "", event.checkpoint.checkpoint_id
    sizes = event.tokens_before, event.tokens_after
    return ContextCompactionOutcome("compacted", reason or None, "", checkpoint_id, *sizes, event.turn_id)


def with_arguments(call: ToolCall, event: ApprovalRequested | ApprovalAnswered | ResultRequested | None) -> ToolCall:
    """The call as it is to be run: with the arguments that `event` gives, if it gives any."""
    return replace(call, arguments=event.arguments) if event and event.arguments else call


def advance(turn: Turn[Output], event: Event) -> Turn[Output]:
    """The turn after one more of its events."""
    match event:
        case AssistantMessage():
            usage, calls = turn.usage + event.usage, tuple(event.calls)
            return replace(turn, text=event.text, finish=event.finish, calls=calls, steps=turn.steps + 1, usage=usage)
        case TurnStarted():
            return replace(turn, status="running", reason="", first_seq=turn.first_seq or event.seq, last_seq=0)
        case TurnEnded():
            outcome = event.outcome or turn.context_compaction_outcome
            return replace(
                turn, status=event.status, reason=event.reason, context_compaction_outcome=outcome, last_seq=event.seq
            )
        case ToolResult() if turn.pending_approvals or turn.pending_results:
            approvals = tuple(each for each in turn.pending_approvals if each.call.id != event.call_id)
            results = tuple(each for each in turn.pending_results if each.call.id != event.call_id)
            return replace(turn, pending_approvals=approvals, pending_results=results)
        case ApprovalAnswered():
            approvals = tuple(each for each in turn.pending_approvals if each.call.id != event.call_id)
            calls = tuple(with_arguments(call, event) if call.id == event.call_id else call for call in turn.calls)
            return replace(turn, pending_approvals=approvals, calls=calls)
        case ResultRequested():
            awaited = [
                PendingResult(call.id, with_arguments(call, event)) for call in turn.calls if call.id == event.call_id
            ]
            return replace(turn, pending_results=(*turn.pending_results, *awaited))
        case ApprovalRequested():
            asked = [
                PendingApproval(event.approval_id, with_arguments(call, event))
                for call in turn.calls
                if call.id == event.call_id
            ]
            return replace(turn, pending_approvals=(*turn.pending_approvals, *asked))
        case UsageRecorded():
            return replace(turn, usage=turn.usage + event.usage)
        case CheckpointRecorded() | ResultsPruned() | CompactionFailed():
            return replace(turn, context_compaction_outcome=outcome_of(event))
    return turn


def add_as_run(messages: list[Message], event: Event) -> None:
    """Add `event` to a list of a log's messages, in which each call has the arguments that it ran with."""
    if isinstance(event, Message):
        messages.append(event)
    elif isinstance(event, ApprovalAnswered) and event.arguments:
        for place in range(len(messages) - 1, -1, -1):
            if isinstance(reply := messages[place], AssistantMessage):
                edited = {call: with_arguments(call, event) for call in reply.calls if call.id == event.call_id}
                parts = (edited.get(part, part) if isinstance(part, ToolCall) else part for part in reply.parts)
                messages[place] = replace(reply, parts=tuple(parts))
                return
