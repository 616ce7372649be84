"""Everything that a log can hold.

These structs are the stored format. Add a type, or a last field with a default, but never rename or reorder: an event
must always encode to the bytes that were hashed when it was logged.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from .checkpoint import ContextCompactionOutcome, HistoryCompactCheckpoint, Trigger
from .content import NO_USAGE, Content, ReplyPart, Text, ToolCall, ToolSpec, Usage

Status = Literal[
    "running", "completed", "stopped", "awaiting_approval", "awaiting_result", "limit_reached", "interrupted", "failed"
]
Finish = Literal["stop", "length", "window", "refusal", "invalid", "pause", "interrupted"]
UserKind = Literal["request", "context", "steer", "pin", "unpin", "notice", "system"]


class _Event(Struct, frozen=True, gc=False, kw_only=True, omit_defaults=True, tag_field="type"):
    """The kernel sets these three fields as it logs the event.

    Attributes:
        seq: The event's place in the log, from 1.
        at: Milliseconds since 1970.
        turn_id: The turn that the event belongs to, if any.
    """

    seq: int = 0
    at: int = 0
    turn_id: str = ""

    @property
    def type(self) -> str:
        """The name under which this kind of event is stored, such as `tool_result`."""
        return str(self.__struct_config__.tag)


class _Message(_Event, frozen=True, kw_only=True):
    """An event that a model is shown.

    Attributes:
        partial: The message is a snapshot of one that is still streaming. The kernel logs none.
        extra: Keys of an imported message that mean nothing to Foldline. They are kept for export.
    """

    partial: bool = False
    extra: dict[str, Any] | None = None

    def map_text(self, change: Callable[[str], str]) -> Self:
        """A copy with each text part changed, as a hook that scrubs messages needs.

        Args:
            change: Gives the new text for an old one.

        Returns:
            The same message in all else. Thinking and the arguments of calls are not text parts.
        """
        parts = getattr(self, "parts")  # noqa: B009  Each kind of message declares its own.
        return replace(self, parts=tuple(replace(p, text=change(p.text)) if isinstance(p, Text) else p for p in parts))


def _text(parts: tuple[Content | ReplyPart, ...], joiner: str) -> str:
    if len(parts) == 1 and isinstance(only := parts[0], Text):  # Nearly every message is so.
        return only.text
    return joiner.join([part.text for part in parts if isinstance(part, Text)])


class UserMessage(_Message, frozen=True, tag="user_message"):
    """Anything said to the model.

    Attributes:
        parts: Its text and media.
        kind: A turn's `request`, the `context` given with it, a `steer`, a `pin`, an `unpin`, an imported `system`
            message, or a `notice` from the runtime itself.
        pin_id: For an `unpin`, the `seq` of the pin.
        delivery_id: For steering from another process, an id that keeps a retry from logging it twice.
    """

    parts: tuple[Content, ...]
    kind: UserKind = "request"
    pin_id: int = 0
    delivery_id: str = ""

    @property
    def text(self) -> str:
        """The text parts, one to a line."""
        return _text(self.parts, "\n")


class AssistantMessage(_Message, frozen=True, tag="assistant_message"):
    """One whole reply.

    Attributes:
        parts: Its text, thinking and calls, in the order in which the model wrote them.
        usage: The tokens that the provider reported for it.
        finish: `stop` for a whole reply, with or without calls; `length` or `window` if the output cap or the context
            window cut it off; `refusal` if the model declined; `invalid` if the provider disowned it; `pause` if it
            asks to be sent back; `interrupted` if the turn was stopped. Only the calls of a whole reply are run.
        asked_at: The last event that its request could show. It is 0 for an imported reply.
    """

    parts: tuple[ReplyPart, ...]
    usage: Usage = NO_USAGE
    finish: Finish = "stop"
    asked_at: int = 0

    @property
    def text(self) -> str:
        """The text parts, joined."""
        return _text(self.parts, "")

    @property
    def calls(self) -> list[ToolCall]:
        """The tool calls among the parts."""
        return [part for part in self.parts if isinstance(part, ToolCall)]


class ToolResult(_Message, frozen=True, tag="tool_result"):
    """The answer to one call of the latest reply.

    Attributes:
        call_id: The call's id.
        parts: The whole result.
        name: The tool's name.
        is_error: The call failed, or was not run.
        clip: If not 0, the model is shown only this many characters.
        keep: The call and its result survive folds and prunes, until the same tool has a newer result that is kept.
    """

    call_id: str
    parts: tuple[Content, ...]
    name: str = ""
    is_error: bool = False
    clip: int = 0
    keep: bool = False

    @property
    def text(self) -> str:
        """The text parts, one to a line."""
        return _text(self.parts, "\n")


class AgentConfigured(_Event, frozen=True, tag="agent_configured"):
    """All that a request takes from the agent. It is logged whenever any of it changes.

    Attributes:
        provider: The provider's name. It is empty if the model is called by a loop that is not Foldline's.
        model: The model's name.
        instructions: The system prompt.
        tools: The agent's own tools, without the recall tools.
        context_window: The window that the provider claims.
        marks: The low, soft and high marks, in tokens.
        vendor: Whose service the provider calls, for prices.
        chain: If a `Fallback` chose this provider, the names of all that it chooses among.
    """

    provider: str
    model: str
    instructions: str
    tools: tuple[ToolSpec, ...]
    context_window: int
    marks: tuple[int, int, int]
    vendor: str = ""
    chain: str = ""


class LimitLearned(_Event, frozen=True, tag="limit_learned"):
    """What refusals have taught about the current provider. Each such event replaces the last, and 0 is unknown.

    Attributes:
        context_window: The window that the server stated.
        ceiling: A lower window that was inferred. It brings folds forward, but never causes a message to be refused.
        max_bytes: An inferred limit on a request's bytes, which acts in the same way.
        max_output_tokens: The highest output cap that the server takes.
        refuses_tools: The server takes no tools, so the recall tools are not offered.
    """

    context_window: int = 0
    ceiling: int = 0
    max_bytes: int = 0
    max_output_tokens: int = 0
    refuses_tools: bool = False


NOTHING_LEARNED = LimitLearned()


class SessionCreated(_Event, frozen=True, tag="session_created"):
    """The first event of a session that was given metadata before anything was said in it."""


class TurnStarted(_Event, frozen=True, tag="turn_started"):
    """A turn began. It is logged again, with the same `turn_id`, each time that the turn is resumed.

    Attributes:
        given: Which of `deps`, `output_type` and `settings` the caller passed. Their values are not logged, so whoever
            resumes the turn must pass them again.
    """

    given: tuple[str, ...] = ()


class TurnEnded(_Event, frozen=True, tag="turn_ended"):
    """A turn ended. A fold by hand is a turn that has only this event.

    Attributes:
        status: How it ended.
        reason: Why, if it did not complete.
        outcome: What came of a fold by hand, or why the request could not be made to fit.
    """

    status: Status
    reason: str = ""
    outcome: ContextCompactionOutcome | None = None


class CheckpointRecorded(_Event, frozen=True, tag="history_compact_checkpoint_recorded"):
    """A fold: from here on, the model sees the checkpoint in place of the events that it covers.

    Attributes:
        checkpoint: The summary, and what it covers.
        trigger: What asked for the fold.
        tokens_before: The request's size before it.
        tokens_after: The request's size after it.
        duration_ms: How long it took.
        session_usage: The session's total so far, so that it can be opened without reading what is covered.
    """

    checkpoint: HistoryCompactCheckpoint
    trigger: Trigger = "manual"
    tokens_before: int = 0
    tokens_after: int = 0
    duration_ms: int = 0
    session_usage: Usage = NO_USAGE


class DamagedCheckpoint(_Event, frozen=True, tag="damaged_checkpoint"):
    """What a reader gets in place of a `CheckpointRecorded` whose stored bytes are damaged. It is never logged.

    A checkpoint holds no history, so the session goes on from the one before.
    """


class ResultsPruned(_Event, frozen=True, tag="results_pruned"):
    """A fold with no summary: long results and media are shown as short markers from here on.

    Attributes:
        through: The last event that is pruned.
        trigger: What asked for the fold.
        tokens_before: The request's size before it.
        tokens_after: The request's size after it.
        arguments: Long arguments of calls are pruned too.
        stubs: The markers of the largest results, so that the session can be opened without reading those results.
    """

    through: int
    trigger: Trigger
    tokens_before: int
    tokens_after: int
    arguments: bool = False
    stubs: tuple[ToolResult, ...] = ()


class CompactionFailed(_Event, frozen=True, tag="context_compaction_failed_open"):
    """A fold failed, and the view is as it was. `reason` is that of a `ContextCompactionOutcome`."""

    reason: str
    trigger: Trigger
    detail: str = ""


class ThinkingDropped(_Event, frozen=True, tag="thinking_dropped"):
    """The provider refused its own earlier thinking, so none from before this event is sent again."""


class Withheld(_Event, frozen=True, tag="withheld"):
    """What is kept from the current provider because it refused a request. Each such event replaces the last.

    Attributes:
        media: The events whose images and files are shown as markers.
        messages: The events that are shown as markers altogether.
    """

    media: tuple[int, ...] = ()
    messages: tuple[int, ...] = ()


NOTHING_WITHHELD = Withheld()


class CallsQueued(_Event, frozen=True, tag="calls_queued"):
    """These calls of the latest reply wait for earlier ones. None has run unless a `QueuedCallStarted` says so."""

    call_ids: tuple[str, ...]


class QueuedCallStarted(_Event, frozen=True, tag="queued_call_started"):
    """A queued call is about to run."""

    call_id: str


class ApprovalRequested(_Event, frozen=True, tag="approval_requested"):
    """A call waits for `approve` or `deny`.

    Attributes:
        call_id: The call's id in the reply.
        approval_id: An id that no other approval has, in any session.
        unique: No earlier approval in this session had `call_id`, so it names the approval as well as `approval_id`.
        arguments: The JSON that the call would run with, if what the model wrote had to be repaired.
    """

    call_id: str
    approval_id: str
    unique: bool = False
    arguments: str = ""


class ApprovalAnswered(_Event, frozen=True, tag="approval_answered"):
    """A call was approved or denied. If `arguments` is not empty, it is the JSON that the call runs with instead."""

    call_id: str
    approved: bool
    reason: str = ""
    arguments: str = ""


class ApprovedCallStarted(_Event, frozen=True, tag="approved_call_started"):
    """An approved call is about to run."""

    call_id: str


class ResultRequested(_Event, frozen=True, tag="result_requested"):
    """A call of an external tool waits for `submit_result`.

    Attributes:
        call_id: The call's id in the reply.
        keep: The tool is marked `keep_latest`.
        arguments: The JSON to run it with, if what the model wrote was repaired or edited.
    """

    call_id: str
    keep: bool = False
    arguments: str = ""


class HandedOff(_Event, frozen=True, tag="handed_off"):
    """The session stays with the agent of this name from here on."""

    agent: str


class SubagentStarted(_Event, frozen=True, tag="subagent_started"):
    """The call `call_id` gave a task to an agent that runs in the session `session_id`."""

    call_id: str
    session_id: str


class UsageRecorded(_Event, frozen=True, tag="usage_recorded"):
    """Tokens that no logged reply accounts for.

    Attributes:
        source: What used them.
        usage: What they add to the session's usage.
        model: The model's name.
        vendor: Whose service was called.
        detail: For a summarizer, the usage as its provider reported it, cached tokens included.
    """

    source: Literal["summarizer", "subagent", "discarded_reply"]
    usage: Usage
    model: str = ""
    vendor: str = ""
    detail: Usage | None = None


class Rewound(_Event, frozen=True, tag="rewound"):
    """The view goes back to what it was just before the event `first`. The events between stay in the log.

    Attributes:
        first: The first event that is taken back.
        session_usage: The session's total so far. What was taken back has still been paid for.
    """

    first: int
    session_usage: Usage = NO_USAGE


class Redacted(_Event, frozen=True, tag="redacted"):
    """Some text was erased from the log before this event, which changed this many `events`."""

    events: int


class SummaryImported(_Event, frozen=True, tag="summary_imported"):
    """Another program compacted its history here. Its summary is kept for readers, and no model is shown it.

    Attributes:
        text: The summary.
        program: The program's name.
        tokens_before: Its own count of the context, or 0 if the transcript does not say.
        kept_from: The first event that it went on showing beside its summary, or 0.
    """

    text: str
    program: str = ""
    tokens_before: int = 0
    kept_from: int = 0


Message = UserMessage | AssistantMessage | ToolResult
"""An event that a model is shown."""

Event = (
    Message
    | AgentConfigured
    | LimitLearned
    | SessionCreated
    | TurnStarted
    | TurnEnded
    | CheckpointRecorded
    | DamagedCheckpoint
    | ResultsPruned
    | CompactionFailed
    | ThinkingDropped
    | Withheld
    | CallsQueued
    | QueuedCallStarted
    | ApprovalRequested
    | ApprovalAnswered
    | ApprovedCallStarted
    | ResultRequested
    | HandedOff
    | SubagentStarted
    | UsageRecorded
    | Rewound
    | Redacted
    | SummaryImported
)
"""Anything in a log."""
