"""Makes what comes from users, models and other programs fit to log."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

from msgspec.structs import replace

from .content import Content, Opaque, ReplyPart, Text, Thinking, ToolCall, as_content, clean
from .events import AssistantMessage, Event, Message, Rewound, SummaryImported, ToolResult, UserKind, UserMessage
from .openai_chat import from_chat
from .recovery import OUTCOME_UNKNOWN, error_result

Prompt = str | Content | UserMessage | Mapping[str, Any] | Sequence[str | Content | UserMessage | Mapping[str, Any]]
"""What a turn is asked: text, a list of text and media, or one or more user messages or OpenAI Chat dicts."""

Imported = Message | Rewound | SummaryImported
"""The events that an imported history can hold."""


def is_blank(part: object) -> bool:
    return isinstance(part, Text) and (not part.text or part.text.isspace())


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
            case Text() | Thinking():
                part = part if part.text.isascii() else replace(part, text=clean(part.text))
            case ToolCall():
                call_id = clean(part.id)
                while call_id in ids:
                    call_id = f"{call_id or 'call'}_{len(ids)}"
                ids.add(call_id)
                part = replace(part, id=call_id, name=clean(part.name), arguments=clean(part.arguments))
            case Opaque():
                pass
            case _:
                raise TypeError(f"A reply is made of Text, Thinking, Opaque and ToolCall, not {type(part).__name__}.")
        parts.append(part)
    return AssistantMessage(tuple(parts), reply.usage, reply.finish, asked_at, extra=reply.extra)


def pair_calls(events: Sequence[Event], *, leave_last_open: bool = False) -> Iterator[Event]:
    """Give each call exactly one result, paired by position. A result that answers nothing becomes a notice.

    A result that has to be made up gets the `seq` of its reply. With `leave_last_open`, the last reply's calls may
    still be running, and are closed only if a new request has followed them.
    """
    unanswered: defaultdict[str, deque[ToolCall]] = defaultdict(deque)
    replied, moved_on = 0, False
    rewound_to = {event.first for event in events if isinstance(event, Rewound)}
    unanswered_before: dict[int, dict[str, deque[ToolCall]]] = {}

    def close() -> Iterator[Event]:
        for calls in unanswered.values():
            yield from (replace(error_result(call, OUTCOME_UNKNOWN), seq=replied) for call in calls)
        unanswered.clear()

    for event in events:
        if isinstance(event, AssistantMessage | Rewound):
            yield from close()
        if event.seq in rewound_to:
            unanswered_before[event.seq] = deepcopy(unanswered)
        if isinstance(event, Rewound):  # A branch can start between a call and its result.
            unanswered.update(deepcopy(unanswered_before.get(event.first, {})))
        elif isinstance(event, AssistantMessage):
            replied, moved_on = event.seq, False
            tidy = replace(event, parts=tidy_reply(event, 0).parts)
            for given, call in zip(event.calls, tidy.calls, strict=True):
                unanswered[given.id].append(call)
            event = tidy
        elif isinstance(event, ToolResult) and (waiting := unanswered.get(event.call_id)):
            call = waiting.popleft()
            event = replace(event, call_id=call.id, name=call.name)
        elif isinstance(event, ToolResult):
            event = UserMessage(
                (Text("The result of an earlier call:"), *event.parts), "notice", seq=event.seq, at=event.at
            )
        elif isinstance(event, UserMessage) and event.kind == "request":
            moved_on = True
        yield event
    if moved_on or not leave_last_open:
        yield from close()


def mend_history(history: Iterable[Mapping[str, Any] | Imported]) -> list[Event]:
    """A history from elsewhere, as events that make valid requests.

    In `history`, `Rewound.first` and `SummaryImported.kept_from` count its items from 1. In the result they count the
    result's items, of which there may be more.

    Raises:
        ValueError: An item is malformed. The error gives its number.
    """
    numbered = [_as_imported(event, number) for number, event in enumerate(from_chat(history), 1)]
    mended: list[Event] = []
    places = {0: 0}  # Where each given item has gone.
    for event in pair_calls(numbered):
        places.setdefault(event.seq, len(mended) + 1)
        if isinstance(event, Rewound):
            event = replace(event, first=places[event.first])
        elif isinstance(event, SummaryImported):
            event = replace(event, kept_from=places.get(event.kept_from, 0))
        mended.append(event)
    return mended


def _as_imported(event: Event, seq: int) -> Imported:
    """The event without whatever tied it to some other log."""
    match event:
        case UserMessage():
            kind = "notice" if event.kind == "unpin" else event.kind
            return UserMessage(as_content(event.parts), kind, seq=seq, at=event.at, extra=event.extra)
        case AssistantMessage():
            return replace(event, seq=seq, turn_id="", asked_at=0, partial=False)
        case ToolResult():
            parts = as_content(event.parts)
            return ToolResult(event.call_id, parts, event.name, event.is_error, seq=seq, at=event.at, extra=event.extra)
        case Rewound():
            if not 0 < event.first < seq:
                raise ValueError(f"Message {seq} rewinds to message {event.first}, which is not an earlier one.")
            return Rewound(event.first, seq=seq, at=event.at)
        case SummaryImported():
            return replace(event, text=clean(event.text), program=clean(event.program), seq=seq, turn_id="")
    raise ValueError(f"Message {seq} is a {event.type} event. Bring in a whole log with import_events.")
