"""The two tools with which the model searches and reads its session's log."""

from __future__ import annotations

import re

from msgspec import Struct

from foldline.kernel.history.reader import LogReader
from foldline.kernel.history.search import search
from foldline.runtime.log.content import ToolCall
from foldline.runtime.log.events import Message, ToolResult
from foldline.runtime.sizing.tokens import count_tokens, fitting_length
from foldline.runtime.view.text import is_recalled, plain_text, role_of

from .schema import codec_for

_PAGE_TOKENS = 1500
_READ_AHEAD = 40  # Events that one page can go on into.


class _Search(Struct):
    query: str


class _Read(Struct):
    seq: int
    offset: int = 0


async def recall(log: LogReader, call: ToolCall, tokens: int) -> str:
    """Answer a call of `search_history` or `read_history` in at most `tokens`. Raises `ValueError` for a bad one."""
    tokens = min(tokens, _PAGE_TOKENS)
    if call.name == "search_history":
        return await search_page(log, codec_for(_Search).decode(call.arguments).query, tokens)
    place = codec_for(_Read).decode(call.arguments)
    return await read_page(log, place.seq, place.offset, tokens)


def _cut(text: str, tokens: int) -> str:
    return text[: fitting_length(text, tokens)]


async def search_page(log: LogReader, query: str, tokens: int) -> str:
    """What `search_history` tells the model, in at most `tokens`."""
    hits = await search(log, query, limit=min(max(tokens // 150, 1), 10))
    if not hits:
        return _cut("Nothing matches. Try other words, or one name, path or id.", tokens)
    footer = "For more, call read_history with a seq and its offset."
    room = (tokens - count_tokens(footer)) // len(hits) - 2
    lines = []
    for hit in hits:
        head = f"seq={hit.seq} offset={hit.offset} ({hit.role}): "
        lines.append(head + _cut(re.sub(r"\s+", " ", hit.text), room - count_tokens(head)))
    return _cut("\n".join([*lines, footer]), tokens)


async def read_page(log: LogReader, seq: int, offset: int, tokens: int) -> str:
    """What `read_history` tells the model, in at most `tokens`: the messages from character `offset` of event `seq`."""
    last = (await log.head()).count
    if not 1 <= seq <= last:
        raise ValueError(f"There is no event {seq}. This session has events 1 to {last}.")
    first = await log.event(seq)
    length = len(plain_text(first)) if isinstance(first, Message) else 0
    if not 0 <= offset <= length:
        raise ValueError(f"Event {seq} has {length} characters, so offset must be from 0 to {length}, not {offset}.")
    room = tokens - count_tokens(_next(last + 1, 10**8)) - 2
    blocks: list[str] = []
    footer = "[End of history.]"
    for at in range(seq, last + 1):
        if at == seq + _READ_AHEAD:
            footer = _next(at, 0)
            break
        event = first if at == seq else await log.event(at)
        if not isinstance(event, Message) or (at > seq and is_recalled(event)) or not (text := plain_text(event)):
            continue
        start = offset if at == seq else 0
        head = _heading(event, start, len(text))
        room -= count_tokens(head) + 2
        shown = _cut(text[start : start + 8 * tokens], room)
        if start + len(shown) < len(text):
            # A message is split only if it opens the page or would leave much of it empty.
            if not blocks or room > tokens // 3:
                blocks.append(head + shown)
                start += len(shown)
            footer = _next(at, start)
            break
        blocks.append(head + shown)
        room -= count_tokens(shown)
    return _cut("\n".join([*blocks, footer]), tokens)


def _heading(message: Message, start: int, length: int) -> str:
    who = role_of(message)
    if isinstance(message, ToolResult):
        who = " ".join(filter(None, [who, _cut(message.name, 12), "error" if message.is_error else "result"]))
    return f"[#{message.seq} {who}{f', from character {start} of {length}' if start else ''}]\n"


def _next(seq: int, offset: int) -> str:
    return f"[Next page: read_history(seq={seq}, offset={offset})]"
