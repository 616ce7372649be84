"""A session of pi, or of Droid, whose entries are alike but hold Anthropic's messages.

The entries are a plain list in pi's version 1, and since then a tree, by `id` and `parentId`.
"""

from __future__ import annotations

from msgspec.structs import replace

from foldline.runtime.log.content import Usage
from foldline.runtime.log.events import AssistantMessage, Finish, UserMessage
from foldline.runtime.log.foreign import as_text, counts

from .blocks import content_of, result_of
from .draft import ABORTED, IN_UNKNOWN_RECORD, Draft
from .fields import Fields, first_of, optional, required
from .messages import messages_of, read_stray
from .source import Record

_FINISHES: dict[str, Finish] = {"length": "length", "aborted": "interrupted", "error": "interrupted"}
_BOOKKEEPING = ("session", "session_start", "session_info", "model_change", "thinking_level_change", "label")
_USUAL_ROLES = ("user", "assistant", "system", "developer", "tool", "model")


def read_pi(records: list[Record], draft: Draft) -> None:
    """Read every entry. One whose parent is not the entry before it begins a branch."""
    starts: dict[str | int, int] = {}  # The place before each entry, by its id or, in version 1, its index.
    ends: dict[str, int] = {}
    root = header = 0
    for index, entry in enumerate(draft.each(records)):
        if entry.get("type") in ("session", "session_start"):
            root, header = draft.place, index  # A file may hold several sessions.
            draft.format = "droid" if entry["type"] == "session_start" else "pi"
        elif "parentId" in entry:
            parent = optional(entry, "parentId", str)
            draft.go_back(ends.get(parent, draft.place) if parent else root)
        entry_id = optional(entry, "id", str)
        starts[index - header] = starts[entry_id] = draft.place
        _read_entry(entry, draft, starts)
        ends[entry_id] = draft.place


def _read_entry(entry: Fields, draft: Draft, starts: dict[str | int, int]) -> None:
    match entry.get("type"):
        case "message" if required(entry, "message", dict).get("excludeFromContext"):
            draft.notes.count("Commands that the user kept from the model, skipped")
        case "message":
            draft.report_unread(entry, ("message",))
            _read_message(entry["message"], draft)
        case "custom_message" | "branch_summary":
            _read_notice(entry, draft)
        case "compaction":
            kept = optional(entry, "firstKeptEntryId", str) or optional(entry, "firstKeptEntryIndex", int)
            covers = starts.get(kept) if kept else None
            draft.summarize(required(entry, "summary", str), covers, *counts(entry, "tokensBefore"))
        case _ if isinstance(entry.get("message"), dict) and "role" in entry["message"]:
            draft.notes.count(IN_UNKNOWN_RECORD)
            _read_message(entry["message"], draft)
        case kind:
            read_stray(entry, draft, as_text(kind or ""), _BOOKKEEPING)


def _read_notice(fields: Fields, draft: Draft) -> None:
    draft.add(UserMessage(content_of(first_of(fields, "content", "summary") or fields, draft), "notice"))


def _read_message(message: Fields, draft: Draft) -> None:
    match required(message, "role", str):
        case "toolResult":  # Its `details` repeat the result, in the form in which the terminal shows it.
            draft.add(result_of({key: value for key, value in message.items() if key != "details"}, draft))
        case "bashExecution":
            command, shown = optional(message, "command", str), optional(message, "output", str)
            code = f" (exit code {message['exitCode']})" if message.get("exitCode") else ""
            draft.add_notice(f"The user ran `{command}`{code}:\n{shown}")
        case role if role in _USUAL_ROLES:
            first, *rest = messages_of(message, draft)
            if isinstance(first, AssistantMessage):
                first = _with_usage_and_finish(first, message, draft)
            draft.add(first, *rest)
        case _:
            draft.notes.count("Messages in other roles, kept as notices")
            _read_notice(message, draft)


def _with_usage_and_finish(reply: AssistantMessage, message: Fields, draft: Draft) -> AssistantMessage:
    fresh, output, cached, written = counts(message.get("usage"), "input", "output", "cacheRead", "cacheWrite")
    finish = _FINISHES.get(optional(message, "stopReason", str), reply.finish)
    if finish == "interrupted":
        draft.notes.count(ABORTED)
    return replace(reply, usage=reply.usage + Usage(fresh + cached + written, output, cached, written), finish=finish)
