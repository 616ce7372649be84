"""An agent made ready for a turn: its provider chosen, its limits fetched, and its MCP servers connected."""

from __future__ import annotations

from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from anyio.abc import TaskGroup
from msgspec import Struct

from foldline.runtime.compaction.budget import DEFAULT_WINDOW, Budget
from foldline.runtime.compaction.policy import CompactionPolicy
from foldline.runtime.compaction.summarizer import Summarizer
from foldline.runtime.errors import ProviderError
from foldline.runtime.log.content import clean
from foldline.runtime.log.events import AgentConfigured
from foldline.runtime.log.state import State
from foldline.runtime.provider import Limits, Provider, model_name
from foldline.runtime.view.view import View

from .agent import Agent, by_name
from .hooks import HookChain, HookContext
from .tools.mcp import Connections
from .tools.schema import codec_for
from .tools.tool import Tool

AnyAgent = Agent[Any, Any]

MAX_PROVIDER_SWITCHES = 16  # For one request. A chain that never says "no more" cannot make it go round for ever.


class Folding(Struct, frozen=True):
    """All that a fold needs to know. With no `limits`, the window that the session last had is used."""

    policy: CompactionPolicy = CompactionPolicy()
    limits: Limits | None = None
    summarizer: Summarizer | None = None  # By default `provider` writes the summary, or with none the ledger does.
    provider: Provider | None = None
    hooks: HookChain | None = None
    hook_context: HookContext[Any] | None = None
    chain: Provider | None = None  # The `Fallback` that chose `provider`. A summary goes through it too.

    def budget(self, view: View) -> Budget:
        logged = view.state.agent
        limits = self.limits or Limits(logged.context_window if logged else DEFAULT_WINDOW)
        return Budget.of(self.policy, limits, view.state.learned)


class Setup(Struct, frozen=True):
    """It holds until the session is handed to another agent, or a `Fallback` turns to another provider."""

    agent: AnyAgent  # The one in charge.
    provider: Provider  # Never a chain.
    limits: Limits
    tools: dict[str, Tool]
    instructions: str
    output_type: Any
    hooks: HookChain

    def folding(self, context: HookContext[Any]) -> Folding:
        agent = self.agent
        chain = agent.provider if agent._provider_chain else None
        return Folding(agent.policy, self.limits, agent.summarizer, self.provider, self.hooks, context, chain)

    def configuration(self) -> AgentConfigured:
        low, soft, high = Budget.of(self.agent.policy, self.limits).marks
        return AgentConfigured(
            provider=self.provider.name,
            model=model_name(self.provider),
            instructions=self.instructions,
            tools=tuple([tool.spec for tool in self.tools.values()]),
            context_window=self.limits.context_window,
            marks=(low, soft, high),
            vendor=getattr(self.provider, "vendor", ""),
            chain=", ".join(each.name for each in chain.providers) if (chain := self.agent._provider_chain) else "",
        )

    def is_repeatable(self, name: str) -> bool:
        return name in self.tools and self.tools[name].safe_to_repeat


def in_charge(first: AnyAgent, state: State) -> AnyAgent:
    """The agent that the session has been handed to, if the hand-offs of `first` lead there. Otherwise `first`."""
    return first._team.get(state.handed_off.agent, first) if state.handed_off else first


def hooks_of(first: AnyAgent, agent: AnyAgent, parent_hooks: HookChain | None = None) -> HookChain:
    """Neither a hand-off nor a sub-agent lifts the guards of the agent that the application chose."""
    inherited = parent_hooks.hooks if parent_hooks else []
    if not inherited and (agent is first or not agent.hooks):
        return first._hook_chain
    return HookChain([*inherited, *first.hooks, *agent.hooks])


class Plugins:
    """What a kernel's agents have opened: connections to MCP servers, and providers. It closes them with the kernel."""

    def __init__(self, group: TaskGroup) -> None:
        self.connections = Connections(group)
        # Weakly, because an application may well make an agent for each request.
        self._providers: WeakValueDictionary[int, Any] = WeakValueDictionary()

    async def set_up(
        self, first: AnyAgent, agent: AnyAgent, parent_hooks: HookChain | None, *, with_servers: bool = True
    ) -> Setup:
        """`first` is the agent that the application chose, and `agent` the one that is in charge."""
        self.close_later(agent.provider)
        self.close_later(agent.summarizer)
        tools, instructions = agent._local_tools, [clean(agent.instructions or "")]
        for server in agent._servers if with_servers else ():
            tools = by_name([*tools.values(), *await self.connections.tools(server, taken=tools.keys())])
            instructions.append(self.connections.instructions(server))
        if output_type := agent.output_type or first.output_type:
            instructions.append(codec_for(output_type).instruction())
        provider, limits = await _working_provider(agent)
        text = "\n\n".join(filter(None, instructions))
        return Setup(agent, provider, limits, tools, text, output_type, hooks_of(first, agent, parent_hooks))

    def close_later(self, plugin: object) -> None:
        """`plugin` is a provider, or a summarizer that may have one."""
        provider = getattr(plugin, "provider", None) if callable(plugin) else plugin
        if hasattr(provider, "aclose") and id(provider) not in self._providers:
            with suppress(TypeError):  # It has slots, so there is no weak reference to it.
                self._providers[id(provider)] = provider

    def providers(self) -> list[Any]:
        return list(self._providers.values())


async def _working_provider(agent: AnyAgent) -> tuple[Provider, Limits]:
    chain, switches = agent._provider_chain, 0
    while True:
        provider = chain.current() if chain else agent.provider
        try:
            limits = await provider.limits()
        except ProviderError as error:
            if chain and chain.record(provider, error) and (switches := switches + 1) <= MAX_PROVIDER_SWITCHES:
                continue
            raise
        if not (isinstance(limits, Limits) and limits.context_window > 0):
            raise TypeError(f"{provider.name} returned {limits!r:.80} from limits, not Limits with a window above 0.")
        return provider, limits
