"""An entry of a pi session: one of a plain list in version 1, and of a tree, by `id` and `parentId`, since."""

from __future__ import annotations

from foldline.runtime.log.content import Text, Usage
from foldline.runtime.log.events import AssistantMessage, Finish, Message, ToolResult, UserMessage

from .blocks import Fields, content_of, counts, optional, reply_of, required, time_of
from .transcript import Draft

_FINISHES: dict[str, Finish] = {"length": "length", "aborted": "interrupted", "error": "interrupted"}


def read_pi(entry: Fields, draft: Draft, *, starts: dict[str | int, int]) -> None:
    """`starts` gathers how many messages came before each entry, by its id or, in version 1, its index."""
    at, entry_id = time_of(entry), optional(entry, "id", str)
    if "parentId" in entry:
        parent = optional(entry, "parentId", str)
        draft.go_back(draft.places.get(parent, len(draft.messages)) if parent else 0, at)
    starts[entry_id if "parentId" in entry else len(starts)] = len(draft.messages)
    match entry.get("type"):
        case "message" if required(entry, "message", dict).get("excludeFromContext"):
            draft.notes["Commands that the user kept from the model, skipped"] += 1
        case "message":
            draft.add([_from_message(required(entry, "message", dict), draft)], at)
        case "custom_message" | "branch_summary":
            draft.add([_notice(entry, draft)], at)
        case "compaction":
            kept = optional(entry, "firstKeptEntryId", str) or optional(entry, "firstKeptEntryIndex", int)
            draft.summarize(required(entry, "summary", str), starts.get(kept or ""))
        case _ if isinstance(entry.get("message"), dict) and "role" in entry["message"]:
            draft.notes["Messages in entries of an unknown type, kept"] += 1
            draft.add([_from_message(entry["message"], draft)], at)
        case _:
            draft.notes["Bookkeeping lines, skipped"] += 1
    draft.places[entry_id] = len(draft.messages)


def _notice(fields: Fields, draft: Draft) -> UserMessage:
    return UserMessage(content_of(fields.get("content", fields.get("summary", fields)), draft), "notice")


def _from_message(message: Fields, draft: Draft) -> Message:
    match required(message, "role", str):
        case "user":
            return UserMessage(content_of(message.get("content"), draft))
        case "assistant":
            keys = ("input", "output", "cacheRead", "cacheWrite")
            fresh, output, cached, written = counts(optional(message, "usage", dict), *keys)
            finish = _FINISHES.get(optional(message, "stopReason", str), "stop")
            draft.notes["Replies that were aborted or failed, kept as interrupted"] += finish == "interrupted"
            usage = Usage(fresh + cached + written, output, cached, written)
            return AssistantMessage(reply_of(message.get("content"), draft), usage, finish)
        case "toolResult":
            parts = content_of(message.get("content"), draft)
            name = optional(message, "toolName", str)
            return ToolResult(optional(message, "toolCallId", str), parts, name, bool(message.get("isError")))
        case "bashExecution":
            command, shown = optional(message, "command", str), optional(message, "output", str)
            code = f" (exit code {message['exitCode']})" if message.get("exitCode") else ""
            return UserMessage((Text(f"The user ran `{command}`{code}:\n{shown}"),), "notice")
    draft.notes["Messages in other roles, kept as notices"] += 1
    return _notice(message, draft)
