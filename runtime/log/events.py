"""Everything that a log can hold. These structs are the stored format: add to them, but never rename or reorder."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from .checkpoint import ContextCompactionOutcome, HistoryCompactCheckpoint, Trigger
from .content import NO_USAGE, Content, ReplyPart, Text, ToolCall, ToolSpec, Usage

Status = Literal["running", "completed", "stopped", "awaiting_approval", "limit_reached", "interrupted", "failed"]
Finish = Literal["stop", "length", "window", "refusal", "invalid", "pause", "interrupted"]
UserKind = Literal["request", "context", "steer", "pin", "unpin", "notice", "system"]


class _Event(Struct, frozen=True, gc=False, kw_only=True, omit_defaults=True, tag_field="type"):
    seq: int = 0  # The place in the log, from 1. The kernel sets this and the next two.
    at: int = 0  # Milliseconds since 1970.
    turn_id: str = ""

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class _Message(_Event, frozen=True, kw_only=True):
    partial: bool = False  # A snapshot of something still streaming. The kernel logs none.
    extra: dict[str, Any] | None = None  # Keys of an imported message that mean nothing here, kept for export.


def _text(parts: tuple[Content | ReplyPart, ...], joiner: str) -> str:
    return joiner.join([part.text for part in parts if isinstance(part, Text)])


class UserMessage(_Message, frozen=True, tag="user_message"):
    """Anything said to the model. An `unpin` names the pin's `seq` in `pin_id`. A `notice` is the runtime's own."""

    parts: tuple[Content, ...]
    kind: UserKind = "request"
    pin_id: int = 0

    @property
    def text(self) -> str:
        return _text(self.parts, "\n")


class AssistantMessage(_Message, frozen=True, tag="assistant_message"):
    """One whole reply. `asked_at` is the last event that its request could show.

    `finish` is `stop` for a whole reply, with or without calls; `length` or `window` if the output cap or the context
    window cut it off; `invalid` if the provider disowned it; `pause` if it asks to be sent back; and `interrupted` if
    the turn was stopped. Only the calls of a whole reply are run.
    """

    parts: tuple[ReplyPart, ...]
    usage: Usage = NO_USAGE
    finish: Finish = "stop"
    asked_at: int = 0

    @property
    def text(self) -> str:
        return _text(self.parts, "")

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]


class ToolResult(_Message, frozen=True, tag="tool_result"):
    """Answers the call with this id in the latest reply. If `clip` is set, the view shows that many characters."""

    call_id: str
    parts: tuple[Content, ...]
    name: str = ""
    is_error: bool = False
    clip: int = 0

    @property
    def text(self) -> str:
        return _text(self.parts, "\n")


class AgentConfigured(_Event, frozen=True, tag="agent_configured"):
    """All that a request takes from the agent, and the marks that were in force, in tokens."""

    provider: str
    model: str
    instructions: str
    tools: tuple[ToolSpec, ...]
    context_window: int
    marks: tuple[int, int, int]  # Low, soft, high.


class LimitLearned(_Event, frozen=True, tag="limit_learned"):
    """What refusals have taught about the current provider. Each such event replaces the last, and 0 is unknown.

    `context_window` was stated by the server. `ceiling` and `max_bytes` are inferred, so they bring folds forward
    but never cause a message to be refused.
    """

    context_window: int = 0
    ceiling: int = 0
    max_bytes: int = 0
    max_output_tokens: int = 0
    refuses_tools: bool = False


class TurnStarted(_Event, frozen=True, tag="turn_started"):
    """Logged again, with the same `turn_id`, each time that the turn is resumed."""


class TurnEnded(_Event, frozen=True, tag="turn_ended"):
    """A manual fold is a turn that has only this end, with its `outcome`. A turn that could not fit has one too."""

    status: Status
    reason: str = ""
    outcome: ContextCompactionOutcome | None = None


class CheckpointRecorded(_Event, frozen=True, tag="history_compact_checkpoint_recorded"):
    """A fold. `session_usage` is the total so far, so that a session can open here without reading what is covered."""

    checkpoint: HistoryCompactCheckpoint
    trigger: Trigger = "manual"
    tokens_before: int = 0
    tokens_after: int = 0
    duration_ms: int = 0
    session_usage: Usage = NO_USAGE


class ResultsPruned(_Event, frozen=True, tag="results_pruned"):
    """Long results and media up to the event `through` are shown as markers from here on."""

    through: int
    trigger: Trigger
    tokens_before: int
    tokens_after: int


class CompactionFailed(_Event, frozen=True, tag="context_compaction_failed_open"):
    reason: str
    trigger: Trigger
    detail: str = ""


class ThinkingDropped(_Event, frozen=True, tag="thinking_dropped"):
    """The provider refused its own earlier thinking, so none from before this event is sent again."""


class ApprovalRequested(_Event, frozen=True, tag="approval_requested"):
    """`call_id` is the provider's id, which may recur. `approval_id` is the kernel's, which never does."""

    call_id: str
    approval_id: str


class ApprovalAnswered(_Event, frozen=True, tag="approval_answered"):
    call_id: str
    approved: bool
    reason: str = ""


class ApprovedCallStarted(_Event, frozen=True, tag="approved_call_started"):
    call_id: str


class SubagentStarted(_Event, frozen=True, tag="subagent_started"):
    call_id: str
    session_id: str


class UsageRecorded(_Event, frozen=True, tag="usage_recorded"):
    """Tokens that no logged reply accounts for."""

    source: Literal["summarizer", "subagent", "discarded_reply"]
    usage: Usage
    model: str = ""


class Rewound(_Event, frozen=True, tag="rewound"):
    """The events from `first` up to this one are taken back. They stay in the log, and leave the view."""

    first: int


class SummaryImported(_Event, frozen=True, tag="summary_imported"):
    """Another program compacted its history here, and wrote `text`. It is kept for readers, and no model is shown it.

    `program` names that program. `tokens_before` is its own count, and `kept_from` is the first event that it went
    on showing beside its summary. Either is 0 if the transcript does not say.
    """

    text: str
    program: str = ""
    tokens_before: int = 0
    kept_from: int = 0


Message = UserMessage | AssistantMessage | ToolResult
Event = (
    Message
    | AgentConfigured
    | LimitLearned
    | TurnStarted
    | TurnEnded
    | CheckpointRecorded
    | ResultsPruned
    | CompactionFailed
    | ThinkingDropped
    | ApprovalRequested
    | ApprovalAnswered
    | ApprovedCallStarted
    | SubagentStarted
    | UsageRecorded
    | Rewound
    | SummaryImported
)
