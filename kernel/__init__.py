"""Sessions, their actors, and what they are made to work with."""

from ..runtime.errors import CorruptLog, FoldlineError, ProviderError, SummaryRejected
from ..runtime.turn import PendingApproval, Turn
from .agent import Agent
from .audit import Audit
from .context import ToolContext
from .errors import ContextBudgetExhausted, InvalidCall, NotFound, SessionBusy, TurnFailed
from .kernel import RuntimeKernel
from .log import EventRefused
from .mcp import MCPServer
from .replay import Context
from .search import Hit
from .stores import SessionInfo, Store, StoreError
from .summarizers import ExtractiveSummarizer, ModelSummarizer
from .tools import Tool, ToolError, tool
from .turns import TurnStream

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
