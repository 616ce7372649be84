"""Decides which events to log for the messages that an attached loop appends.

Such a loop does not say where its turns begin, or which request a reply answers. Both are worked out here.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from foldline.kernel.counting import count
from foldline.kernel.ids import new_id
from foldline.kernel.ports import SessionPort
from foldline.kernel.turn.admission import check_fit
from foldline.kernel.turn.results import clipped
from foldline.runtime.compaction.budget import Budget
from foldline.runtime.log.events import AgentConfigured, AssistantMessage, Event, Message, ToolResult, UserMessage
from foldline.runtime.log.normalize import mend_history
from foldline.runtime.log.recovery import supersede
from foldline.runtime.log.shapes import SHAPES
from foldline.runtime.log.state import State
from foldline.runtime.sizing.size import Total, size_of
from foldline.runtime.view.view import View

from .formats import ORIGINS

_MOST_STANDING = 0.5  # The share of the usable window that a turn's messages may take, since no fold removes them.


async def events_for(
    port: SessionPort,
    budget: Budget,
    setup: AgentConfigured,
    opening: Sequence[Message],
    messages: Sequence[Message],
    asked_at: int | None,
) -> list[Event]:
    """The events that log `opening`, which are the system messages that a new session begins with, and `messages`.

    `asked_at` is for a reply that comes first: the last event that its request showed, if that is known.

    Raises `ContextBudgetExhausted` if the messages end in a request for which no fold could make room.
    """
    view, state = port.view, port.view.state
    paired = _paired(messages, state)
    events = mend_history(opening)
    if not state.agent or state.agent.provider:
        events.append(setup)
    if state.status in ("awaiting_approval", "awaiting_result") and not isinstance(messages[0], ToolResult):
        events += [event for event in supersede(state) if not isinstance(event, ToolResult)]

    turn, reply = _Turn(view, budget), _latest_reply(view)
    for message in paired:
        match message:
            case AssistantMessage():
                # With no prepared request to go by, the reply is taken to have seen all that comes before it.
                is_prepared = asked_at is not None and message is paired[0]
                message = replace(message, asked_at=asked_at if is_prepared else view.head + len(events))
                turn.hear(reply := message)
            case ToolResult():
                # A reply's results share their room, even if they are appended one at a time.
                message = await clipped(message, port, budget, len(reply.calls) if reply else 1)
            case UserMessage(kind="request"):
                await turn.ask(message)
        events.append(replace(message, turn_id=turn.id))
    if turn.has_new_request:
        await check_fit(port.session_id, view, budget, setup, turn.requests, view.lasting_size(), budget.ceiling)
    return events


def refuse_split_output(view: View) -> None:
    """Logged apart, the items of one response would be several replies, and each would close the calls before it."""
    is_shown = bool(view.messages) and view.messages[-1].seq == view.head  # Reasoning that stands alone is not.
    if view.state.replied == view.head > 0 and (view.state.calls or not is_shown):
        raise ValueError("Append all the items of a response's output in one call, or the response itself.")


class _Turn:
    """The turn that the next message belongs to. Its requests survive every fold until another turn begins."""

    def __init__(self, view: View, budget: Budget) -> None:
        state = view.state
        self._room = int(budget.usable * _MOST_STANDING)
        self.requests = [message for message in state.asked if message.turn_id != state.turn_id]
        self.id = self.requests[-1].turn_id if self.requests else ""
        self._is_over = not self.requests or _is_answered(self.requests[-1], view)
        self.has_new_request = False  # One that is being appended now, and that no reply follows.

    def hear(self, reply: AssistantMessage) -> None:
        self._is_over, self.has_new_request = not reply.calls, False

    async def ask(self, request: UserMessage) -> None:
        """What the user says before the model has finished adds to the task, and does not replace it."""
        if self._is_over or not await self._has_room_for(request):
            self.id, self.requests = new_id("turn"), []
        self.requests.append(request)
        self._is_over, self.has_new_request = False, True

    async def _has_room_for(self, request: UserMessage) -> bool:
        total = Total(map(size_of, [*self.requests, request]))
        if total.bound <= self._room:
            return True
        await count(total.uncounted())
        return total.tokens() <= self._room


def _is_answered(request: UserMessage, view: View) -> bool:
    """If a fold has covered all the replies to it, it is taken to be."""
    reply = _latest_reply(view)
    if reply and reply.seq > request.seq:
        return not reply.calls
    return view.checkpoint is not None and view.checkpoint.coverage.boundary > request.seq


def _latest_reply(view: View) -> AssistantMessage | None:
    return next((each for each in reversed(view.messages) if isinstance(each, AssistantMessage)), None)


def is_system(message: Message) -> bool:
    return isinstance(message, UserMessage) and message.kind == "system"


def _paired(messages: Sequence[Message], state: State) -> list[Message]:
    """The messages as an import would mend them, but for this: the latest reply's calls may stay open."""
    still_open = AssistantMessage(tuple(each.call for each in state.calls.values()))
    history = [still_open, *_with_logged_ids(messages, state)]
    paired: list[Message] = []
    for event in mend_history(history)[1:]:
        assert isinstance(event, Message)
        given = history[event.seq - 1]
        if isinstance(given, ToolResult):
            event = replace(event, keep=given.keep) if isinstance(event, ToolResult) else _with_shapes(event, given)
        paired.append(event)
        if event.seq == len(history):
            break  # All that follows would close the calls that are open.
    return paired


def _with_logged_ids(messages: Sequence[Message], state: State) -> list[Message]:
    """Calls that came with the same id, or with none, were logged with a suffix. Their results come in order."""
    unanswered, renamed = list(state.calls), list(messages)
    for place, message in enumerate(messages):
        if isinstance(message, AssistantMessage):
            break
        if isinstance(message, ToolResult):
            stem = message.call_id or "call"
            suffixed = (each for each in unanswered if each.startswith(f"{stem}_"))
            if logged := message.call_id if message.call_id in unanswered else next(suffixed, None):
                unanswered.remove(logged)
                renamed[place] = replace(message, call_id=logged)
    return renamed


def _with_shapes(notice: Message, result: ToolResult) -> Message:
    """A result that answers no call is logged as a notice. An adapter must still recognize it as its own."""
    shapes = {name: shape for name, shape in (result.extra or {}).get(SHAPES, {}).items() if name not in ORIGINS}
    return replace(notice, extra={SHAPES: shapes}) if shapes else notice
