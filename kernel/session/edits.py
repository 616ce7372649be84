"""What callers append outside a turn's own flow.

Each function runs in the actor, with the view current. It returns the events to log, or raises.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from foldline.kernel.errors import InvalidCall, NotFound, SessionBusy
from foldline.kernel.history.reader import LogReader
from foldline.kernel.history.replay import turn_marks
from foldline.kernel.history.seal import steer_label
from foldline.kernel.setup import Setup
from foldline.kernel.turn.admission import check_fit
from foldline.runtime.compaction.budget import Budget
from foldline.runtime.log.events import (
    AgentConfigured,
    ApprovalAnswered,
    Event,
    Rewound,
    SessionCreated,
    SummaryImported,
    ToolResult,
    UserMessage,
)
from foldline.runtime.log.recovery import close_calls, supersede
from foldline.runtime.log.redact import Eraser
from foldline.runtime.log.rewind import is_taken_back
from foldline.runtime.log.state import OpenCall, State
from foldline.runtime.view.view import View

_MOST_LASTING = 0.75  # The share of the window that instructions, pins and unheard steering may take.


async def standing_message(log: LogReader, message: UserMessage, setup: Setup | None, view: View) -> Sequence[Event]:
    """A pin or a steer. No fold removes either, so it must leave room for a request."""
    state, steering = view.state, message.kind == "steer"
    if steering and not view.head:
        raise NotFound(f"There is no session {log.session_id!r}.")
    if message.delivery_id and await delivered_at(log, message, view.head):
        return []
    if setup:
        budget = Budget.of(setup.agent.policy, setup.limits, state.learned)
        await check_room_beside(log.session_id, view, budget, setup.configuration(), message)
    return [replace(message, turn_id=state.turn_id) if steering and state.status != "completed" else message]


async def check_room_beside(
    session_id: str, view: View, budget: Budget, agent: AgentConfigured, message: UserMessage
) -> None:
    """Raise `ContextBudgetExhausted` unless a request would still fit beside this pin or steer."""
    fit = partial(check_fit, session_id, view, budget, agent, [message])
    await fit(view.lasting_size(), min(budget.ceiling, int(budget.window * _MOST_LASTING)))
    if view.state.status == "running":
        await fit(view.standing_size(), budget.ceiling)


async def delivered_at(log: LogReader, message: UserMessage, last: int) -> int:
    """The event that logged this message already, or 0. Its id is free again once that has been taken back."""
    found = await log.locate(steer_label(message.delivery_id), last)
    return found[0] if found and not is_taken_back(found[0], await log.taken_back(last)) else 0


async def unpin(session_id: str, pin_id: int, view: View) -> Sequence[Event]:
    if not (pin := view.state.pins.get(pin_id)):
        raise NotFound(f"Session {session_id!r} has no pin {pin_id!r}. Its pins are {sorted(view.state.pins)}.")
    return [UserMessage(pin.parts, "unpin", pin_id)]


def call_to_approve(session_id: str, call_id: str, state: State) -> OpenCall:
    """`call_id` is either of the ids in the `ApprovalRequested`."""
    for each in state.calls.values():
        if (asked := each.approval) and (call_id == asked.approval_id or (asked.unique and call_id == asked.call_id)):
            return each
    raise NotFound(f"Session {session_id!r} has no open approval {call_id!r}. See turn.pending_approvals.")


async def verdict(session_id: str, answer: ApprovalAnswered, view: View) -> Sequence[Event]:
    asked = call_to_approve(session_id, answer.call_id, view.state)
    if not (earlier := asked.answer):
        return [replace(answer, call_id=asked.call.id, turn_id=view.state.turn_id)]
    if (earlier.approved, earlier.arguments) != (answer.approved, answer.arguments):
        how = "denied" if not earlier.approved else "granted with other arguments" if answer.approved else "granted"
        raise InvalidCall(f"The approval {answer.call_id!r} has been {how}.")
    return []


def call_to_answer(session_id: str, call_id: str, state: State) -> OpenCall:
    if not ((asked := state.calls.get(call_id)) and asked.result_request):
        raise NotFound(f"Session {session_id!r} is not waiting for a result of {call_id!r}. See turn.pending_results.")
    return asked


async def external_result(session_id: str, result: ToolResult, view: View) -> Sequence[Event]:
    call_to_answer(session_id, result.call_id, view.state)
    return [replace(result, turn_id=view.state.turn_id)]


async def rewind(log: LogReader, turn_id: str, view: View) -> Sequence[Event]:
    if view.state.status == "running":
        raise SessionBusy(f"Session {log.session_id!r} keeps getting new turns. Try again when it is idle.")
    first, closing = await start_of_turn(log, turn_id, view.head), supersede(view.state)
    return [*closing, Rewound(first, view.state.usage)]


async def calls_holding(eraser: Eraser, view: View) -> Sequence[Event]:
    """Close the open calls that hold the text, or they would run with the marker in its place."""
    holding = (each for each in view.state.calls.values() if eraser.value(each) != each)
    return close_calls(holding, view.state.turn_id)


async def start_of_turn(log: LogReader, turn_id: str, last: int) -> int:
    if not (marks := await turn_marks(log, turn_id, last)):
        raise NotFound(f"Session {log.session_id!r} has no turn {turn_id!r}, or it has been taken back already.")
    if (await log.event(marks[0])).type != "turn_started":
        raise InvalidCall(f"{turn_id!r} is a fold, not a turn. Rewind to a turn that came before it.")
    return marks[0]


async def creation(view: View) -> Sequence[Event]:
    return [] if view.head else [SessionCreated()]


async def history(session_id: str, events: Sequence[Event], view: View) -> Sequence[Event]:
    """`events` come from `mend_history`, and refer to each other by their places in it."""
    if view.state.status == "running":
        raise InvalidCall(f"A turn is running in session {session_id!r}. Import once it has ended.")
    if not events:
        return []
    closing = supersede(view.state)
    offset, usage = view.head + len(closing), view.state.usage
    placed: list[Event] = []
    for event in events:
        if isinstance(event, Rewound):
            event = replace(event, first=event.first + offset, session_usage=usage)
        elif isinstance(event, SummaryImported) and event.kept_from:
            event = replace(event, kept_from=event.kept_from + offset)
        elif spent := getattr(event, "usage", None):
            usage += spent
        placed.append(event)
    return [*closing, *placed]


async def whole_log(session_id: str, events: Sequence[Event], view: View) -> Sequence[Event]:
    if view.head:
        raise InvalidCall(f"Session {session_id!r} exists already, and a whole log can only go into a new one.")
    return events
