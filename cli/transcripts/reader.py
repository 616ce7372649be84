"""Tells a transcript's format from its content, and passes its records to that format's reader."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path

from .atif import is_trajectory, read_atif
from .claude_code import is_claude_line, read_claude_code
from .codex import is_codex_line, read_codex
from .draft import Draft
from .export import is_event, read_export
from .fields import Fields
from .gemini_cli import is_gemini_record, read_gemini_cli
from .lists import read_list
from .opencode import is_opencode_record, read_opencode
from .pi import read_pi
from .responses import is_responses_item, read_responses
from .source import TOO_DEEP, Record, Source, TranscriptError
from .swe_agent import is_swe_agent, read_swe_agent
from .transcript import Format, Transcript

Reader = Callable[[list[Record], Draft], None]
Test = tuple[Format, Callable[[Fields], bool], Reader]

_WHAT_CAN_BE_READ = (
    "Foldline reads the messages of OpenAI, Anthropic and Gemini, the sessions of Claude Code, Codex CLI, Gemini CLI, "
    "opencode, pi and SWE-agent, ATIF trajectories, and its own exports"
)
# The first format that recognises any record reads them all. These are tried on the file's top-level records,
_SESSIONS: list[Test] = [
    ("atif", is_trajectory, read_atif),
    ("opencode", is_opencode_record, read_opencode),
    ("gemini-cli", is_gemini_record, read_gemini_cli),
    ("codex", is_codex_line, read_codex),
]
# and then these on the messages inside them.
_LISTS: list[Test] = [
    ("swe-agent", is_swe_agent, read_swe_agent),
    ("openai-responses", is_responses_item, read_responses),
    ("claude-code", lambda line: is_claude_line(line) and "role" not in line, read_claude_code),
    ("pi", lambda entry: entry.get("type") in ("message", "session") and "role" not in entry, read_pi),
]
# Where an object keeps its messages and its system prompt. SWE-agent's `trajectory` and `info` repeat its `history`.
_MESSAGE_KEYS = ("history", "messages", "contents", "input")
_SYSTEM_KEYS = ("system", "instructions", "systemInstruction", "system_instruction")
_OTHER_KEYS = ("tools", "functions", "trajectory", "info", "replay_config")


def read_transcript(path: str | PathLike[str]) -> Transcript:
    """Read another agent's transcript, or an export of Foldline's. The format is told from the content.

    Args:
        path: A file of JSON or JSON Lines. It is read whole.

    Returns:
        The transcript. Its `notes` report any text in the file that is not in its `events`.

    Raises:
        TranscriptError: The file cannot be read, or part of it would be misread. The error names the line.
    """
    source = Source(Path(path))
    draft = Draft(source)
    records = [item for it in source.records for item in (it.children() if isinstance(it.value, list) else [it])]
    draft.notes.count(f"Torn last line (line {source.torn}), skipped", bool(source.torn))
    if records and is_event(records[0].value):
        return read_export(source, records, draft.notes.lines())
    try:
        if not (found := _detect(_SESSIONS, records)):
            records = list(_unwrap(records, draft))
            found = _detect(_LISTS, records) or (draft.format, read_list)
        draft.format, read = found
        read(records, draft)
    except ValueError as error:  # If nothing has been read yet, the format itself may be the trouble.
        raise source.error(draft.record, str(error) if draft.messages else f"{error}. {_WHAT_CAN_BE_READ}") from None
    except RecursionError:
        raise source.error(draft.record, TOO_DEEP) from None
    if not draft.messages:
        raise TranscriptError(source.path, 0, f"it has no messages. {_WHAT_CAN_BE_READ}")
    return draft.finish()


def _detect(tests: list[Test], records: list[Record]) -> tuple[Format, Reader] | None:
    objects = [record.value for record in records if isinstance(record.value, dict)]
    return next(((format, read) for format, is_its_own, read in tests if any(map(is_its_own, objects))), None)


def _unwrap(records: list[Record], draft: Draft) -> Iterator[Record]:
    """The records, with the system prompt and messages of any request or conversation in place of that object."""
    for record in records:
        holder = (
            record.value if isinstance(record.value, dict) and not record.value.keys() & {"role", "message"} else {}
        )
        keys = [key for key in _MESSAGE_KEYS if isinstance(holder.get(key), list) and "call_id" not in holder]
        if not keys:
            yield record
            continue
        key = max(keys, key=lambda key: len(holder[key]))
        system = next((name for name in _SYSTEM_KEYS if holder.get(name)), "")
        draft.record = record
        draft.report_unread(holder, (key, system, *_OTHER_KEYS))
        if system:
            prompt = holder[system].get("parts", holder[system]) if isinstance(holder[system], dict) else holder[system]
            yield record.child(system)._replace(value={"role": "system", "content": prompt})
            draft.format = "anthropic" if system == "system" else draft.format
        yield from record.child(key).children()
