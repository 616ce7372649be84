"""Closes what a turn left open, so that every call in a log has a result before the next request."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from .content import Text, ToolCall, clean
from .events import Event, Status, ToolResult, TurnEnded
from .state import OpenCall, State

OUTCOME_UNKNOWN = "The call was interrupted: outcome unknown. It may have taken effect, so check before repeating it."
NOT_RUN = "The call was not run."


def error_result(call: ToolCall, text: str, turn_id: str = "") -> ToolResult:
    return ToolResult(call.id, (Text(clean(text)),), call.name, is_error=True, turn_id=turn_id)


def close_calls(calls: Iterable[OpenCall], turn_id: str) -> list[Event]:
    """An error result for each call, which says whether it may have run."""
    return [error_result(each.call, OUTCOME_UNKNOWN if each.may_have_run else NOT_RUN, turn_id) for each in calls]


def recover(state: State, is_repeatable: Callable[[str], bool], status: Status = "interrupted") -> list[Event]:
    """Close a turn that nobody is running. Calls that a resumed turn may safely run, or still wait for, stay open."""
    unknown = (
        each
        for each in state.calls.values()
        if each.may_have_run and not each.result_request and not is_repeatable(each.call.name)
    )
    events = close_calls(unknown, state.turn_id)
    if state.status == "running":
        events.append(TurnEnded(status, turn_id=state.turn_id))
    return events


def supersede(state: State) -> list[Event]:
    """Close all that the last turn left open, because the session moves on."""
    events = close_calls(state.calls.values(), state.turn_id)
    if state.status == "running":
        events.append(TurnEnded("interrupted", turn_id=state.turn_id))
    elif state.status in ("awaiting_approval", "awaiting_result"):
        events.append(TurnEnded("stopped", "superseded", turn_id=state.turn_id))
    return events
