"""Has another agent do a task, in a session of its own."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import anyio
from msgspec.structs import replace

from foldline.kernel.errors import InvalidCall, NotFound
from foldline.kernel.history.replay import load_usage
from foldline.kernel.ids import child_id
from foldline.kernel.ports import TurnPort
from foldline.kernel.session.messages import Stop
from foldline.kernel.setup import AnyAgent
from foldline.runtime.log.events import AssistantMessage, SubagentStarted, UsageRecorded
from foldline.runtime.provider import model_name
from foldline.runtime.updates import ToolProgress, Update

from .control import stop_here
from .open_kernel import OpenKernel
from .turns import run_turn, turn_spec


async def delegate(
    kernel: OpenKernel,
    parent: TurnPort,
    call_id: str,
    agent: AnyAgent,
    task: str,
    deps: object,
    report: Callable[[str], None],
) -> str:
    def show_progress(update: Update | None) -> None:
        if isinstance(update, AssistantMessage) and update.calls:
            report(f"{agent.name} calls {', '.join(call.name for call in update.calls)}")
        elif isinstance(update, ToolProgress):
            report(f"{agent.name}: {update.message}")

    child = child_id(parent.session_id, agent.name)
    spec = turn_spec(kernel, task, {"agent": agent, "deps": deps})
    spec = replace(spec, parent=parent.session_id, parent_hooks=parent.hooks)
    await parent.commit(SubagentStarted(call_id, child))
    try:
        turn = await run_turn(kernel, child, spec, show_progress)
    finally:
        with anyio.CancelScope(shield=True), suppress(NotFound):
            await stop_here(kernel, child, Stop())  # No fold is of use to a session that is over.
            usage = await load_usage(kernel.log(child))
            await parent.commit(UsageRecorded("subagent", usage, model_name(agent.provider)))
    if turn.status != "completed":
        raise InvalidCall(f"{agent.name} ended as {turn.status} before it finished. Its last words: {turn.text}")
    if turn.finish in ("length", "window"):
        raise InvalidCall(f"The answer of {agent.name} was cut off, so it is not whole. It began: {turn.text}")
    return turn.text
