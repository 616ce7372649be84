"""An agent: a model, what it is told, and what it can do. It holds no state, so any kernel can use it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

from foldline.runtime.compaction.policy import CompactionPolicy
from foldline.runtime.compaction.summarizer import Summarizer
from foldline.runtime.log.content import clean
from foldline.runtime.provider import Provider
from foldline.runtime.view.render import RECALL_TOOLS

from .compaction.summarizers import ModelSummarizer
from .tools.context import ToolContext
from .tools.mcp import MCPServer
from .tools.schema import codec_for
from .tools.tool import Tool, tool


@dataclass(frozen=True, eq=False)
class Agent:
    """`name` and `description` are what another agent sees if it has this one among its tools.

    The three limits apply to each turn, which then ends as `limit_reached` and can be resumed.
    """

    provider: Provider
    instructions: str = ""
    tools: Sequence[Callable[..., Any] | Agent | MCPServer] = ()
    policy: CompactionPolicy = field(default_factory=CompactionPolicy)
    summarizer: Summarizer | None = None
    _: KW_ONLY
    output_type: Any = None
    name: str = "agent"
    description: str = ""
    max_steps: int = 250
    max_tokens: int | None = None
    max_seconds: float | None = None

    def __post_init__(self) -> None:
        if not hasattr(self.provider, "generate"):
            raise TypeError(f"An agent needs a provider, such as from_name('openai:MODEL'), not {self.provider!r}.")
        for limit in ("max_steps", "max_tokens", "max_seconds"):
            if (value := getattr(self, limit)) is not None and not value > 0:
                raise ValueError(f"{limit} must be above 0, not {value!r}.")
        object.__setattr__(self, "tools", tuple(self.tools))
        _ = self.local_tools, self.full_instructions  # A mistake in either shows here, and not in some later turn.

    @cached_property
    def local_tools(self) -> dict[str, Tool]:
        return by_name(_as_tool(item) for item in self.tools if not isinstance(item, MCPServer))

    @cached_property
    def servers(self) -> list[MCPServer]:
        return [item for item in self.tools if isinstance(item, MCPServer)]

    @cached_property
    def full_instructions(self) -> str:
        typed = codec_for(self.output_type).instruction() if self.output_type else ""
        return "\n\n".join(filter(None, (clean(self.instructions or ""), typed)))

    @cached_property
    def summarize(self) -> Summarizer:
        return self.summarizer or ModelSummarizer(self.provider)


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for item in tools:
        if item.spec.name in named or any(item.spec.name == recall.name for recall in RECALL_TOOLS):
            raise ValueError(f"There is already a tool named {item.spec.name!r}. Give this one another name.")
        named[item.spec.name] = item
    return named


def _as_tool(item: Callable[..., Any] | Agent) -> Tool:
    if not isinstance(item, Agent):
        return item if isinstance(item, Tool) else tool(item)
    asking: list[Tool | MCPServer] = [*item.local_tools.values(), *item.servers]
    if any(each.needs_approval for each in asking):
        raise ValueError(f"The sub-agent {item.name!r} has a tool that needs approval. Give that tool to its parent.")

    async def delegate(context: ToolContext[Any], task: str) -> str:
        """Hand a task to another agent, and get its answer.

        Args:
            task: All that the agent needs to know. It sees nothing of this conversation.
        """
        return await context.delegate(item, task)

    return tool(delegate, name=item.name, description=item.description)
