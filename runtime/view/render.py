"""How each logged thing is put to the model."""

from __future__ import annotations

import re
from collections.abc import Container
from itertools import filterfalse

import msgspec
from msgspec.structs import replace

from foldline.runtime.log.chain import has_media
from foldline.runtime.log.checkpoint import HistoryCompactCheckpoint
from foldline.runtime.log.content import Content, Media, Text, ToolCall, ToolSpec
from foldline.runtime.log.events import AssistantMessage, Message, ToolResult, UserMessage
from foldline.runtime.log.normalize import is_blank
from foldline.runtime.sizing.tokens import count_tokens, fitting_length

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
"""The two tools with which a model searches and reads its session's log."""

OPENING = UserMessage((Text("(The conversation begins.)"),), "notice")

EDITED = "The call was approved with these arguments in place of yours: "  # It starts the last line of such a result.

_NOTHING = (Text("(empty)"),)
_PREFIXES = {
    "context": "Context for the next request:\n",
    "pin": "Standing rule:\n",
    "unpin": "This standing rule no longer applies:\n",
    "system": "System note:\n",
}
_PRUNE_ABOVE = 300  # Characters. A shorter result costs little more than its marker.
_PRUNE_ARGUMENTS_ABOVE = 1000  # Characters. Shorter arguments are what tells one call from another.
_PORTABLE_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}").fullmatch
_read_arguments = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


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
        _read_arguments(call.arguments)
    except (msgspec.MsgspecError, RecursionError):
        call = replace(call, arguments="{}")
    if not _PORTABLE_NAME(call.name):
        call = replace(call, name=re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64] or "unnamed")
    return call if call.id == call_id else replace(call, id=call_id)


def show_result(result: ToolResult) -> ToolResult:
    parts = _filled(result.parts)
    if result.clip:
        media = (part for part in parts if isinstance(part, Media))
        parts = (Text(clipped(result.text, result.clip, result.seq)), *media)
    return result if parts is result.parts else replace(result, parts=parts)


def _filled(parts: tuple[Content, ...]) -> tuple[Content, ...]:
    for part in parts:
        if is_blank(part):
            return tuple(filterfalse(is_blank, parts)) or _NOTHING
    return parts or _NOTHING


def clipped(text: str, length: int, seq: int) -> str:
    """The head and the tail of `text`, `length` characters in all, around a handle for the rest."""
    head = length * 2 // 3
    handle = f"[{len(text) - length:,} characters omitted: read_history(seq={seq}, offset={head})]"
    return f"{text[:head]}\n{handle}\n{text[len(text) - length + head :]}"


def clip_length(text: str, tokens: int) -> int:
    """The `length` at which `clipped` makes `text` take at most `tokens`, or 0 if all of it does."""
    length = fitting_length(text, tokens)
    if length == len(text):
        return 0
    while length > 1 and (used := count_tokens(clipped(text, length, 0))) > tokens:
        length = length * tokens * 19 // (used * 20)  # A twentieth under, so that this seldom goes round again.
    return max(length, 1)


def result_marker(result: ToolResult) -> ToolResult:
    """The marker keeps any note of edited arguments, without which the call would read as having run as written."""
    marker = f"[Result omitted: read_history(seq={result.seq})]"
    last = result.parts[-1] if result.parts else None
    last_line = last.text.rpartition("\n")[2] if isinstance(last, Text) else ""
    if last_line.startswith(EDITED):
        marker = f"{marker}\n{last_line[:_PRUNE_ABOVE]}"
    return replace(result, parts=(Text(marker),), clip=0)


def pruned(message: UserMessage | ToolResult) -> Message:
    """The message with a marker in place of a long result or of media. Any other is returned as it is."""
    if isinstance(message, ToolResult) and (has_media(message) or len(message.text) > _PRUNE_ABOVE):
        return result_marker(message)
    return _without_media(message, "not shown") if has_media(message) else message


def pruned_reply(reply: AssistantMessage, spared: Container[tuple[int, str]]) -> AssistantMessage:
    """The reply with a marker in place of each long argument, such as a whole file that was written.

    `spared` has the `seq` and tool name of calls that stay whole. A reply with nothing to prune is returned as it is.
    """

    def is_bulky(part: object) -> bool:
        return (
            isinstance(part, ToolCall)
            and len(part.arguments) > _PRUNE_ARGUMENTS_ABOVE
            and (reply.seq, part.name) not in spared
        )

    def shorter(call: ToolCall) -> ToolCall:
        marker = f"[Omitted here, but sent in full: read_history(seq={reply.seq})]"
        values = {
            key: marker if len(raw) > _PRUNE_ABOVE else raw for key, raw in _read_arguments(call.arguments).items()
        }
        return replace(call, arguments=msgspec.json.encode(values).decode())

    if not any(map(is_bulky, reply.parts)):
        return reply
    parts = (shorter(part) if isinstance(part, ToolCall) and is_bulky(part) else part for part in reply.parts)
    return replace(reply, parts=tuple(parts))


def withheld(message: Message, *, altogether: bool) -> Message:
    """The message without its media, or `altogether` without what it says, because the provider refused it."""
    marker = Text("[Not shown, because the provider refused it.]")
    if isinstance(message, AssistantMessage):
        return replace(message, parts=(marker, *(replace(call, arguments="{}") for call in message.calls)))
    if altogether:
        return replace(message, parts=(marker,))
    return _without_media(message, "not shown, because the provider refused it")


def _without_media(message: UserMessage | ToolResult, why: str) -> Message:
    return replace(message, parts=tuple(Text(_describe(p, why)) if isinstance(p, Media) else p for p in message.parts))


def _describe(media: Media, why: str = "not shown") -> str:
    return f"[{' '.join(filter(None, (media.media_type, media.name)))}, {why}]"


def as_text(message: Message) -> str:
    """One message as plain text for a reader, human or model.

    Args:
        message: Any message. Its thinking is left out, and its media is only named.

    Returns:
        A line that says who speaks, and then the message's text and calls.
    """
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
