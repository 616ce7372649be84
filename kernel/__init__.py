"""Sessions, their actors, and what they are made to work with."""

from foldline.runtime.errors import CorruptLog, FoldlineError, ProviderError, SummaryRejected
from foldline.runtime.turn import PendingApproval, Turn

from .agent import Agent
from .compaction.summarizers import ExtractiveSummarizer, ModelSummarizer
from .errors import ContextBudgetExhausted, InvalidCall, NotFound, SessionBusy, TurnFailed
from .history.audit import Audit
from .history.reader import EventRefused
from .history.replay import Context
from .history.search import Hit
from .kernel import RuntimeKernel
from .stores import SessionInfo, Store, StoreError
from .tools.context import ToolContext
from .tools.mcp import MCPServer
from .tools.tool import Tool, ToolError, tool
from .turn.stream import TurnStream

__all__ = [
    "Agent",
    "Audit",
    "Context",
    "ContextBudgetExhausted",
    "CorruptLog",
    "EventRefused",
    "ExtractiveSummarizer",
    "FoldlineError",
    "Hit",
    "InvalidCall",
    "MCPServer",
    "ModelSummarizer",
    "NotFound",
    "PendingApproval",
    "ProviderError",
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
