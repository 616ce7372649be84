"""An agent: a model, what it is told, and what it can do."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic

from foldline.runtime.compaction.policy import CompactionPolicy
from foldline.runtime.compaction.summarizer import Summarizer
from foldline.runtime.provider import ModelSettings, Provider, ProviderChain
from foldline.runtime.turn import Output
from foldline.runtime.view.text import RECALL_NAMES

from .hooks import HookChain, Hooks
from .tools.context import CallContext, Deps
from .tools.mcp import MCPServer
from .tools.schema import codec_for
from .tools.tool import MAX_NAME_LENGTH, Tool, as_tool, tool

if TYPE_CHECKING:
    from typing_extensions import TypeForm


@dataclass(frozen=True, eq=False)
class Agent(Generic[Deps, Output]):
    """A model, what it is told, and what it can do. It holds no state, so any kernel can use it.

    Attributes:
        provider: The model.
        instructions: The system prompt.
        tools: Functions, other agents (which run as sub-agents) and MCP servers.
        policy: When to fold, and how far.
        summarizer: Who writes summaries. By default it is the agent's own model.
        output_type: The type that a turn's answer must have. It is given in `Turn.output`.
        deps_type: The type of the `deps` that turns are given. It only informs type checkers.
        name: What other agents call this one, as a tool or in a hand-off.
        description: What they are told of it.
        hooks: Your code around each input, model call and tool call. Those of the agent that a turn is asked of
            stay in force after any hand-off, and in sub-agents.
        handoffs: The agents to which this one may hand the session. For one that is defined later, such as the agent
            to hand back to, give a function that returns it.
        settings: How the model should answer. The summarizer does not get them.
        parallel_tools: Run all of a reply's calls side by side, and not in the order written.
        max_steps: The most replies in one turn.
        max_tokens: The most tokens that one turn may use.
        max_seconds: The longest that one turn may take. At any of these limits the turn ends as `limit_reached`, and
            can be resumed.

    Raises:
        TypeError: The provider, a tool, a hook or another argument is not of a kind that can be used.
        ValueError: A limit is not above 0, or two tools or two agents have the same name.
    """

    provider: Provider
    instructions: str = ""
    tools: Sequence[Callable[..., Any] | Agent[Deps, Any] | MCPServer] = ()
    policy: CompactionPolicy = field(default_factory=CompactionPolicy)
    summarizer: Summarizer | None = None
    _: KW_ONLY
    output_type: TypeForm[Output] | None = None
    deps_type: TypeForm[Deps] | None = None
    name: str = "agent"
    description: str = ""
    hooks: Sequence[Hooks[Deps]] = ()
    handoffs: Sequence[Agent[Deps, Any] | Callable[[], Agent[Deps, Any]]] = ()
    settings: ModelSettings | None = None
    parallel_tools: bool = False
    max_steps: int = 250
    max_tokens: int | None = None
    max_seconds: float | None = None

    def __post_init__(self) -> None:
        for name in ("tools", "hooks", "handoffs"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        _check_provider(self.provider)
        _check_arguments(self)
        # A mistake in any of these shows here, and not in some later turn.
        _ = self._own_tools, self.output_type and codec_for(self.output_type)
        if not self._has_late_handoffs():
            _ = self._local_tools, self._team

    @cached_property
    def _own_tools(self) -> dict[str, Tool]:
        local = (item for item in self.tools if not isinstance(item, MCPServer))
        return by_name(_subagent_tool(item) if isinstance(item, Agent) else as_tool(item) for item in local)

    @cached_property
    def _local_tools(self) -> dict[str, Tool]:
        """All of its tools but those of MCP servers."""
        transfers = (_transfer_tool(name, target) for name, target in self._transfers.items())
        return by_name([*self._own_tools.values(), *transfers])

    @cached_property
    def _servers(self) -> list[MCPServer]:
        return [item for item in self.tools if isinstance(item, MCPServer)]

    @cached_property
    def _transfers(self) -> dict[str, Agent[Any, Any]]:
        """The agent behind each of its hand-off tools."""
        transfers: dict[str, Agent[Any, Any]] = {}
        for item in self.handoffs:
            target = item if isinstance(item, Agent) else item()
            if not isinstance(target, Agent):
                raise TypeError(f"A function among handoffs must return an Agent, not {type(target).__name__}.")
            name = f"transfer_to_{re.sub(r'[^A-Za-z0-9_-]', '_', target.name)}"[:MAX_NAME_LENGTH]
            if transfers.setdefault(name, target) is not target:
                raise ValueError(f"Two hand-offs would both be the tool {name}. Give each agent a name= of its own.")
        return transfers

    @cached_property
    def _team(self) -> dict[str, Agent[Any, Any]]:
        """This agent and all that hand-offs can lead to, by name. A log records only the name."""
        team: dict[str, Agent[Any, Any]] = {}
        waiting: list[Agent[Any, Any]] = [self]
        while waiting:
            member = waiting.pop()
            if member.name not in team:
                team[member.name] = member
                waiting += member._transfers.values()
            elif team[member.name] is not member and not (member.name == self.name and self._has_late_handoffs()):
                raise ValueError(f"Two agents among the hand-offs are named {member.name!r}. Give each its own name=.")
        return team

    @cached_property
    def _hook_chain(self) -> HookChain:
        return HookChain(self.hooks)

    @cached_property
    def _provider_chain(self) -> ProviderChain | None:
        return self.provider if isinstance(self.provider, ProviderChain) else None

    def _has_late_handoffs(self) -> bool:
        return any(not isinstance(item, Agent) or item._has_late_handoffs() for item in self.handoffs)


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for item in tools:
        if item.spec.name in named or item.spec.name in RECALL_NAMES:
            raise ValueError(f"There is already a tool named {item.spec.name!r}. Give this one another name.")
        named[item.spec.name] = item
    return named


def _check_provider(provider: object) -> None:
    if not callable(getattr(provider, "generate", None)) or isinstance(provider, type):
        raise TypeError(f"An agent needs a provider, such as from_name('openai:MODEL'), not {provider!r:.80}.")
    kind = type(provider).__name__
    if not callable(getattr(provider, "limits", None)):
        raise TypeError(f"The provider {kind} has no limits() method, which says how large its window is.")
    if not isinstance(name := getattr(provider, "name", None), str) or not name:
        raise TypeError(f"The provider {kind} needs a name: a str that tells its model and server from all others.")
    for optional in ("model", "vendor"):
        if not isinstance(getattr(provider, optional, ""), str):
            raise TypeError(f"The provider {kind} has a {optional} that is not a str. It is logged, so it must be one.")


def _check_arguments(agent: Agent[Any, Any]) -> None:
    expected: list[tuple[str, object, bool]] = [
        ("instructions must be a str", agent.instructions, isinstance(agent.instructions or "", str)),
        ("name must be a str", agent.name, isinstance(agent.name, str) and bool(agent.name)),
        ("policy must be a CompactionPolicy", agent.policy, isinstance(agent.policy, CompactionPolicy)),
        ("settings must be ModelSettings", agent.settings, isinstance(agent.settings, ModelSettings | None)),
        ("summarizer must be a function or an instance", agent.summarizer, _is_plugin(agent.summarizer)),
        *(("each hook must be an instance of Hooks", hook, isinstance(hook, Hooks)) for hook in agent.hooks),
        *(("each hand-off must be an Agent", to, isinstance(to, Agent) or callable(to)) for to in agent.handoffs),
    ]
    for rule, value, holds in expected:
        if not holds:
            given = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
            raise TypeError(f"In an Agent, {rule}, not {given}.")
    if not _is_plugin(agent.policy.review):
        raise TypeError("A policy's review must be a function of a summary and its span.")
    for limit in ("max_steps", "max_tokens", "max_seconds"):
        if (value := getattr(agent, limit)) is not None and not value > 0:
            raise ValueError(f"{limit} must be above 0, not {value!r}.")


def _is_plugin(value: object) -> bool:
    return value is None or (callable(value) and not isinstance(value, type))


def _subagent_tool(agent: Agent[Any, Any]) -> Tool:
    tools = agent._own_tools.values()
    if any(each.needs_approval or each.external for each in tools) or any(s.needs_approval for s in agent._servers):
        raise ValueError(
            f"The sub-agent {agent.name!r} has a tool that needs approval or is external. "
            "Give that tool to its parent, or make the agent a hand-off."
        )

    async def delegate(context: CallContext, task: str) -> str:
        """Hand a task to another agent, and get its answer.

        Args:
            task: All that the agent needs to know. It sees nothing of this conversation.
        """
        return await context.delegate(agent, task)

    # What an MCP server's tools do is not known until a turn connects to it.
    only_reads = all(each.parallel or each.safe_to_repeat for each in tools) and not (agent._servers or agent.handoffs)
    return tool(delegate, name=agent.name, description=agent.description, parallel=only_reads)


def _transfer_tool(name: str, target: Agent[Any, Any]) -> Tool:
    async def transfer() -> str:
        return f"The conversation is now with {target.name}, which carries on from here."

    description = f"Hand the conversation over to {target.name}. {target.description}".strip()
    return tool(transfer, name=name, description=description, safe_to_repeat=True)
