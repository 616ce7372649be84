"""A session of Gemini CLI: one object with `messages`, or the JSON Lines that later versions write.

In JSON Lines, a message is written again, under the same `id`, each time that it grows. `$rewindTo` takes messages
back. `$set` and `$patch` bring the file in line with what the model is sent, which after a compaction is less than
was said, so they add messages here but never remove or shorten one.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from foldline.runtime.log.content import Content, ReplyPart, Text, Thinking, ToolCall, Usage
from foldline.runtime.log.events import AssistantMessage, ToolResult, UserKind, UserMessage
from foldline.runtime.log.foreign import as_id, as_text, blocks_of, counts

from .blocks import call_of, content_of, is_result, reply_of, result_of
from .draft import REPEATED, Draft
from .fields import Fields, objects, optional
from .messages import messages_of
from .source import Record

_SUMMARY_TAG = "<state_snapshot>"
_AFTER_SUMMARY = "Got it. Thanks for the additional context!"  # Gemini CLI writes this in the model's name.
_ITS_OWN = ("<session_context>", "<hook_context>")  # And these in the user's.
_MESSAGE_KEYS = ("content", "displayContent", "thoughts", "toolCalls")
_HEADER_KEYS = ("messages", "summary", "directories")  # Its `summary` is a title.


def is_gemini_record(record: Fields) -> bool:
    """Whether the record is a session's header, or one of its replies."""
    is_header = "sessionId" in record and ("projectHash" in record or ("startTime" in record and "messages" in record))
    return is_header or record.get("type") == "gemini"


def read_gemini_cli(records: list[Record], draft: Draft) -> None:
    """Read each message in its last version, at the place of its first."""
    session = _Session(draft)
    for record in draft.each(_last_versions(records, draft)):
        match record:
            case {"$rewindTo": target}:
                draft.go_back(session.starts.get(as_id(target), 0))
            case {"type": "user"}:
                session.read_user(record)
            case {"type": "gemini" | "model"}:
                session.read_reply(record)
            case {"type": kind}:
                session.starts[as_id(record.get("id"))] = draft.place
                draft.skip(as_text(kind), record)
            case {"$set": dict(fields)}:
                draft.report_unread(fields, _HEADER_KEYS)
            case {"$patch": _}:
                draft.skip("$patch", record)
            case _:
                draft.report_unread(record, _HEADER_KEYS)


def _last_versions(records: list[Record], draft: Draft) -> list[Record]:
    ordered: list[Record] = []
    live: dict[str, int] = {}  # The index in `ordered` of each message that has not been taken back, by its id.
    for record, is_copy in _unpacked(records):
        fields = record.value if isinstance(record.value, dict) else {}
        message_id = as_id(fields.get("id")) if "type" in fields else ""
        if "$rewindTo" in fields:
            while live and live.popitem()[0] != fields["$rewindTo"]:
                pass
        if message_id in live and ordered[live[message_id]].value["type"] == fields["type"]:
            earlier = ordered[live[message_id]]
            kept, dropped = (earlier, record) if is_copy else (record, earlier)
            ordered[live[message_id]] = kept
            if _said(dropped.value) not in _said(kept.value):
                draft.notes.point("Other versions of a message, skipped", "content", dropped)
            continue
        if message_id:
            live[message_id] = len(ordered)
        ordered.append(record)
    return ordered


def _unpacked(records: list[Record]) -> Iterator[tuple[Record, bool]]:
    """Each record, and then any messages inside it, with whether those may be shortened copies."""
    for record in records:
        holder = record
        match record.value:
            case {"$set": {"messages": list()}}:
                holder = record.child("$set")
        if isinstance(holder.value, dict) and isinstance(holder.value.get("messages"), list):
            yield holder._replace(value={**holder.value, "messages": None}), False
            yield from ((message, holder is not record) for message in holder.child("messages").children())
        else:
            yield record, False


def _said(message: Fields) -> str:
    content = message.get("content")
    blocks: list[Any] = content if isinstance(content, list) else [content]
    texts = [block.get("text") if isinstance(block, dict) and not block.get("thought") else block for block in blocks]
    return "".join(text for text in texts if isinstance(text, str)).strip()


class _Session:
    """A call and its result are in the reply's `toolCalls`, and some versions write them as parts too."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self.starts: dict[str, int] = {}  # The place before each message, by its id.
        self._answered: set[str] = set()  # Of the latest reply's calls.
        self._summarized_at = -1

    def read_user(self, record: Fields) -> None:
        draft, said = self._draft, _said(record)
        self.starts[as_id(record.get("id"))] = draft.place
        if said.startswith(_SUMMARY_TAG) or (said.startswith("<scratchpad>") and _SUMMARY_TAG in said):
            draft.summarize(said, tokens_before=draft.context_tokens)
            self._summarized_at = draft.place
            return
        kind: UserKind = "notice" if said.startswith(_ITS_OWN) else "request"
        for message in messages_of({**record, "role": "user"}, draft, kind, _MESSAGE_KEYS):
            if isinstance(message, UserMessage):
                draft.add(message)
            elif isinstance(message, ToolResult):
                self._add_result(message)

    def read_reply(self, record: Fields) -> None:
        draft = self._draft
        self.starts[as_id(record.get("id"))] = draft.place
        if self._summarized_at == draft.place and _said(record) == _AFTER_SUMMARY:
            draft.skip_bookkeeping()
            return
        draft.report_unread(record, _MESSAGE_KEYS)
        parts: list[ReplyPart] = [_thinking(thought, draft) for thought in objects(record, "thoughts")]
        parts += reply_of(record.get("content") or None, draft)
        uses = objects(record, "toolCalls")
        calls = [call_of({key: use.get(key) for key in ("id", "name", "args")}, draft) for use in uses]
        written = {part.id for part in parts if isinstance(part, ToolCall) and part.id}
        parts += [call for call in calls if call.id not in written]
        sent, output, cached, thought = counts(record.get("tokens"), "input", "output", "cached", "thoughts")
        draft.add(AssistantMessage(tuple(parts), Usage(sent, output + thought, cached, reasoning_tokens=thought)))
        self._answered.clear()
        for call, use in zip(calls, uses, strict=True):
            if result := _result_of(call, use, {call.id for call in calls}, draft):
                self._add_result(result)

    def _add_result(self, result: ToolResult) -> None:
        if result.call_id and result.call_id in self._answered:
            self._draft.notes.count(REPEATED)
        else:
            self._answered.add(result.call_id)
            self._draft.add(result)


def _thinking(thought: Fields, draft: Draft) -> Thinking:
    keys = ("subject", "description")
    draft.report_unread(thought, keys)
    return Thinking(": ".join(as_text(thought[key]) for key in keys if thought.get(key)))


def _result_of(call: ToolCall, use: Fields, siblings: set[str], draft: Draft) -> ToolResult | None:
    """`result` may hold the answers to all of the reply's calls. A call that never ran has only `resultDisplay`."""
    draft.report_unread(use, ("args", "result", "resultDisplay", "displayName", "description"))
    parts: list[Content] = []
    failed = use.get("status") in ("error", "cancelled")
    for block in blocks_of(use.get("result")):
        if not is_result(block):
            parts += content_of([block], draft)
        elif (answer := result_of(block, draft)).call_id == call.id or answer.call_id not in siblings:
            parts += answer.parts
            failed |= answer.is_error
    if not parts and (shown := use.get("resultDisplay")):
        parts = [Text(as_text(shown))]
    has_ended = parts or failed or optional(use, "status", str) == "success"
    return ToolResult(call.id, tuple(parts), is_error=failed) if has_ended else None
