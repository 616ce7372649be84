"""Answers what a turn is waiting for: an approval, or the result of an external call."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from foldline.kernel.errors import InvalidCall
from foldline.kernel.hooks import HookContext, result_for
from foldline.kernel.ids import check_id
from foldline.kernel.session import edits
from foldline.kernel.session.child_ports import ReadingPort
from foldline.kernel.session.messages import Append, Refresh
from foldline.kernel.setup import AnyAgent, Folding, hooks_of, in_charge
from foldline.kernel.tools.schema import to_json
from foldline.kernel.turn.results import clipped, failure_result, noting_edits
from foldline.runtime.log.events import ApprovalAnswered, AssistantMessage, ToolResult
from foldline.runtime.turn import with_arguments

from .open_kernel import OpenKernel


async def approve(kernel: OpenKernel, session_id: str, call_id: str, arguments: Mapping[str, Any] | None) -> None:
    edited = "" if arguments is None else await _checked_arguments(kernel, session_id, call_id, arguments)
    await kernel.append(session_id, partial(edits.verdict, session_id, ApprovalAnswered(call_id, True, "", edited)))


async def _checked_arguments(kernel: OpenKernel, session_id: str, call_id: str, arguments: Mapping[str, Any]) -> str:
    """A kernel that does not know the tool cannot check them. They are checked again when the call runs."""
    if not isinstance(arguments, Mapping):
        raise InvalidCall(f"The arguments of a call are a mapping, not {type(arguments).__name__}.")
    text = to_json(dict(arguments))
    with kernel.registry.lease(check_id(session_id, "session id")) as actor:
        await actor.core.mailbox.ask(Refresh())
        state, first = actor.core.view.state, kernel.default_agent()
    name = edits.call_to_approve(session_id, call_id, state).call.name
    if tool := first and in_charge(first, state)._local_tools.get(name):
        try:
            tool.parse(text)
        except ValueError as error:
            raise InvalidCall(f"These are not valid arguments for {name}: {error}") from None
    return text


async def submit_result(
    kernel: OpenKernel, session_id: str, call_id: str, value: object, agent: AnyAgent | None, deps: object
) -> None:
    with kernel.registry.lease(check_id(session_id, "session id")) as actor:
        await actor.core.mailbox.ask(Refresh())
        view, first = actor.core.view, agent or kernel.default_agent()
        asked = edits.call_to_answer(session_id, call_id, view.state)
        call = with_arguments(with_arguments(asked.call, asked.answer), asked.result_request)
        given = failure_result(call, value) if isinstance(value, Exception) else result_for(call, value)
        result = given = noting_edits(given, asked.answer)
        folding = Folding()
        if first:
            in_turn = in_charge(first, view.state)
            folding = Folding(in_turn.policy)

            async def submitted() -> ToolResult:
                return given

            context = HookContext(session_id, view.state.turn_id, in_turn.name, deps)
            result = await hooks_of(first, in_turn).call_tool(context, call, submitted)
        keep = bool(asked.result_request and asked.result_request.keep and not result.is_error)
        reply = next(message for message in reversed(view.messages) if isinstance(message, AssistantMessage))
        result = await clipped(
            replace(result, keep=keep), ReadingPort(actor.core), folding.budget(view), len(reply.calls)
        )
        await actor.core.ask_patiently(Append(partial(edits.external_result, session_id, result)))
