"""Tells a transcript's format from its content, and passes each record to that format's reader."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from os import PathLike
from pathlib import Path

from .blocks import Fields
from .claude_code import is_message, read_claude_code
from .export import is_event, read_export
from .lists import read_listed, read_swe_agent
from .pi import read_pi
from .source import Record, Source, TranscriptError, canonical
from .transcript import Draft, Format, Transcript

_FORMATS = "Foldline reads OpenAI Chat, Anthropic, Claude Code, pi and SWE-agent transcripts, and its own exports"


def read_transcript(path: str | PathLike[str]) -> Transcript:
    """Read the whole file, or raise `TranscriptError`, naming the line. Only a torn last line is passed over."""
    source = Source(Path(path))
    records = list(_flatten(source.records))
    torn = f"Torn last line (line {source.torn}), skipped"
    if records and is_event(records[0].value):
        return read_export(source, records, [f"{torn}: 1"] if source.torn else [])
    format, read = _detect([record.value for record in records if isinstance(record.value, dict)])
    draft = Draft(format)
    for record in records:
        try:
            if not isinstance(record.value, dict) or not record.value.keys() & {"role", "type"}:
                raise ValueError(f'it is not an object with a "role" or a "type". {_FORMATS}')
            read(canonical(record.value), draft)
        except ValueError as error:  # If nothing has been read yet, the format itself may be the trouble.
            unknown = not draft.messages and _FORMATS not in str(error)
            raise source.error(record, f"{error}. {_FORMATS}" if unknown else str(error)) from None
    if not draft.messages:
        raise TranscriptError(source.path, 0, f"it has no messages. {_FORMATS}")
    if format == "openai-chat" and any(record.route[-1:] == ("system",) for record in records):
        draft.format = "anthropic"
    draft.notes[torn] += bool(source.torn)
    return draft.finish()


def _flatten(records: list[Record]) -> Iterator[Record]:
    """The items of any list, or of any object's `messages` or `history`, in place of what holds them."""
    for record in records:
        match record.value:
            case list():
                yield from record.children()
            case {"history": list()} if "role" not in record.value:
                yield from record.child("history").children()
            case {"messages": list()} if "role" not in record.value:
                if system := record.value.get("system"):
                    yield record.child("system")._replace(value={"role": "system", "content": system})
                yield from record.child("messages").children()
            case _:
                yield record


def _detect(items: list[Fields]) -> tuple[Format, Callable[[Fields, Draft], None]]:
    if sum("role" in item for item in items) * 2 < len(items):
        if lines := [item for item in items if is_message(item)]:
            main = not all(line.get("isSidechain") for line in lines)
            return "claude-code", partial(read_claude_code, has_main_thread=main)
        return "pi", partial(read_pi, starts={})
    if any("tool_call_ids" in item or ("agent" in item and item.keys() & {"message_type", "action"}) for item in items):
        return "swe-agent", read_swe_agent
    return "openai-chat", read_listed
