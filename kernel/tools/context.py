"""What a tool can ask for besides the model's arguments."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

import anyio

from foldline.kernel.errors import InvalidCall, NotFound
from foldline.kernel.ids import child_id
from foldline.runtime.log.events import Event, SubagentStarted, UsageRecorded
from foldline.runtime.provider import model_name

if TYPE_CHECKING:
    from foldline.kernel.agent import Agent
    from foldline.kernel.kernel import RuntimeKernel

Deps = TypeVar("Deps")


class CallContext:
    """A parameter of this type is filled in by the kernel, and not by the model."""


@dataclass(frozen=True)
class ToolContext(CallContext, Generic[Deps]):
    """Passed to the parameter that has this type, which the model never sees. `deps` is what the turn was given."""

    kernel: RuntimeKernel
    session_id: str
    turn_id: str
    call_id: str
    deps: Deps = field(repr=False)
    _commit: Callable[[Event], Awaitable[None]] = field(repr=False)

    async def delegate(self, agent: Agent, task: str) -> str:
        """Have `agent` do `task` in a new session that is linked to this one, and return its answer.

        Its usage counts towards this turn, even if it fails. Cancellation stops it.
        """
        child = child_id(self.session_id, agent.name)
        await self._commit(SubagentStarted(self.call_id, child))
        try:
            turn = await self.kernel.process_turn(child, task, agent=agent, deps=self.deps)
        finally:
            with anyio.CancelScope(shield=True), suppress(NotFound):
                await self.kernel.stop(child)  # No fold is of use to a session that is over.
                usage = await self.kernel.read_usage(child)
                await self._commit(UsageRecorded("subagent", usage, model_name(agent.provider)))
        if turn.status != "completed":
            raise InvalidCall(f"{agent.name} ended as {turn.status} before it finished. Its last words: {turn.text}")
        return turn.text
