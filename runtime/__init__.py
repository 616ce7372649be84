"""The pure core: data in, data out, with no I/O, task or clock."""

from .compaction.budget import exceeds_high_water
from .compaction.draft import build_history_compact_checkpoint
from .compaction.own_loop import (
    CompactionPlan,
    Projection,
    apply_history_compact,
    plan_history_compaction,
)
from .compaction.policy import CompactionPolicy
from .compaction.prefix import select_safe_compaction_prefix
from .compaction.summarizer import Span, Summarizer
from .errors import CorruptLog, FoldlineError, ProviderError, SummaryRejected
from .log.anthropic_messages import from_anthropic, to_anthropic
from .log.checkpoint import ContextCompactionOutcome, Coverage, HistoryCompactCheckpoint, NativeState
from .log.content import Media, Opaque, Text, Thinking, ToolCall, ToolSpec, Usage
from .log.events import (
    AgentConfigured,
    ApprovalAnswered,
    ApprovalRequested,
    ApprovedCallStarted,
    AssistantMessage,
    CallsQueued,
    CheckpointRecorded,
    CompactionFailed,
    DamagedCheckpoint,
    Event,
    HandedOff,
    LimitLearned,
    Message,
    QueuedCallStarted,
    Redacted,
    ResultRequested,
    ResultsPruned,
    Rewound,
    SessionCreated,
    SubagentStarted,
    SummaryImported,
    ThinkingDropped,
    ToolResult,
    TurnEnded,
    TurnStarted,
    UsageRecorded,
    UserMessage,
    Withheld,
)
from .log.ledger import Ledger
from .log.openai_chat import from_chat, to_chat
from .log.openai_responses import from_responses, to_responses
from .log.rewind import remaining_events
from .provider import Emit, Limits, ModelSettings, Provider, Request
from .sizing.size import estimate_next_request_tokens
from .sizing.tokens import count_tokens
from .turn import PendingApproval, PendingResult, Turn
from .updates import FoldEnded, FoldProgress, FoldStarted, TextDelta, TextReset, ThinkingDelta, ToolProgress, Update
from .view.render import RECALL_TOOLS, as_text

__all__ = [
    "RECALL_TOOLS",
    "AgentConfigured",
    "ApprovalAnswered",
    "ApprovalRequested",
    "ApprovedCallStarted",
    "AssistantMessage",
    "CallsQueued",
    "CheckpointRecorded",
    "CompactionFailed",
    "CompactionPlan",
    "CompactionPolicy",
    "ContextCompactionOutcome",
    "CorruptLog",
    "Coverage",
    "DamagedCheckpoint",
    "Emit",
    "Event",
    "FoldEnded",
    "FoldProgress",
    "FoldStarted",
    "FoldlineError",
    "HandedOff",
    "HistoryCompactCheckpoint",
    "Ledger",
    "LimitLearned",
    "Limits",
    "Media",
    "Message",
    "ModelSettings",
    "NativeState",
    "Opaque",
    "PendingApproval",
    "PendingResult",
    "Projection",
    "Provider",
    "ProviderError",
    "QueuedCallStarted",
    "Redacted",
    "Request",
    "ResultRequested",
    "ResultsPruned",
    "Rewound",
    "SessionCreated",
    "Span",
    "SubagentStarted",
    "Summarizer",
    "SummaryImported",
    "SummaryRejected",
    "Text",
    "TextDelta",
    "TextReset",
    "Thinking",
    "ThinkingDelta",
    "ThinkingDropped",
    "ToolCall",
    "ToolProgress",
    "ToolResult",
    "ToolSpec",
    "Turn",
    "TurnEnded",
    "TurnStarted",
    "Update",
    "Usage",
    "UsageRecorded",
    "UserMessage",
    "Withheld",
    "apply_history_compact",
    "as_text",
    "build_history_compact_checkpoint",
    "count_tokens",
    "estimate_next_request_tokens",
    "exceeds_high_water",
    "from_anthropic",
    "from_chat",
    "from_responses",
    "plan_history_compaction",
    "remaining_events",
    "select_safe_compaction_prefix",
    "to_anthropic",
    "to_chat",
    "to_responses",
]
