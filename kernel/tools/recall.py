"""The two tools with which the model searches and reads its session's log. Neither shows what a rewind took back."""

from __future__ import annotations

import re
from itertools import islice

from msgspec import Struct

from foldline.kernel.history.reader import LogReader
from foldline.kernel.history.search import Hit, date_of, search
from foldline.runtime.log.content import ToolCall
from foldline.runtime.log.events import Message, ToolResult
from foldline.runtime.log.rewind import is_taken_back, remaining_ranges
from foldline.runtime.sizing.tokens import count_tokens, fitting_length
from foldline.runtime.view.text import is_recalled, plain_text, speaker_of

from .schema import codec_for

_PAGE_TOKENS = 1500
_HIT_TOKENS = 150  # Enough for a heading and most of a passage.
_SPEAKER_TOKENS = 12
_READ_AHEAD = 40  # Events that one page can go on into.
_CHARACTERS_PER_TOKEN = 8  # More than nearly any text has, so that no more than this need be measured.
_LARGEST_OFFSET = 10**8  # No event has this many characters.
_SEPARATOR_TOKENS = 2  # Allowed for each line break, and for tokens that split differently once texts are joined.


class _Search(Struct):
    query: str


class _Read(Struct):
    seq: int
    offset: int = 0


async def recall(log: LogReader, call: ToolCall, tokens: int) -> str:
    """Answer a call of `search_history` or `read_history` in at most `tokens`.

    Raises:
        ValueError: The call's arguments are wrong. The message tells the model how.
    """
    tokens = min(tokens, _PAGE_TOKENS)
    if call.name == "search_history":
        return await search_page(log, codec_for(_Search).decode(call.arguments).query, tokens)
    place = codec_for(_Read).decode(call.arguments)
    return await read_page(log, place.seq, place.offset, tokens)


async def search_page(log: LogReader, query: str, tokens: int) -> str:
    """What `search_history` tells the model, in at most `tokens`: a line for each hit."""
    hits = await search(log, query, limit=max(tokens // _HIT_TOKENS, 1))
    if not hits:
        return _cut("Nothing matches. Try other words, or one name, path or id.", tokens)
    footer = "For more, call read_history with a seq and its offset."
    room = (tokens - count_tokens(footer)) // len(hits) - _SEPARATOR_TOKENS
    return _cut("\n".join([*(_line(hit, room) for hit in hits), footer]), tokens)


def _line(hit: Hit, tokens: int) -> str:
    head = f"seq={hit.seq} offset={hit.offset} ({_cut(hit.speaker, _SPEAKER_TOKENS)}{_when(hit.at)}): "
    return head + _cut(re.sub(r"\s+", " ", hit.text), tokens - count_tokens(head))


async def read_page(log: LogReader, seq: int, offset: int, tokens: int) -> str:
    """What `read_history` tells the model, in at most `tokens`: the messages from character `offset` of event `seq`."""
    last = (await log.head()).count
    if not 1 <= seq <= last:
        raise ValueError(f"There is no event {seq}. This session has events 1 to {last}.")
    taken_back = await log.taken_back(last)
    if is_taken_back(seq, taken_back):
        raise ValueError(f"Event {seq} was taken back, and is no longer part of this conversation.")
    first = await log.event(seq)
    length = len(plain_text(first)) if isinstance(first, Message) else 0
    if not 0 <= offset <= length:
        raise ValueError(f"Event {seq} has {length} characters, so offset must be from 0 to {length}, not {offset}.")

    ahead = (at for start, end in remaining_ranges(seq, last, taken_back) for at in range(start, end + 1))
    seqs = list(islice(ahead, _READ_AHEAD + 1))
    footer = _next(seqs.pop(), 0) if len(seqs) > _READ_AHEAD else "[End of history.]"
    room = (
        tokens - count_tokens(_next(last + 1, _LARGEST_OFFSET)) - _SEPARATOR_TOKENS
    )  # The longest that the footer can be.
    blocks: list[str] = []
    for at in seqs:
        event = first if at == seq else await log.event(at)
        if not isinstance(event, Message) or (at > seq and is_recalled(event)) or not (text := plain_text(event)):
            continue
        start = offset if at == seq else 0
        head = _heading(event, start, len(text))
        room -= count_tokens(head) + _SEPARATOR_TOKENS
        shown = _cut(text[start : start + _CHARACTERS_PER_TOKEN * tokens], room)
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
    who = _cut(speaker_of(message), _SPEAKER_TOKENS)
    if isinstance(message, ToolResult):
        who += " error" if message.is_error else " result"
    detail = f", from character {start} of {length}" if start else _when(message.at)
    return f"[#{message.seq} {who}{detail}]\n"


def _when(at: int) -> str:
    """The date, with its weekday so that the model can place a "last Friday" in the message. It may be unknown."""
    date = date_of(at)
    return f", {date:%a %Y-%m-%d %H:%M} UTC" if date else ""


def _next(seq: int, offset: int) -> str:
    return f"[Next page: read_history(seq={seq}, offset={offset})]"


def _cut(text: str, tokens: int) -> str:
    return text[: fitting_length(text, tokens)]
