"""The pure core: data in, data out, with no I/O, task or clock."""

from .budget import exceeds_high_water
from .chat import from_chat, to_chat
from .checkpoint import ContextCompactionOutcome, Coverage, HistoryCompactCheckpoint, NativeState
from .content import Media, Opaque, Text, Thinking, ToolCall, ToolSpec, Usage
from .display import as_text
from .errors import CorruptLog, FoldlineError, ProviderError, SummaryRejected
from .events import (
    AgentConfigured,
    ApprovalAnswered,
    ApprovalRequested,
    ApprovedCallStarted,
    AssistantMessage,
    CheckpointRecorded,
    CompactionFailed,
    Event,
    LimitLearned,
    Message,
    ResultsPruned,
    SubagentStarted,
    ThinkingDropped,
    ToolResult,
    TurnEnded,
    TurnStarted,
    UsageRecorded,
    UserMessage,
)
from .ledger import Ledger
from .planner import (
    CompactionPlan,
    Projection,
    apply_history_compact,
    build_history_compact_checkpoint,
    plan_history_compaction,
)
from .policy import CompactionPolicy
from .prefix import select_safe_compaction_prefix
from .provider import Emit, Limits, Provider, Request
from .size import estimate_next_request_tokens
from .span import Span, Summarizer
from .tokens import count_tokens
from .turn import PendingApproval, Turn
from .updates import FoldEnded, FoldProgress, FoldStarted, TextDelta, TextReset, ThinkingDelta, Update

__all__ = [
    "AgentConfigured",
    "ApprovalAnswered",
    "ApprovalRequested",
    "ApprovedCallStarted",
    "AssistantMessage",
    "CheckpointRecorded",
    "CompactionFailed",
    "CompactionPlan",
    "CompactionPolicy",
    "ContextCompactionOutcome",
    "CorruptLog",
    "Coverage",
    "Emit",
    "Event",
    "FoldEnded",
    "FoldProgress",
    "FoldStarted",
    "FoldlineError",
    "HistoryCompactCheckpoint",
    "Ledger",
    "LimitLearned",
    "Limits",
    "Media",
    "Message",
    "NativeState",
    "Opaque",
    "PendingApproval",
    "Projection",
    "Provider",
    "ProviderError",
    "Request",
    "ResultsPruned",
    "Span",
    "SubagentStarted",
    "Summarizer",
    "SummaryRejected",
    "Text",
    "TextDelta",
    "TextReset",
    "Thinking",
    "ThinkingDelta",
    "ThinkingDropped",
    "ToolCall",
    "ToolResult",
    "ToolSpec",
    "Turn",
    "TurnEnded",
    "TurnStarted",
    "Update",
    "Usage",
    "UsageRecorded",
    "UserMessage",
    "apply_history_compact",
    "as_text",
    "build_history_compact_checkpoint",
    "count_tokens",
    "estimate_next_request_tokens",
    "exceeds_high_water",
    "from_chat",
    "plan_history_compaction",
    "select_safe_compaction_prefix",
    "to_chat",
]
