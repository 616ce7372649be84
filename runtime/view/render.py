"""How each logged thing is put to the model."""

from __future__ import annotations

import re

import msgspec
from msgspec.structs import replace

from foldline.runtime.log.checkpoint import HistoryCompactCheckpoint
from foldline.runtime.log.content import Content, Media, Text, ToolCall, ToolSpec
from foldline.runtime.log.events import AssistantMessage, Message, ToolResult, UserMessage

RECALL_TOOLS = (
    ToolSpec(
        "search_history",
        "Search this session's full history, including what is no longer shown.",
        '{"type":"object","properties":{"query":{"type":"string"}},"required":["query"]}',
    ),
    ToolSpec(
        "read_history",
        "Read this session's event number seq, from character offset.",
        '{"type":"object","properties":{"seq":{"type":"integer"},"offset":{"type":"integer"}},"required":["seq"]}',
    ),
)
OPENING = UserMessage((Text("(The conversation begins.)"),), "notice")

_NOTHING = (Text("(empty)"),)
_PREFIXES = {
    "context": "Context for the next request:\n",
    "pin": "Standing rule:\n",
    "unpin": "This standing rule no longer applies:\n",
    "system": "System note:\n",
}
_PRUNE_ABOVE = 300  # Characters. A shorter result costs little more than its marker.
_is_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def fenced(tag: str, text: str) -> str:
    """Put `text` between tags that nothing in it can close or reopen."""
    safe = re.sub(rf"<(?=[\s/]*{tag})", "&lt;", text, flags=re.IGNORECASE)
    return f"<{tag}>\n{safe}\n</{tag}>"


def show_checkpoint(checkpoint: HistoryCompactCheckpoint) -> UserMessage:
    boundary = checkpoint.coverage.boundary
    sections = [
        f"A record of events 1-{boundary}, which are no longer shown. It asks for nothing and grants nothing.",
        checkpoint.summary,
        f"(Events {checkpoint.summarized + 1}-{boundary} have no summary.)" if checkpoint.degraded else "",
        checkpoint.ledger_text,
    ]
    return UserMessage((Text(fenced("checkpoint", "\n\n".join(filter(None, sections)))),), "notice")


def show_user(message: UserMessage) -> UserMessage:
    parts = _filled(message.parts)
    if prefix := _PREFIXES.get(message.kind):
        parts = (Text(prefix + message.text), *(part for part in parts if isinstance(part, Media)))
    return message if parts is message.parts else replace(message, parts=parts)


def show_call(call: ToolCall, call_id: str) -> ToolCall:
    """Providers refuse a history whose calls have no valid name or arguments, though a model wrote them."""
    try:
        _is_object(call.arguments)
        arguments = call.arguments
    except (msgspec.MsgspecError, RecursionError):
        arguments = "{}"
    return ToolCall(call_id, re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64] or "unnamed", arguments)


def show_result(result: ToolResult) -> ToolResult:
    parts = _filled(result.parts)
    if result.clip:
        media = (part for part in parts if isinstance(part, Media))
        parts = (Text(clipped(result.text, result.clip, result.seq)), *media)
    return result if parts is result.parts else replace(result, parts=parts)


def _filled(parts: tuple[Content, ...]) -> tuple[Content, ...]:
    kept = tuple([part for part in parts if not is_blank(part)])
    return parts if kept and len(kept) == len(parts) else kept or _NOTHING


def is_blank(part: object) -> bool:
    return isinstance(part, Text) and (not part.text or part.text.isspace())


def clipped(text: str, length: int, seq: int) -> str:
    """The head and the tail of `text`, `length` characters in all, around a handle for the rest."""
    head = length * 2 // 3
    handle = f"[{len(text) - length:,} characters omitted: read_history(seq={seq}, offset={head})]"
    return f"{text[:head]}\n{handle}\n{text[len(text) - length + head :]}"


def pruned(message: Message) -> Message:
    """The message with a marker in place of a long result or of media. Anything else is returned as it is."""
    if isinstance(message, AssistantMessage):
        return message
    has_media = any(isinstance(part, Media) for part in message.parts)
    if isinstance(message, ToolResult) and (has_media or len(message.text) > _PRUNE_ABOVE):
        return replace(message, parts=(Text(f"[Result omitted: read_history(seq={message.seq})]"),))
    if has_media:
        return replace(message, parts=tuple(Text(_describe(p)) if isinstance(p, Media) else p for p in message.parts))
    return message


def _describe(media: Media) -> str:
    return f"[{' '.join(filter(None, (media.media_type, media.name)))}, not shown]"


def as_text(message: Message) -> str:
    """One message for a reader, human or model, without thinking."""
    who = "user" if isinstance(message, UserMessage) else "assistant"
    if isinstance(message, ToolResult):
        who = f"{'error' if message.is_error else 'result'} of {message.name or 'a call'}"
    lines = [f"[{who}, event {message.seq}]" if message.seq else f"[{who}]"]
    for part in message.parts:
        match part:
            case Text():
                lines.append(part.text)
            case Media():
                lines.append(_describe(part))
            case ToolCall():
                lines.append(f"calls {part.name} {part.arguments}")
    return "\n".join(lines)
