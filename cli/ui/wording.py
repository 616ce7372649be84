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
    ToolResult,
    UserMessage,
)
from foldline.runtime.turn import outcome_of

Fold = CheckpointRecorded | ResultsPruned | CompactionFailed

TRIGGERS = {
    "manual": "asked for",
    "pre_turn": "between turns",
    "mid_turn": "during a turn",
    "refusal": "after the provider refused",
}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def local_time(seconds: float) -> str:
    try:
        return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"
    except (ValueError, OverflowError, OSError):  # An imported message can claim any time.
        return "unknown time"


def gauge(tokens: int, window: int, width: int = 20) -> str:
    filled = min(-(-tokens * width // window), width)
    return "█" * filled + "░" * (width - filled)


def fullness(tokens: int, window: int) -> str:
    return f"{tokens:,} of {window:,} tokens ({tokens / window:.0%})" if window else counted(tokens, "token")


def fold_line(fold: Fold) -> str:
    if isinstance(fold, CompactionFailed):
        return str(outcome_of(fold))
    sizes = f"{fold.tokens_before:,} → {fold.tokens_after:,} tokens"
    if isinstance(fold, ResultsPruned):
        return f"Pruned results up to event {fold.through}: {sizes}"
    degraded = ", with no new summary" if fold.checkpoint.degraded else ""
    return f"Folded events 1-{fold.checkpoint.coverage.boundary}{degraded}: {sizes}"


def kind_of(event: Event) -> str:
    match event:
        case UserMessage():
            return "user"
        case AssistantMessage():
            return "assistant"
        case ToolResult():
            return "error" if event.is_error else "result"
    return "fold" if isinstance(event, Fold) else "control"


def title_of(event: Event) -> str:
    match event:
        case UserMessage():
            return "user" if event.kind == "request" else event.kind
        case AssistantMessage():
            return "assistant" if event.finish == "stop" else f"assistant ({event.finish})"
        case ToolResult():
            return f"{kind_of(event)} of {event.name or 'a call'}{' (shown clipped)' if event.clip else ''}"
        case CheckpointRecorded():
            return "fold"
    return event.type.replace("_", " ")


def body_of(event: Event) -> str:
    """All that a person can read in the event."""
    if isinstance(event, Message):
        return "\n".join(filter(None, map(_part, event.parts)))
    if isinstance(event, CheckpointRecorded):
        return "\n\n".join(filter(None, (fold_line(event), summary_of(event), event.checkpoint.ledger_text)))
    if isinstance(event, Fold):
        return fold_line(event)
    if isinstance(event, AgentConfigured):
        tools = ", ".join(tool.name for tool in event.tools) or "none"
        return f"{event.provider}, window {event.context_window:,}, tools: {tools}\n{event.instructions}".rstrip()
    fields = msgspec.to_builtins(event).items()
    return ", ".join(f"{key}: {value}" for key, value in fields if key not in ("type", "seq", "at", "turn_id"))


def summary_of(fold: CheckpointRecorded) -> str:
    if native := fold.checkpoint.native:
        return native.text or f"[{counted(native.tokens, 'token')} of state that only {native.origin} can read]"
    return fold.checkpoint.summary


def _part(part: object) -> str:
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
