"""What `opencode export` writes: messages that each have an `info` and `parts`.

A reply's parts hold each call together with its result, and one message can span several requests to the model.
"""

from __future__ import annotations

from collections.abc import Iterator

from foldline.runtime.log.content import Content, ReplyPart, Text, Thinking, ToolCall, Usage
from foldline.runtime.log.events import AssistantMessage, Finish, ToolResult, UserMessage
from foldline.runtime.log.foreign import as_id, as_text, counts

from .blocks import as_reply_text, linked, unknown
from .draft import ABORTED, Draft
from .fields import Fields, objects, optional, required, time_of
from .source import Record

_FINISHES: dict[str, Finish] = {"length": "length", "content-filter": "refusal", "error": "interrupted"}
# Parts that say nothing to the model. An `agent` repeats an @name in the text.
_SILENT = ("step-start", "step-finish", "snapshot", "patch", "retry", "agent", "compaction")
_INFO_KEYS = ("summary", "path", "agent", "mode")  # A user's `summary` is a title, and the files that changed.


def is_opencode_record(record: Fields) -> bool:
    """Whether the record is an export, or one of its messages."""
    match record:
        case {"info": dict(), "parts": list()} | {"messages": [{"info": dict()}, *_]}:
            return True
    return False


def read_opencode(records: list[Record], draft: Draft) -> None:
    """Read each export, or each message of a bare list."""
    starts: dict[str, int] = {}  # The place before each message, by its id.
    for record in records:
        is_export = isinstance(record.value, dict) and isinstance(record.value.get("messages"), list)
        for message in draft.each(record.child("messages").children() if is_export else [record]):
            _read_message(message, draft, starts)
        match record.value:
            # The user undid this message. opencode deletes it and those after it only with the next request.
            case {"info": {"revert": {"messageID": str(undone)} as revert}} if undone in starts:
                later = [place for place in starts.values() if place > starts[undone]]
                draft.go_back(min(later, default=draft.place) if revert.get("partID") else starts[undone])


def _read_message(message: Fields, draft: Draft, starts: dict[str, int]) -> None:
    info, parts = required(message, "info", dict), objects(message, "parts")
    draft.at = time_of(optional(info, "time", dict).get("created"))
    starts[as_id(info.get("id"))] = draft.place
    draft.report_unread(message, ("info", "parts"))
    draft.report_unread(info, _INFO_KEYS)
    match required(info, "role", str):
        case "user":
            _read_user(parts, draft, starts)
        case "assistant" if info.get("summary") is True:
            said = [_content(part, draft) for part in parts if part.get("type") not in (*_SILENT, "reasoning")]
            draft.summarize(UserMessage(tuple(said)).text)
        case "assistant":
            steps = list(_steps(parts))
            for step in steps:
                _read_step(step, info if step is steps[-1] else {}, draft)
        case role:
            raise ValueError(f"the role {role!r} is unknown")


def _read_user(parts: list[Fields], draft: Draft, starts: dict[str, int]) -> None:
    said = [part for part in parts if part.get("type") not in _SILENT and not part.get("ignored")]
    for part in parts:
        if part.get("ignored"):
            draft.notes.point("Texts that opencode kept from the model, skipped", "ignored", draft.record)
        elif part.get("type") == "compaction":
            kept = starts.get(optional(part, "tail_start_id", str) or "no tail")
            draft.summarize("", kept, draft.context_tokens)
    if said:
        is_its_own = all(part.get("synthetic") for part in said)
        draft.add(UserMessage(tuple(_content(part, draft) for part in said), "notice" if is_its_own else "request"))


def _content(part: Fields, draft: Draft) -> Content:
    match part:
        case {"type": "text", "text": str(text)}:
            return Text(text)
        case {"type": "subtask", "prompt": str(prompt)}:
            return Text(prompt)
        case {"type": "file", "url": str(url)}:
            name = optional(part, "filename", str)
            # opencode puts a text file's content in a text part of its own.
            return (
                Text(f"[file: {name or url}]") if part.get("mime") == "text/plain" else linked("file", url, draft, name)
            )
    return unknown(part, draft)


def _steps(parts: list[Fields]) -> Iterator[list[Fields]]:
    """The parts of each request to the model. Where steps are not marked, whatever follows the calls is a new one."""
    is_marked = any(part.get("type") == "step-start" for part in parts)
    step: list[Fields] = []
    has_content = has_calls = False
    for part in parts:
        kind = part.get("type")
        if has_content and (kind == "step-start" if is_marked else has_calls and kind in ("text", "reasoning")):
            yield step
            step, has_content, has_calls = [], False, False
        step.append(part)
        has_content |= kind not in _SILENT
        has_calls |= kind == "tool"
    yield step


def _read_step(step: list[Fields], info: Fields, draft: Draft) -> None:
    """`info` is the message's for its last step, and otherwise empty."""
    parts: list[ReplyPart] = []
    results: list[ToolResult] = []
    tokens = info.get("tokens")
    for part in step:
        match part:
            case {"type": "reasoning", "text": str(text)}:
                parts.append(Thinking(text))
            case {"type": "tool"}:
                state = required(part, "state", dict)
                arguments = as_text(state.get("input") or state.get("raw") or {})
                parts.append(call := ToolCall(as_id(part.get("callID")), required(part, "tool", str), arguments))
                results += _result(call, state, draft)
            case {"type": "step-finish", "tokens": tokens}:
                pass
            case _ if part.get("type") not in _SILENT:
                parts.append(as_reply_text(_content(part, draft), draft))
    finish = "interrupted" if info.get("error") else _FINISHES.get(optional(info, "finish", str), "stop")
    if finish == "interrupted":
        draft.notes.count(ABORTED)
    draft.add(AssistantMessage(tuple(parts), _usage(tokens), finish), *results)


def _result(call: ToolCall, state: Fields, draft: Draft) -> Iterator[ToolResult]:
    """None for a call that had not ended. One that was interrupted has its output so far in `metadata`."""
    if state.get("output") is None and state.get("error") is None and state.get("status") != "completed":
        draft.report_unread(state, ("input", "raw", "title"))
        return
    draft.report_unread(state, ("input", "output", "error", "title", "metadata", "attachments"))
    failed = state.get("status") == "error"
    output = state.get("output") or (optional(state, "metadata", dict).get("output") if failed else None)
    texts = [Text(as_text(text)) for text in (output, state.get("error")) if text]
    files = [_content(attachment, draft) for attachment in objects(state, "attachments")]
    yield ToolResult(call.id, (*texts, *files), is_error=failed)


def _usage(tokens: object) -> Usage:
    fresh, output, reasoning = counts(tokens, "input", "output", "reasoning")
    cached, written = counts(tokens.get("cache") if isinstance(tokens, dict) else None, "read", "write")
    return Usage(fresh + cached + written, output + reasoning, cached, written, reasoning)
