"""What callers append outside a turn's own flow. Each function sees the current view, and returns events or raises."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from foldline.kernel.errors import InvalidCall, NotFound
from foldline.kernel.turn.admission import check_fit, configuration
from foldline.runtime.log.content import clean
from foldline.runtime.log.events import ApprovalAnswered, Event, UserMessage
from foldline.runtime.log.normalize import supersede
from foldline.runtime.turn import Turn
from foldline.runtime.view.view import View

from .messages import Setup


async def standing_message(session_id: str, message: UserMessage, setup: Setup | None, view: View) -> Sequence[Event]:
    """A pin or a steer. No fold removes either, so it must leave room for a request."""
    state, steering = view.state, message.kind == "steer"
    if steering and not view.head:
        raise NotFound(f"There is no session {session_id!r}.")
    if setup:
        agent, budget = configuration(setup), setup.budget(view)
        fit = partial(check_fit, Turn(session_id, ""), view, budget, (agent.instructions, agent.tools), [message])
        await fit(state.lasting(), min(budget.ceiling, budget.window * 3 // 4))
        if state.status == "running":
            await fit(state.standing().values(), budget.ceiling)
    return [replace(message, turn_id=state.turn_id) if steering and state.status != "completed" else message]


async def unpin(session_id: str, pin_id: int, view: View) -> Sequence[Event]:
    if not (pin := view.state.pins.get(pin_id)):
        raise NotFound(f"Session {session_id!r} has no pin {pin_id!r}. Its pins are {sorted(view.state.pins)}.")
    return [UserMessage(pin.parts, "unpin", pin_id)]


async def verdict(session_id: str, approval_id: str, approved: bool, reason: str, view: View) -> Sequence[Event]:
    asked = next((call for call in view.state.calls.values() if approval_id and call.approval_id == approval_id), None)
    if not asked:
        raise NotFound(f"Session {session_id!r} has no open approval {approval_id!r}. See turn.pending_approvals.")
    if asked.answer and asked.answer.approved != approved:
        raise InvalidCall(f"The approval {approval_id!r} has been {'granted' if asked.answer.approved else 'denied'}.")
    return (
        [] if asked.answer else [ApprovalAnswered(asked.call.id, approved, clean(reason), turn_id=view.state.turn_id)]
    )


async def history(session_id: str, messages: Sequence[Event], view: View) -> Sequence[Event]:
    if view.state.status == "running":
        raise InvalidCall(f"A turn is running in session {session_id!r}. Import once it has ended.")
    return [*supersede(view.state), *messages] if messages else []


async def whole_log(session_id: str, events: Sequence[Event], view: View) -> Sequence[Event]:
    if view.head:
        raise InvalidCall(f"Session {session_id!r} exists already, and a whole log can only go into a new one.")
    return events
