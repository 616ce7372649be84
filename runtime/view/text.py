"""Messages as plain text, for the ledger to draw on and for the model to search and read back."""

from __future__ import annotations

from typing import Any

import msgspec

from foldline.runtime.log.content import Media, Text, Thinking, ToolCall
from foldline.runtime.log.events import AssistantMessage, Message, ToolResult

from .render import RECALL_TOOLS

RECALL_NAMES = frozenset(tool.name for tool in RECALL_TOOLS)
_LONGEST_NAME = 64  # Characters, as in the providers' own limit.


def arguments_of(call: ToolCall) -> list[tuple[str, str]]:
    """Each value in the arguments, however deep, with its nearest key. Text that is not JSON is one value."""
    try:
        pending: list[tuple[str, Any]] = [("", msgspec.json.decode(call.arguments))]
    except (msgspec.MsgspecError, RecursionError):
        return [("", call.arguments)]
    values = []
    while pending:
        key, value = pending.pop()
        if isinstance(value, dict):
            pending += reversed(value.items())
        elif isinstance(value, list):
            pending += [(key, item) for item in reversed(value)]
        else:
            values.append((key, value if isinstance(value, str) else msgspec.json.encode(value).decode()))
    return values


def role_of(message: Message) -> str:
    """`user`, `assistant` or `tool`, or `system` for instructions and the runtime's own notices."""
    if isinstance(message, AssistantMessage):
        return "assistant"
    if isinstance(message, ToolResult):
        return "tool"
    return "system" if message.kind in ("system", "notice") else "user"


def speaker_of(message: Message) -> str:
    """The role, then the tool's name or the `name` that an imported message gave its speaker, on one short line."""
    name = message.name if isinstance(message, ToolResult) else (message.extra or {}).get("name")
    words = name[:_LONGEST_NAME].split() if isinstance(name, str) else []
    return " ".join([role_of(message), *filter(str.isprintable, words)])


def plain_text(message: Message) -> str:
    """All that can be read in a message. A tool result's starts with its `text`, so that offsets hold for both.

    What the recall tools were asked is left out, or each search would find the one before.
    """
    lines, media = [], []
    for part in message.parts:
        match part:
            case Text():
                lines.append(part.text)
            case Thinking() if part.text:
                lines.append(f"[thinking] {part.text}")
            case ToolCall() if part.name not in RECALL_NAMES:
                lines += [f"[call {part.name}]", *(f"{key}: {value}" for key, value in arguments_of(part))]
            case Media():
                media.append(f"[{part.media_type} {part.name}]" if part.name else f"[{part.media_type}]")
    return "\n".join(lines + media)


def is_recalled(message: Message) -> bool:
    """Whether this only repeats earlier messages."""
    return isinstance(message, ToolResult) and message.name in RECALL_NAMES
