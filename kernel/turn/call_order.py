"""Decides in which order a reply's calls run, and which of them must first wait for a person or a client."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial
from itertools import groupby
from typing import Literal

from msgspec.structs import replace

from foldline.kernel.history.seal import call_label
from foldline.kernel.ids import new_id
from foldline.kernel.ports import SessionPort
from foldline.kernel.setup import Setup
from foldline.runtime.log.content import ToolCall
from foldline.runtime.log.events import ApprovalRequested, AssistantMessage, CallsQueued, Event

_Company = Literal["alone", "parallel", "external"]


def in_groups(calls: Iterable[ToolCall], setup: Setup) -> list[list[ToolCall]]:
    """Each group starts when the one before has all its results, and its own calls run side by side.

    A hand-off comes last wherever it was written, so that the other calls are made by the agent that has their tools.
    """
    transfers = setup.agent._transfers

    def company(call: ToolCall) -> _Company:
        tool = setup.tools.get(call.name)
        if call.name in transfers:
            return "alone"
        if tool is None or setup.agent.parallel_tools:  # The recall tools are not among an agent's own.
            return "parallel"
        return "external" if tool.external else "parallel" if tool.parallel or tool.safe_to_repeat else "alone"

    groups: list[list[ToolCall]] = []
    for kind, neighbours in groupby(sorted(calls, key=lambda call: call.name in transfers), company):
        group = list(neighbours)
        groups += ([call] for call in group) if kind == "alone" else [group]
    return groups


async def events_for_calls(reply: AssistantMessage, setup: Setup, port: SessionPort) -> list[Event]:
    """The reply, and the events that are logged with it to say which of its calls do not start at once."""
    asking: dict[str, str] = {}  # With each call's repaired arguments.
    external = set()
    for call in reply.calls:
        if tool := setup.tools.get(call.name):
            if tool.needs_approval and await tool.asks_first(call.arguments, partial(port.report, "tool")):
                asking[call.id] = tool.repaired(call.arguments)
            if tool.external:
                external.add(call.id)
    if len(reply.calls) < 2 and not (asking or external):
        return [reply]

    # Models use ids again. An answer that is sent twice must never fit a later call, so such a call gets a new id.
    ids = {call.id: call.id for call in reply.calls}
    for call_id in asking.keys() | external:
        if await port.log.locate(call_label(call_id), port.view.head):
            ids[call_id] = f"call_{os.urandom(8).hex()}"
    waiting = external.union(call.id for group in in_groups(reply.calls, setup)[1:] for call in group)
    queued = tuple(ids[call.id] for call in reply.calls if call.id in waiting)
    approvals = [ApprovalRequested(ids[call_id], new_id("approval"), True, asking[call_id]) for call_id in asking]
    parts = tuple(replace(part, id=ids[part.id]) if isinstance(part, ToolCall) else part for part in reply.parts)
    return [replace(reply, parts=parts), *([CallsQueued(queued)] if queued else []), *approvals]
