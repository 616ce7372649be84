"""Makes what comes from users, models and other programs fit to log, and closes what a turn left open."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from foldline.runtime.view.render import is_blank

from .content import Content, Opaque, ReplyPart, Text, Thinking, ToolCall, as_content, clean
from .events import AssistantMessage, Event, Message, ToolResult, TurnEnded, UserKind, UserMessage
from .openai_chat import from_chat
from .state import OpenCall, State

Prompt = str | Content | UserMessage | Mapping[str, Any] | Sequence[str | Content | UserMessage | Mapping[str, Any]]

OUTCOME_UNKNOWN = "The call was interrupted: outcome unknown. It may have taken effect, so check before repeating it."
NOT_RUN = "The call was not run."


def user_message(text: str, kind: UserKind) -> UserMessage:
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"The text of a {kind} must be a str with something in it, not {text!r:.80}.")
    return UserMessage(as_content([text]), kind)


def user_messages(prompt: Prompt) -> list[UserMessage]:
    """Text or parts make one message. `UserMessage`s and OpenAI Chat dicts make one each."""
    items: list[Any] = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
    if not any(isinstance(item, Message | Mapping) for item in items):
        messages = [UserMessage(as_content(items))]
    else:
        given = from_chat(
            item if isinstance(item, Message | Mapping) else UserMessage(as_content([item])) for item in items
        )
        messages = [UserMessage(as_content(message.parts)) for message in given if isinstance(message, UserMessage)]
        if len(messages) < len(given):
            raise ValueError("A turn takes only user messages. Bring in a history with import_messages.")
    if any(all(map(is_blank, message.parts)) for message in messages):
        raise ValueError("The message is empty.")
    return messages


def tidy_reply(reply: AssistantMessage, asked_at: int) -> AssistantMessage:
    """The reply with clean text, and with an id of its own for each call."""
    parts: list[ReplyPart] = []
    ids = {""}
    for part in reply.parts:
        match part:
            case Text():
                part = part if part.text.isascii() else Text(clean(part.text))
            case Thinking():
                part = replace(part, text=clean(part.text))
            case ToolCall():
                call_id = clean(part.id)
                while call_id in ids:
                    call_id = f"{call_id or 'call'}_{len(ids)}"
                ids.add(call_id)
                part = ToolCall(call_id, clean(part.name), clean(part.arguments))
            case Opaque():
                pass
        parts.append(part)
    return AssistantMessage(tuple(parts), reply.usage, reply.finish, asked_at, extra=reply.extra)


def error_result(call: ToolCall, text: str, turn_id: str = "") -> ToolResult:
    return ToolResult(call.id, (Text(clean(text)),), call.name, is_error=True, turn_id=turn_id)


def close_calls(state: State, which: Callable[[OpenCall], bool] = lambda _: True) -> list[Event]:
    return [
        error_result(unanswered.call, OUTCOME_UNKNOWN if unanswered.may_have_run else NOT_RUN, state.turn_id)
        for unanswered in state.calls.values()
        if which(unanswered)
    ]


def recover(state: State, is_repeatable: Callable[[str], bool]) -> list[Event]:
    """Close a turn that nobody is running. Calls that a resumed turn may safely run stay open."""
    events = close_calls(state, lambda call: call.may_have_run and not is_repeatable(call.call.name))
    if state.status == "running":
        events.append(TurnEnded("interrupted", turn_id=state.turn_id))
    return events


def supersede(state: State) -> list[Event]:
    """Close all that the last turn left open, because the session moves on."""
    events = close_calls(state) if state.calls else []
    if state.status == "running":
        events.append(TurnEnded("interrupted", turn_id=state.turn_id))
    elif state.status == "awaiting_approval":
        events.append(TurnEnded("stopped", "superseded", turn_id=state.turn_id))
    return events


def mend_history(messages: Iterable[Message]) -> list[Message]:
    """Give each call exactly one result, paired by position. A result that answers nothing becomes a notice."""
    mended: list[Message] = []
    unanswered: defaultdict[str, deque[ToolCall]] = defaultdict(deque)

    def close() -> None:
        mended.extend(error_result(call, OUTCOME_UNKNOWN) for calls in unanswered.values() for call in calls)
        unanswered.clear()

    for message in messages:
        if isinstance(message, AssistantMessage):
            close()
            reply = tidy_reply(message, 0)
            for given, call in zip(message.calls, reply.calls, strict=True):
                unanswered[given.id].append(call)
            mended.append(replace(reply, at=message.at))
        elif isinstance(message, UserMessage):
            kind = "notice" if message.kind == "unpin" else message.kind  # It names an event of some other log.
            mended.append(UserMessage(as_content(message.parts), kind, at=message.at, extra=message.extra))
        elif calls := unanswered.get(message.call_id):
            call, parts = calls.popleft(), as_content(message.parts)
            mended.append(ToolResult(call.id, parts, call.name, message.is_error, at=message.at, extra=message.extra))
        else:
            parts = as_content(["The result of an earlier call:", *message.parts])
            mended.append(UserMessage(parts, "notice", at=message.at))
    close()
    return mended
