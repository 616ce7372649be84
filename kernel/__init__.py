"""Sessions, their actors, and what they are made to work with."""

from foldline.runtime.errors import CorruptLog, FoldlineError, ProviderError, SummaryRejected
from foldline.runtime.turn import PendingApproval, PendingResult, Turn

from .agent import Agent
from .calls.attach.session import AttachedSession, FoldOptions
from .calls.turns import TurnStream
from .compaction.summarizers import ExtractiveSummarizer, ModelSummarizer
from .errors import (
    Blocked,
    ContextBudgetExhausted,
    ErrorReport,
    EventRefused,
    InvalidCall,
    NotFound,
    SessionBusy,
    TurnFailed,
)
from .history.audit import Audit
from .history.redaction import Redaction
from .history.replay import Context
from .history.search import Hit
from .hooks import CallModel, CallTool, HookContext, Hooks
from .kernel import RuntimeKernel, ToolContext
from .stores import NotScrubbed, SessionInfo, Store, StoreError
from .tools.mcp import MCPServer
from .tools.tool import Tool, ToolError, tool

__all__ = [
    "Agent",
    "AttachedSession",
    "Audit",
    "Blocked",
    "CallModel",
    "CallTool",
    "Context",
    "ContextBudgetExhausted",
    "CorruptLog",
    "ErrorReport",
    "EventRefused",
    "ExtractiveSummarizer",
    "FoldOptions",
    "FoldlineError",
    "Hit",
    "HookContext",
    "Hooks",
    "InvalidCall",
    "MCPServer",
    "ModelSummarizer",
    "NotFound",
    "NotScrubbed",
    "PendingApproval",
    "PendingResult",
    "ProviderError",
    "Redaction",
    "RuntimeKernel",
    "SessionBusy",
    "SessionInfo",
    "Store",
    "StoreError",
    "SummaryRejected",
    "Tool",
    "ToolContext",
    "ToolError",
    "Turn",
    "TurnFailed",
    "TurnStream",
    "tool",
]
