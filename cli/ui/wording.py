"""How events and sizes are put to a person, in the terminal and in the report alike."""

from __future__ import annotations

from datetime import datetime

import msgspec

from foldline.runtime.log.content import Media, Text, Thinking, ToolCall
from foldline.runtime.log.events import (
    AgentConfigured,
    AssistantMessage,
    CheckpointRecorded,
    CompactionFailed,
    Event,
    Message,
    ResultsPruned,
    Rewound,
    SummaryImported,
    ToolResult,
    UserMessage,
)
from foldline.runtime.log.foreign import as_text
from foldline.runtime.turn import outcome_of

Fold = CheckpointRecorded | ResultsPruned | CompactionFailed

TRIGGERS = {
    "manual": "asked for",
    "pre_turn": "between turns",
    "mid_turn": "during a turn",
    "refusal": "after the provider refused",
}


def counted(number: int, noun: str) -> str:
    """Such as "1 event" and "2,000 events"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def local_time(seconds: float) -> str:
    """A time since 1970, in this machine's zone."""
    try:
        return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"
    except (ValueError, OverflowError, OSError):  # An imported message can claim any time.
        return "unknown time"


def gauge(tokens: int, window: int, width: int = 20) -> str:
    """A bar of `width` characters that shows how full the window is."""
    filled = min(-(-tokens * width // window), width)
    return "█" * filled + "░" * (width - filled)


def fullness(tokens: int, window: int) -> str:
    """How full the window is, in words. `window` is 0 if it is not known."""
    return f"{tokens:,} of {window:,} tokens ({tokens / window:.0%})" if window else counted(tokens, "token")


def fold_line(fold: Fold) -> str:
    """What a fold, a prune or a failed fold did, in one line."""
    if isinstance(fold, CompactionFailed):
        return str(outcome_of(fold))
    sizes = f"{fold.tokens_before:,} → {fold.tokens_after:,} tokens"
    if isinstance(fold, ResultsPruned):
        return f"Pruned results up to event {fold.through}: {sizes}"
    degraded = ", with no new summary" if fold.checkpoint.degraded else ""
    return f"Folded events 1-{fold.checkpoint.coverage.boundary}{degraded}: {sizes}"


def kind_of(event: Event) -> str:
    """The group by which an event is coloured and filtered."""
    match event:
        case UserMessage():
            return "user"
        case AssistantMessage():
            return "assistant"
        case ToolResult():
            return "error" if event.is_error else "result"
    return "fold" if isinstance(event, Fold | SummaryImported) else "control"


def title_of(event: Event) -> str:
    """What the event is, in a few words."""
    match event:
        case UserMessage():
            return "user" if event.kind == "request" else event.kind
        case AssistantMessage():
            return "assistant" if event.finish == "stop" else f"assistant ({event.finish})"
        case ToolResult():
            return f"{kind_of(event)} of {event.name or 'a call'}{' (shown clipped)' if event.clip else ''}"
        case CheckpointRecorded():
            return "fold"
        case SummaryImported():
            return f"summary by {event.program or 'the other program'}"
    return event.type.replace("_", " ")


def body_of(event: Event) -> str:
    """All that a person can read in the event."""
    if isinstance(event, Message):
        return "\n".join(filter(None, map(part_text, event.parts)))
    if isinstance(event, CheckpointRecorded):
        return "\n\n".join(filter(None, (fold_line(event), summary_of(event), event.checkpoint.ledger_text)))
    if isinstance(event, Fold):
        return fold_line(event)
    if isinstance(event, AgentConfigured):
        tools = ", ".join(tool.name for tool in event.tools) or "none"
        return f"{event.provider}, window {event.context_window:,}, tools: {tools}\n{event.instructions}".rstrip()
    if isinstance(event, SummaryImported):
        return event.text or "[The transcript has no summary that can be read.]"
    if isinstance(event, Rewound):
        return f"Took back {event_range(event.first, event.seq - 1)}"
    fields = msgspec.to_builtins(event).items()
    return unescaped({key: value for key, value in fields if key not in ("type", "seq", "at", "turn_id")})


def event_range(first: int, last: int) -> str:
    """Such as "event 7" and "events 7-12"."""
    return f"event {first}" if first == last else f"events {first}-{last}"


def unescaped(value: object, *, nested: bool = False) -> str:
    """JSON data with no quotes or escapes, so that a path in it reads, and is found, as a person would type it."""
    if isinstance(value, dict):
        fields = ", ".join(f"{key}: {unescaped(item, nested=True)}" for key, item in value.items())
        return f"{{{fields}}}" if nested else fields
    if isinstance(value, list | tuple):
        return f"[{', '.join(unescaped(item, nested=True) for item in value)}]"
    return as_text(value)


def call_line(call: ToolCall) -> str:
    """A call with its arguments `unescaped`, or as the model wrote them if they are not JSON."""
    try:
        return f"→ {call.name} {unescaped(msgspec.json.decode(call.arguments))}".rstrip()
    except (msgspec.DecodeError, RecursionError):
        return part_text(call)


def summary_of(fold: CheckpointRecorded) -> str:
    """The fold's summary, or a word on why a person cannot read it."""
    if native := fold.checkpoint.native:
        return native.text or f"[{counted(native.tokens, 'token')} of state that only {native.origin} can read]"
    return fold.checkpoint.summary


def part_text(part: object) -> str:
    """One part of a message. It is empty for what only a provider can read."""
    match part:
        case Text():
            return part.text
        case Thinking() if part.text:
            return f"[thinking] {part.text}"
        case ToolCall():
            return f"→ {part.name} {part.arguments}"
        case Media():
            return f"[{' '.join(filter(None, (part.media_type, part.name)))}, {counted(len(part.data), 'byte')}]"
    return ""
