"""The pure core: data in, data out, with no I/O, task or clock."""

from .compaction.budget import exceeds_high_water
from .compaction.planner import (
    CompactionPlan,
    Projection,
    apply_history_compact,
    build_history_compact_checkpoint,
    plan_history_compaction,
)
from .compaction.policy import CompactionPolicy
from .compaction.prefix import select_safe_compaction_prefix
from .compaction.summarizer import Span, Summarizer
from .errors import CorruptLog, FoldlineError, ProviderError, SummaryRejected
from .log.checkpoint import ContextCompactionOutcome, Coverage, HistoryCompactCheckpoint, NativeState
from .log.content import Media, Opaque, Text, Thinking, ToolCall, ToolSpec, Usage
from .log.events import (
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
    Rewound,
    SubagentStarted,
    SummaryImported,
    ThinkingDropped,
    ToolResult,
    TurnEnded,
    TurnStarted,
    UsageRecorded,
    UserMessage,
)
from .log.ledger import Ledger
from .log.openai_chat import from_chat, to_chat
from .provider import Emit, Limits, ModelSettings, Provider, Request
from .sizing.size import estimate_next_request_tokens
from .sizing.tokens import count_tokens
from .turn import PendingApproval, Turn
from .updates import FoldEnded, FoldProgress, FoldStarted, TextDelta, TextReset, ThinkingDelta, Update
from .view.render import as_text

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
    "ModelSettings",
    "NativeState",
    "Opaque",
    "PendingApproval",
    "Projection",
    "Provider",
    "ProviderError",
    "Request",
    "ResultsPruned",
    "Rewound",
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
