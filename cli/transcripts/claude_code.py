"""A session of Claude Code, or of Qwen Code, whose lines are alike but hold Gemini's messages.

One reply takes a line for each content block, all with the same `message.id`. Each line names the one before it in
`parentUuid`, so the lines form a tree.
"""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from foldline.runtime.log.events import AssistantMessage, ToolResult, UserKind, UserMessage
from foldline.runtime.log.foreign import as_text, blocks_of, counts

from .blocks import content_of
from .claude_queue import Queued, only_in_queue
from .draft import ABORTED, REPEATED, Draft
from .fields import Fields, optional, required
from .messages import messages_of, read_stray
from .source import Record, canonical

# Claude Code writes these in the user's name.
_ITS_OWN = ("[Request interrupted by user", "<local-command-", "<bash-stdout>", "<task-notification>")
_BOOKKEEPING = ("summary", "ai-title", "custom-title", "last-prompt", "file-history-snapshot", "queue-operation")
# `toolUseResult` and `toolCallResult` repeat the message's result, in the form in which the terminal shows it.
_LINE_KEYS = ("message", "cwd", "gitBranch", "toolUseResult", "toolCallResult")


def is_claude_line(line: Fields) -> bool:
    """Whether the line holds a message, as Claude Code or Qwen Code writes it."""
    return line.get("type") in ("user", "assistant") or (line.get("type") == "tool_result" and "message" in line)


def read_claude_code(records: list[Record], draft: Draft) -> None:
    """Read every line. A file with no main thread is a sub-agent's own, and its sidechain is the conversation."""
    lines = [record.value for record in records if isinstance(record.value, dict)]
    has_main_thread = any(is_claude_line(line) and not line.get("isSidechain") for line in lines)
    queued, session = only_in_queue([record.value for record in records]), _Session(draft)
    for index, line in enumerate(draft.each(records)):
        if index in queued:
            session.read_queued(queued[index])
        elif line.get("isSidechain") and has_main_thread:
            draft.notes.count("Lines of sub-agents, skipped (what each returned is kept)")
        else:
            session.read(line)


def _kind(fields: Fields, content: Any) -> UserKind:
    match blocks_of(content):
        case [str(text) | {"text": str(text)}] if text.startswith(_ITS_OWN):
            return "notice"
    return "notice" if fields.get("isMeta") else "request"


class _Session:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._starts: dict[str, int] = {}  # The place before each line, by its uuid.
        self._ends: dict[str, int] = {}  # The place from which each line's children continue.
        self._contents: dict[str, Any] = {}
        self._last_request = -1  # The place before it.
        self._session_id: object = None

    def read_queued(self, texts: list[Queued]) -> None:
        draft = self._draft
        for queued in texts:
            if queued.withdrawn:
                draft.notes.point("Texts that the user queued and took back, skipped", "queue-operation", draft.record)
            else:
                draft.add(UserMessage(content_of(canonical(queued.content), draft), _kind({}, queued.content)))
                draft.notes.count("Texts typed during a turn that only the queue's lines hold, kept")

    def read(self, line: Fields) -> None:
        draft, uuid = self._draft, optional(line, "uuid", str)
        content = line["message"].get("content") if isinstance(line.get("message"), dict) else line.get("attachment")
        if uuid in self._ends and self._contents[uuid] == content:
            draft.notes.count(REPEATED)
            return
        start = draft.place
        continues = self._ends.get(str(line.get("parentUuid")), start)
        adds_nothing = not self._read_content(line, continues)
        if uuid:
            self._starts[uuid], self._contents[uuid] = start, content
            self._ends[uuid] = continues if adds_nothing else draft.place

    def _read_content(self, line: Fields, continues: int) -> bool:
        """Returns whether the line is part of the conversation."""
        draft = self._draft
        match line:
            case {"subtype": "compact_boundary"}:
                facts = optional(line, "compactMetadata", dict)
                kept = self._starts.get(str(optional(facts, "preservedSegment", dict).get("headUuid")))
                draft.summarize("", kept, *counts(facts, "preTokens"))
            case {"isCompactSummary": True}:
                draft.summarize(messages_of({**required(line, "message", dict), "role": "user"}, draft)[-1].text)
            case {"attachment": {"type": "queued_command", "prompt": prompt} as queued}:
                draft.add(UserMessage(content_of(prompt, draft), _kind(queued, prompt)))
            case {"attachment": {"type": "file", "filename": name, "content": {"file": {"content": str(text)}}}}:
                self._branch(continues)
                draft.add_notice(f"The user attached {name}:\n{text}")
            case {"type": "system", "subtype": "local_command", "content": str(text)}:
                self._branch(continues)
                draft.add_notice(text)
            case _ if is_claude_line(line):
                self._read_message(line, continues)
            case _:
                before = draft.place
                detail = line.get("subtype") or optional(line, "attachment", dict).get("type")
                said = {key: value for key, value in line.items() if key != "cwd"}
                read_stray(said, draft, as_text(detail or line.get("type", "")), _BOOKKEEPING)
                return draft.place > before
        return True

    def _read_message(self, line: Fields, continues: int) -> None:
        draft, message = self._draft, {"role": line["type"], **required(line, "message", dict)}
        draft.format = "qwen-code" if "parts" in message else draft.format
        draft.report_unread(line, _LINE_KEYS)
        first, *rest = messages_of(message, draft, _kind(line, message.get("content")))
        is_request = isinstance(first, UserMessage) and first.kind == "request"
        # A second root is the first request typed again, unless it begins another session in the same file.
        if is_request and line.get("parentUuid", "") is None and line.get("sessionId") == self._session_id:
            continues = 0
        self._session_id = line.get("sessionId")
        if not isinstance(first, ToolResult):
            self._branch(continues)
        if is_request:
            self._last_request = draft.place
        elif isinstance(first, AssistantMessage) and line.get("isApiErrorMessage"):
            first = replace(first, finish="interrupted")
            draft.notes.count(ABORTED)
        draft.add(first, *rest, reply_id=optional(message, "id", str))

    def _branch(self, place: int) -> None:
        """Parallel calls and hooks make branches too. The user has gone back only if a request is left behind."""
        if place <= self._last_request:
            self._last_request = self._draft.place
            self._draft.go_back(place)
