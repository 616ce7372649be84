"""What the model sees: a function of the log, kept up to date one event at a time.

A view starts from one checkpoint, or from none, and is given the events that the checkpoint carries and then all
that follow its boundary. A later fold makes a new view in the same way, so a session that has just folded and one
that has just been opened cannot differ.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from foldline.runtime.log.checkpoint import HistoryCompactCheckpoint
from foldline.runtime.log.content import Opaque, ReplyPart, Thinking, ToolCall, ToolSpec
from foldline.runtime.log.events import (
    AgentConfigured,
    AssistantMessage,
    CheckpointRecorded,
    Event,
    LimitLearned,
    Message,
    ResultsPruned,
    ThinkingDropped,
    ToolResult,
    UserMessage,
)
from foldline.runtime.log.state import State
from foldline.runtime.provider import Request
from foldline.runtime.sizing.size import Size, calibrate, size_of, size_of_setup

from . import render as display

_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}").fullmatch
_TEMPLATE_TOKENS = 600  # What a server may add to any request, such as its own account of how to call tools.


class Anchor(Struct, frozen=True, gc=False):
    """The provider reported `tokens` for the first `count` messages, whose text had `text_bytes`."""

    tokens: int
    count: int
    text_bytes: int
    guess: int


class View:
    def __init__(self, checkpoint: HistoryCompactCheckpoint | None = None, events: Iterable[Event] = ()) -> None:
        self.checkpoint = checkpoint
        self.state = State()
        self.head = 0
        self.folded_at = 0  # The latest fold or prune.
        self.reset_at = 0
        self.anchor: Anchor | None = None
        self.overstates = False  # The provider has reported more tokens than it was sent bytes.
        self.messages: list[Message] = []
        self.sizes: list[Size] = []
        self.instructions = ""
        self.tools: tuple[ToolSpec, ...] = ()
        self._ids: set[str] = set()
        self._batch: dict[str, int] = {}  # The latest reply's calls, by the ids that they are shown with.
        self._shown_calls: list[ToolCall] = []
        self._reset(0, [display.show_checkpoint(checkpoint)] if checkpoint else [])
        for event in events:
            self.apply(event)

    @property
    def origin(self) -> str:
        return self.state.agent.provider if self.state.agent else ""

    def request(self, max_output_tokens: int | None = None) -> Request:
        native = self.checkpoint.native if self.checkpoint else None
        return Request(self.messages.copy(), self.instructions, self.tools, max_output_tokens, native, self._memo)

    def apply(self, event: Event) -> None:
        state = self.state
        match event:
            case ToolResult():
                self._add_result(event)
                state.apply(event)
            case AssistantMessage():
                self._add_reply(event)
                state.apply(event)
            case UserMessage():
                state.apply(event)
                if event is state.system:
                    self._reset(event.seq, self.messages)
                else:
                    self._insert(len(self.messages), display.show_user(event))
            case AgentConfigured() | LimitLearned():
                origin = self.origin
                state.apply(event)
                if (origin, self.instructions, self.tools) != (self.origin, *self._setup()):
                    self._reset(event.seq, self.messages)
            case ResultsPruned():
                self.folded_at = event.seq
                self._reset(event.seq, self.after_pruning(event.through))
            case CheckpointRecorded():
                state.apply(event)
                self.folded_at = event.seq
                self._reset(event.seq, self.messages)
            case ThinkingDropped():
                self._reset(event.seq, self.messages)
            case _:
                state.apply(event)
        self.head = event.seq

    def after_pruning(self, through: int) -> list[Message]:
        standing = self.state.standing()
        return [m if m.seq > through or m.seq in standing else display.pruned(m) for m in self.messages]

    def tools_with_recall(self, own: tuple[ToolSpec, ...]) -> tuple[ToolSpec, ...]:
        return own if self.state.learned.refuses_tools else (*own, *display.RECALL_TOOLS)

    def _setup(self) -> tuple[str, tuple[ToolSpec, ...]]:
        agent, system = self.state.agent, self.state.system
        instructions, tools = (agent.instructions, agent.tools) if agent else ("", ())
        if tools or self.checkpoint or self.folded_at:
            tools = self.tools_with_recall(tools)
        return instructions or (system.text if system else ""), tools

    def _reset(self, seq: int, messages: Sequence[Message]) -> None:
        """What precedes the messages has changed, so thinking, reported usage and encoded history no longer hold."""
        known = {id(message): size for message, size in zip(self.messages, self.sizes, strict=True)}
        self.reset_at, self.anchor = seq, None
        self.instructions, self.tools = self._setup()
        self._memo: dict[str, Any] = {}
        self.messages, self.sizes = [], []
        self._user_sizes: dict[int, Size] = {}
        self.text_bytes = self.guess = self.bytes = self._text_tokens = 0
        self._uncounted: list[Size] = []
        self.setup = size_of_setup(self.instructions, self.tools)
        self._tally(self.setup)
        if self.checkpoint and (native := self.checkpoint.native):
            self._tally(Size.of((), native.tokens, len(native.data)))
        for message in messages:
            if isinstance(message, AssistantMessage) and any(isinstance(p, Thinking | Opaque) for p in message.parts):
                message = replace(
                    message, parts=tuple(p for p in message.parts if not isinstance(p, Thinking | Opaque))
                )
            if message.parts:
                self._insert(len(self.messages), message, known.get(id(message)))

    def _insert(self, index: int, message: Message, size: Size | None = None) -> None:
        size = size or size_of(message)
        self.messages.insert(index, message)
        self.sizes.insert(index, size)
        if isinstance(message, UserMessage):
            self._user_sizes[message.seq] = size
        self._tally(size)

    def _tally(self, size: Size) -> None:
        self.text_bytes += size.text_bytes
        self.guess += size.guess
        self.bytes += size.bytes
        self._uncounted.append(size)

    def _add_reply(self, reply: AssistantMessage) -> None:
        # What was logged while the reply streamed goes after it, because the reply did not see it.
        index = len(self.messages)
        while reply.asked_at and index and self.messages[index - 1].seq > reply.asked_at:
            index -= 1
        current = reply.asked_at >= self.reset_at and reply.asked_at > 0
        if current and (tokens := reply.usage.input_tokens):
            later = self.sizes[index:]
            text_bytes = self.text_bytes - sum([size.text_bytes for size in later])
            self.anchor = Anchor(tokens, index, text_bytes, self.guess - sum([size.guess for size in later]))
            self.overstates |= tokens > text_bytes + self.anchor.guess + _TEMPLATE_TOKENS

        parts: list[ReplyPart] = []
        calls: list[ToolCall] = []
        says_something = reply.finish == "pause"
        for part in reply.parts:
            if isinstance(part, Thinking | Opaque):
                if current and part.origin == self.origin:
                    parts.append(part)
            elif not display.is_blank(part):
                if isinstance(part, ToolCall):
                    calls.append(part := display.show_call(part, self._distinct(part.id, reply.seq, len(calls))))
                parts.append(part)
                says_something = True
        self._shown_calls = calls
        self._batch = {call.id: place for place, call in enumerate(calls)}
        if parts and says_something:
            if not index:
                self._insert(0, display.OPENING)
            self._insert(index or 1, replace(reply, parts=tuple(parts)))

    def _distinct(self, call_id: str, seq: int, place: int) -> str:
        while call_id in self._ids or not _PORTABLE_ID(call_id):
            call_id, place = f"call_{seq}_{place}", place + 1
        self._ids.add(call_id)
        return call_id

    def _add_result(self, result: ToolResult) -> None:
        if not (answered := self.state.calls.get(result.call_id)):
            return
        # Results stand right after their reply, in the order of its calls, whatever order they came in.
        index = len(self.messages)
        while not isinstance(before := self.messages[index - 1], AssistantMessage):
            if isinstance(before, ToolResult) and self._batch[before.call_id] < answered.index:
                break
            index -= 1
        call, shown = self._shown_calls[answered.index], display.show_result(result)
        if (shown.call_id, shown.name) != (call.id, call.name):
            shown = replace(shown, call_id=call.id, name=call.name)
        self._insert(index, shown)

    def bound(self) -> int:
        """At least `tokens()`, short of a wildly wrong report of usage. It costs nothing."""
        bound = self.text_bytes + self.guess
        if (anchor := self.anchor) and anchor.text_bytes // 6 <= anchor.tokens and not self.overstates:
            return anchor.tokens + bound - anchor.text_bytes - anchor.guess
        return bound

    def uncounted(self) -> list[Size]:
        """What the methods below would have to tokenize. A caller can have that done in a thread first."""
        return [size for size in self._uncounted if not size.counted]

    def text_tokens(self) -> int:
        self._text_tokens += sum([size.text_tokens() for size in self._uncounted])
        self._uncounted.clear()
        return self._text_tokens

    def estimate(self) -> int:
        """The next request's size, by the local tokenizer alone."""
        return self.text_tokens() + self.guess

    def tokens(self) -> int:
        """The next request's size, by the provider's last report if there is a sound one."""
        estimate = self.estimate()
        if not self.anchor:
            return estimate
        added = sum([size.tokens() for size in self.sizes[self.anchor.count :]])
        return calibrate(estimate, self.anchor.tokens, estimate - added)

    def floor(self) -> list[Size]:
        """What no fold can remove."""
        return [self.setup, *self.standing_sizes()]

    def standing_sizes(self) -> list[Size]:
        return [self._user_sizes[seq] for seq in self.state.standing() if seq in self._user_sizes]
