"""What a reader returns, and the draft in which every format's reader builds it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from foldline.runtime.log.content import ReplyPart, Text
from foldline.runtime.log.events import AssistantMessage, Event, Message, ToolResult, UserMessage

Format = Literal["openai-chat", "anthropic", "claude-code", "pi", "swe-agent", "foldline"]


class Summary(Struct, frozen=True):
    """The other program wrote this after `place` messages, to stand in for the first `covers` of them."""

    place: int
    covers: int
    text: str


class Transcript(Struct, frozen=True):
    """`notes` tell a user what was skipped, and what was or will be mended, each with its count."""

    format: Format
    messages: list[Message]
    notes: list[str]
    summaries: list[Summary]
    log: tuple[Event, ...] = ()  # Only Foldline's own export has one. It is for `RuntimeKernel.import_events`.


class Draft:
    def __init__(self, format: Format) -> None:
        self.format = format
        self.messages: list[Message] = []
        self.summaries: list[Summary] = []
        self.notes: Counter[str] = Counter()
        self.places: dict[str, int] = {}  # How many messages there were after each record that has an id.
        self._reply = ("", 0)  # The latest reply's id and index.
        self._parts: dict[int, list[ReplyPart]] = {}

    def add(self, messages: Iterable[Message], at: int = 0, reply_id: str = "") -> None:
        """A reply with the same `reply_id` as the one before is more of that one."""
        for message in messages:
            if isinstance(message, AssistantMessage):
                latest_id, index = self._reply
                if reply_id and reply_id == latest_id:
                    self._parts[index] += message.parts
                    self.messages[index] = replace(message, at=self.messages[index].at)
                    continue
                self._reply = (reply_id, len(self.messages))
                self._parts[len(self.messages)] = list(message.parts)
            self.messages.append(replace(message, at=at))

    def summarize(self, text: str, covers: int | None = None) -> None:
        if not (place := len(self.messages)):
            self.add([UserMessage((Text(text),), "notice")])
            self.notes["Summaries of messages that are not in the file, kept as notices"] += 1
            return
        self.summaries.append(Summary(place, place if covers is None else min(covers, place), text))
        self.notes["Summaries by the other program, left out as the messages themselves are kept"] += 1

    def go_back(self, place: int, at: int) -> None:
        """A log has no branches, so every branch is kept, in the order written, with a notice where one begins."""
        if (left := len(self.messages) - place) > 0:
            notice = f"[The user went back {left} message(s), and the conversation continues from that point.]"
            self.add([UserMessage((Text(notice),), "notice")], at)
            self.notes["Returns to an earlier message, marked with a notice (all branches are kept)"] += 1

    def finish(self) -> Transcript:
        messages = [
            replace(message, parts=tuple(self._parts[index])) if index in self._parts else message
            for index, message in enumerate(self.messages)
        ]
        self._pair(messages)
        notes = [f"{note}: {count:,}" for note, count in self.notes.items() if count]
        return Transcript(self.format, messages, notes, self.summaries)

    def _pair(self, messages: list[Message]) -> None:
        """Give each result its tool's name, and count what the import will have to mend."""
        waiting: dict[str, list[str]] = {}
        seen: set[str] = set()
        unanswered = 0
        for index, message in enumerate(messages):
            if isinstance(message, AssistantMessage):
                waiting = {}
                for call in reversed(message.calls):
                    self.notes["Calls with a reused or empty id, paired by position"] += not call.id or call.id in seen
                    seen.add(call.id)
                    waiting.setdefault(call.id, []).append(call.name)
                    unanswered += 1
            elif isinstance(message, ToolResult):
                if names := waiting.get(message.call_id):
                    messages[index] = replace(message, name=names.pop())
                    unanswered -= 1
                else:
                    self.notes["Results that answer no call, kept as notices"] += 1
        self.notes["Calls with no result, closed with an error"] += unanswered
