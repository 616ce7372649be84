"""The transcript while it is being read. Every format's reader adds to one of these."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from msgspec.structs import replace

from foldline.runtime.log.content import NO_USAGE, ReplyPart, Text, Usage
from foldline.runtime.log.events import AssistantMessage, Message, Rewound, ToolResult, UserMessage
from foldline.runtime.log.foreign import holds_text

from .fields import Fields, time_of
from .notes import Notes
from .source import Record, Source, canonical
from .transcript import Format, Summary, Transcript

# Notes that several formats give.
REPEATED = "Lines that repeat an earlier one, skipped"
ABORTED = "Replies that were aborted or failed, kept as interrupted"
IN_UNKNOWN_RECORD = "Messages in records of an unknown type, kept"


class Draft:
    """A *place* is a point between messages, given as how many come before it."""

    def __init__(self, source: Source) -> None:
        self.format: Format = "openai-chat"
        self.messages: list[Message | Rewound] = []
        self.notes = Notes(source)
        self.record = Record(None, 0)  # The one that is being read, for errors and notes to name.
        self.at = 0  # Its time.
        self._summaries: list[Summary] = []
        self._parts: dict[int, list[ReplyPart]] = {}  # Of each reply, by its index, as a reply may span many records.
        self._reply_id = ""
        self._reply_index = -1

    @property
    def place(self) -> int:
        """The place after the last message."""
        return len(self.messages)

    @property
    def latest_reply(self) -> AssistantMessage | None:
        """The last reply since the last rewind. Its `parts` are only those of its last record."""
        reply = self.messages[self._reply_index] if self._reply_index >= 0 else None
        return reply if isinstance(reply, AssistantMessage) else None

    @property
    def context_tokens(self) -> int:
        """How large the other program's context was at its latest reply, or 0 if that is not known."""
        return self.latest_reply.usage.total_tokens if self.latest_reply else 0

    def open(self, record: Record) -> Fields:
        """Move on to `record`, and return its fields. Raises `ValueError` if it has none."""
        self.record = record
        if not isinstance(record.value, dict):
            raise ValueError("it is not an object")
        fields: Fields = canonical(record.value)
        self.at = time_of(fields.get("timestamp"))
        return fields

    def each(self, records: Iterable[Record]) -> Iterator[Fields]:
        """`open` each of `records` in turn."""
        return map(self.open, records)

    def add(self, *messages: Message, reply_id: str = "") -> None:
        """Append messages. A reply with the same `reply_id` as the one before is more of that one."""
        for message in messages:
            if not isinstance(message, AssistantMessage):
                self.messages.append(replace(message, at=self.at))
            elif reply_id and reply_id == self._reply_id and (begun := self.latest_reply):
                self._parts[self._reply_index] += message.parts
                usage = begun.usage if message.usage == NO_USAGE else message.usage
                self.messages[self._reply_index] = replace(message, at=begun.at, usage=usage)
            else:
                self._reply_id, self._reply_index = reply_id, self.place
                self._parts[self.place] = list(message.parts)
                self.messages.append(replace(message, at=self.at))

    def add_notice(self, text: str) -> None:
        """Append something that the model was told, but that the user did not say."""
        self.add(UserMessage((Text(text),), "notice"))

    def add_usage(self, usage: Usage) -> None:
        """Give the latest reply its usage, unless it has one."""
        if (reply := self.latest_reply) and reply.usage == NO_USAGE:
            self.messages[self._reply_index] = replace(reply, usage=usage)

    def summarize(self, text: str, covers: int | None = None, tokens_before: int = 0) -> None:
        """The other program compacted here. If it marks that before it gives the summary, call this for both."""
        if all(isinstance(message, UserMessage) and message.kind == "system" for message in self.messages):
            if text:
                self.add_notice(text)
                self.notes.count("Summaries of messages that are not in the file, kept as notices")
        elif self._summaries and (mark := self._summaries[-1]).place == self.place and not mark.text:
            tokens_before = mark.tokens_before or tokens_before
            self._summaries[-1] = replace(mark, text=text, tokens_before=tokens_before, at=mark.at or self.at)
        else:
            covers = self.place if covers is None else min(covers, self.place)
            self._summaries.append(Summary(self.place, covers, text, tokens_before, self.at))
            self.notes.count("Summaries by the other program, kept for the report and not shown to the model")

    def go_back(self, place: int) -> None:
        """The conversation continues from `place`, which may be on a branch that was abandoned earlier."""
        if place < self.place:
            self.messages.append(Rewound(place + 1, at=self.at))
            self._reply_index = -1
            self.notes.count("Abandoned branches, kept in the log and rewound out of the view")

    def skip(self, name: str, fields: Fields, bookkeeping: Collection[str] = ()) -> None:
        """Pass over a record of the type `name`. If it has text and is not known to be `bookkeeping`, say where."""
        if name not in bookkeeping and holds_text("", fields):
            self.notes.point("Records with text that is no part of a message, skipped", name, self.record)
        else:
            self.skip_bookkeeping()

    def skip_bookkeeping(self) -> None:
        """Pass over a record that holds nothing that was said."""
        self.notes.count("Bookkeeping lines, skipped")

    def report_unread(self, fields: Fields, known: Collection[str], fate: str = "skipped") -> None:
        """Tell the user of any text in `fields` that is under a key other than the `known` ones."""
        for key in fields:
            if key not in known and holds_text(key, fields[key]):
                self.notes.point(f"Text under other keys, {fate}", key, self.record)

    def finish(self) -> Transcript:
        """The transcript, with each result named after its tool."""
        messages = [
            replace(message, parts=tuple(self._parts[index])) if index in self._parts else message
            for index, message in enumerate(self.messages)
        ]
        self._pair(messages)
        return Transcript(self.format, messages, self.notes.lines(), self._summaries)

    def _pair(self, messages: list[Message | Rewound]) -> None:
        """Give each result its tool's name, and count what the import will have to mend."""
        waiting: dict[str, list[str]] = {}
        seen: set[str] = set()
        unanswered = 0
        for index, message in enumerate(messages):
            if isinstance(message, AssistantMessage):
                waiting = {}
                for call in reversed(message.calls):
                    if not call.id or call.id in seen:
                        self.notes.count("Calls with a reused or empty id, paired by position")
                    seen.add(call.id)
                    waiting.setdefault(call.id, []).append(call.name)
                    unanswered += 1
            elif isinstance(message, ToolResult):
                if names := waiting.get(message.call_id):
                    messages[index] = replace(message, name=names.pop())
                    unanswered -= 1
                else:
                    self.notes.count("Results that answer no call, kept as notices")
        self.notes.count("Calls with no result, closed with an error", unanswered)
