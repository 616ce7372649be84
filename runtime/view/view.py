"""What the model sees: a function of the log, kept up to date one event at a time.

A view starts from one checkpoint, or from none. It is given the events that the checkpoint carries, and then all that
follow its boundary, less those that a rewind took back. A later fold or rewind makes a new view in the same way, so a
session that has just folded and one that has just been opened cannot differ.

Most events only add a message at the end. The others are *resets*: they change something earlier in the request, which
makes the provider's prompt cache, its signed thinking and its last report of usage worthless.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from foldline.runtime.log.checkpoint import HistoryCompactCheckpoint
from foldline.runtime.log.content import Opaque, ReplyPart, Text, Thinking, ToolCall, ToolSpec
from foldline.runtime.log.events import (
    AgentConfigured,
    AssistantMessage,
    CheckpointRecorded,
    DamagedCheckpoint,
    Event,
    LimitLearned,
    Message,
    Redacted,
    ResultsPruned,
    Rewound,
    ThinkingDropped,
    ToolResult,
    UserMessage,
    Withheld,
)
from foldline.runtime.log.normalize import is_blank
from foldline.runtime.log.state import State
from foldline.runtime.provider import Request
from foldline.runtime.sizing.size import TEMPLATE_TOKENS, Size, Total, calibrate, size_of, size_of_setup

from . import render

_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}").fullmatch  # The call ids that every provider takes.
_MOST_BYTES_PER_TOKEN = 6  # A report of fewer tokens than this allows cannot be about the whole request.
_OBJECT_BYTES = 450  # What Python's objects take around the text of one message.
_STUB_ABOVE = 16_000  # Characters. A pruned result this long is not read again when its session is opened.


class Anchor(Struct, frozen=True, gc=False):
    """The provider reported `tokens` for the first `count` messages, which had this `text_bytes` and `guess`."""

    tokens: int
    count: int
    text_bytes: int
    guess: int


class View:
    """`messages` are in the order in which they are shown, and each has its size at the same place in `sizes`.

    With `keep_call_ids`, calls are shown with the ids that they were logged with, even if those recur.
    """

    def __init__(
        self,
        checkpoint: HistoryCompactCheckpoint | None = None,
        events: Iterable[Event] = (),
        *,
        keep_call_ids: bool = False,
    ) -> None:
        self.checkpoint = checkpoint
        self.state = State()
        self.head = 0  # The latest event.
        self.reset_at = 0  # The latest reset.
        self.folded_at = 0  # The latest fold or prune.
        self.rewritten_at = 0  # The latest fold, prune, rewind or redaction. A fold planned before it is out of date.
        self.anchor: Anchor | None = None
        self.overstates = False  # The provider has reported more tokens than it was sent bytes.
        self.messages: list[Message] = []
        self.sizes: list[Size] = []
        self.instructions = ""
        self.tools: tuple[ToolSpec, ...] = ()
        self._keep_call_ids = keep_call_ids
        self._shows_thinking = False
        self._sizes_by_seq: dict[int, Size] = {}  # Of the messages that may have to survive a fold.
        self._call_ids: set[str] = set()
        self._shown_calls: list[ToolCall] = []  # Those of the latest reply.
        self._call_places: dict[str, int] = {}  # Their places, by the ids that they are shown with.
        self._stubs: dict[int, ToolResult] = {}  # The markers of long results that have not been pruned yet.
        self._withheld: dict[int, Message] = {}  # What stood in the place of each marker of withheld content.
        self._totals: dict[str, Total] = {}  # Those that have been asked for, for as long as they hold.
        self._reset(0, [render.show_checkpoint(checkpoint)] if checkpoint else [])
        for event in events:
            self.apply(event)

    @property
    def origin(self) -> str:
        """The name of the provider that the view is for."""
        return self.state.agent.provider if self.state.agent else ""

    def request(self, max_output_tokens: int | None = None) -> Request:
        native = self.checkpoint.native if self.checkpoint else None
        return Request(self.messages.copy(), self.instructions, self.tools, max_output_tokens, native, self._memo)

    def tools_with_recall(self, own: tuple[ToolSpec, ...]) -> tuple[ToolSpec, ...]:
        return own if self.state.learned.refuses_tools else (*own, *render.RECALL_TOOLS)

    def apply(self, event: Event) -> None:
        """Take in the next event. After a checkpoint or a rewind, the view must have been built for it."""
        self.head = event.seq
        # Opening a session runs this for each of its messages, and a `match` would take as long as adding one does.
        if isinstance(event, AssistantMessage):
            self._add_reply(event)
        elif isinstance(event, ToolResult):
            self._add_result(event)
        elif isinstance(event, UserMessage):
            self._add_user_message(event)
            return  # It knows which of the totals still hold.
        else:
            self._apply_record(event)
        if self._totals:
            self._totals = {}

    def _apply_record(self, event: Event) -> None:
        """Take in an event that is not a message."""
        state = self.state
        match event:
            case AgentConfigured() | LimitLearned() | Withheld():
                origin, withheld = self.origin, state.withheld
                state.apply(event)
                if state.withheld is not withheld:
                    self._reset(event.seq, self._after_withholding(state.withheld))
                elif (origin, self.instructions, self.tools) != (self.origin, *self._setup()):
                    self._reset(event.seq, self.messages)
            case ResultsPruned():
                self._stubs = {seq: stub for seq, stub in self._stubs.items() if seq > event.through}
                self._fold(event.seq, self.after_pruning(event.through, event.arguments))
            case CheckpointRecorded():
                state.apply(event)
                self._fold(event.seq, self.messages)
            case Rewound():
                state.apply(event)
                self.rewritten_at = event.seq
            case Redacted():
                self.rewritten_at = event.seq
                self._reset(event.seq, self.messages)
            case ThinkingDropped() | DamagedCheckpoint():
                self._reset(event.seq, self.messages)
            case _:
                state.apply(event)

    # Sizes

    def bound(self) -> int:
        """At least `tokens()`, short of a wildly wrong report of usage. It costs nothing."""
        anchor = self.anchor
        if anchor and anchor.text_bytes // _MOST_BYTES_PER_TOKEN <= anchor.tokens and not self.overstates:
            return anchor.tokens + self.total.bound - anchor.text_bytes - anchor.guess
        return self.total.bound

    def tokens(self) -> int:
        """The next request's size, by the provider's last report if there is a sound one."""
        estimate = self.total.tokens()
        if not self.anchor:
            return estimate
        added = sum([size.tokens() for size in self.sizes[self.anchor.count :]])
        return calibrate(estimate, self.anchor.tokens, estimate - added)

    def memory(self) -> int:
        """About how many bytes the view takes, with the request that its provider keeps encoded."""
        return 2 * self.total.bytes + self.total.wide_bytes + _OBJECT_BYTES * len(self.messages)

    def lasting_size(self) -> Total:
        """Of the messages in `State.lasting`."""
        if "lasting" not in self._totals:
            self._totals["lasting"] = self._total_of(self.state.lasting())
        return self._totals["lasting"]

    def standing_size(self) -> Total:
        """Of the messages in `State.standing`."""
        if "standing" not in self._totals:
            self._totals["standing"] = self._total_of(self.state.standing())
        return self._totals["standing"]

    def kept_size(self) -> Total:
        """Of the calls in `State.kept`, with their results."""
        total = self._total_of(kept.result for kept in self.state.kept.values())
        for kept in self.state.kept.values():
            total.add(size_of(AssistantMessage((kept.call,))))
        return total

    def _total_of(self, seqs: Iterable[int]) -> Total:
        return Total(self._sizes_by_seq[seq] for seq in seqs if seq in self._sizes_by_seq)

    # Resets

    def after_pruning(self, through: int, arguments: bool = True) -> list[Message]:
        """The messages as a prune up to the event `through` would leave them. Unchanged ones are the same objects."""
        kept = self.state.kept.values()
        spared = self.state.standing().union(each.result for each in kept)
        spared_calls = {(each.reply, each.call.name) for each in kept}

        def pruned(message: Message) -> Message:
            if message.seq > through or message.seq in spared:
                return message
            if not isinstance(message, AssistantMessage):
                return render.pruned(message)
            return render.pruned_reply(message, spared_calls) if arguments else message

        return [pruned(message) for message in self.messages]

    def stubs(self, through: int) -> tuple[ToolResult, ...]:
        """The markers of the longest results that a prune up to `through` would replace."""
        spared = {*self._withheld, *(kept.result for kept in self.state.kept.values())}
        return tuple(stub for seq, stub in self._stubs.items() if seq <= through and seq not in spared)

    def _after_withholding(self, withheld: Withheld) -> list[Message]:
        whole = [self._withheld.get(message.seq, message) for message in self.messages]
        media, altogether = set(withheld.media), set(withheld.messages)
        self._withheld = {
            message.seq: message for message in whole if message.seq in media or message.seq in altogether
        }
        return [
            render.withheld(message, altogether=message.seq in altogether) if message.seq in self._withheld else message
            for message in whole
        ]

    def _setup(self) -> tuple[str, tuple[ToolSpec, ...]]:
        agent, system = self.state.agent, self.state.system
        instructions, tools = (agent.instructions, agent.tools) if agent else ("", ())
        if tools or self.checkpoint or self.folded_at:
            tools = self.tools_with_recall(tools)
        return instructions or (system[0].text if system else ""), tools

    def _fold(self, seq: int, messages: Sequence[Message]) -> None:
        self.folded_at = self.rewritten_at = seq
        self.overstates = False  # The reports so far were of requests that showed more.
        self._reset(seq, messages)

    def _reset(self, seq: int, messages: Sequence[Message]) -> None:
        self.reset_at, self.anchor = seq, None
        self.instructions, self.tools = self._setup()
        self.setup_size = size_of_setup(self.instructions, self.tools)
        self.total = Total([self.setup_size])
        self._memo: dict[str, Any] = {}
        self._totals = {}
        if self.checkpoint and (native := self.checkpoint.native):
            self.total.add(Size.of((), native.tokens, len(native.data)))
        if messages is self.messages and not self._shows_thinking:
            self.total.extend(self.sizes)
        else:
            self._show(messages)

    def _show(self, messages: Sequence[Message]) -> None:
        """Show these messages, without their thinking, in place of the present ones. No text is counted twice."""
        known = {id(message): size for message, size in zip(self.messages, self.sizes, strict=True)}
        self.messages, self.sizes, self._sizes_by_seq, self._shows_thinking = [], [], {}, False
        for message in messages:
            if isinstance(message, AssistantMessage):
                message = _without_thinking(message)
            if message.parts:
                self._insert(len(self.messages), message, known.get(id(message)))

    # New messages

    def _insert(self, index: int, message: Message, size: Size | None = None) -> Size:
        if size is None:
            size = size_of(message)
        self.messages.insert(index, message)
        self.sizes.insert(index, size)
        self.total.add(size)
        if isinstance(message, UserMessage) or (isinstance(message, ToolResult) and message.keep):
            self._sizes_by_seq[message.seq] = size
        return size

    def _add_user_message(self, message: UserMessage) -> None:
        state = self.state
        state.add_user_message(message)
        if state.system and message is state.system[0]:
            self._reset(message.seq, self.messages)  # It is shown as the instructions.
            return
        size = self._insert(len(self.messages), render.show_user(message))
        if message.kind in ("pin", "steer"):
            for total in self._totals.values():
                total.add(size)
        elif self._totals:
            self._totals = {}

    def _add_reply(self, reply: AssistantMessage) -> None:
        # What was logged while the reply streamed goes after it, because the reply did not see it.
        index = len(self.messages)
        while reply.asked_at and index and self.messages[index - 1].seq > reply.asked_at:
            index -= 1
        since_reset = reply.asked_at >= self.reset_at and reply.asked_at > 0
        if since_reset and reply.usage.input_tokens:
            self._take_report(reply.usage.input_tokens, index)

        parts: list[ReplyPart] = []
        calls = self._shown_calls = []
        places = self._call_places = {}
        says_something = reply.finish == "pause"
        for part in reply.parts:
            if isinstance(part, Text):
                if is_blank(part):
                    continue
                says_something = True
            elif isinstance(part, ToolCall):
                part = render.show_call(part, self._id_to_show(part.id, reply.seq, len(calls)))
                places[part.id] = len(calls)
                calls.append(part)
                says_something = True
            # A loop that is not Foldline's has no provider's name, and gets back whatever it logged.
            elif since_reset and self.origin in (part.origin, ""):
                self._shows_thinking = True
            else:
                continue
            parts.append(part)
        if parts and says_something:
            if not index:
                self._insert(0, render.OPENING)
            shown = tuple(parts)
            self._insert(index or 1, reply if shown == reply.parts else replace(reply, parts=shown))
        self.state.add_reply(reply)

    def _take_report(self, tokens: int, count: int) -> None:
        text_bytes, guess = self.total.text_bytes, self.total.guess
        for later in self.sizes[count:]:
            text_bytes -= later.text_bytes
            guess -= later.guess
        self.anchor = Anchor(tokens, count, text_bytes, guess)
        self.overstates |= tokens > text_bytes + guess + TEMPLATE_TOKENS

    def _id_to_show(self, call_id: str, seq: int, place: int) -> str:
        if self._keep_call_ids:
            return call_id
        while call_id in self._call_ids or not _PORTABLE_ID(call_id):
            call_id, place = f"call_{seq}_{place}", place + 1
        self._call_ids.add(call_id)
        return call_id

    def _add_result(self, result: ToolResult) -> None:
        if not (answered := self.state.calls.get(result.call_id)):
            return
        self.state.add_result(result)
        # Results stand right after their reply, in the order of its calls, whatever order they came in.
        index = len(self.messages)
        while not isinstance(before := self.messages[index - 1], AssistantMessage):
            if isinstance(before, ToolResult) and self._call_places[before.call_id] < answered.index:
                break
            index -= 1
        call, shown = self._shown_calls[answered.index], render.show_result(result)
        if shown.call_id != call.id or shown.name != call.name:
            shown = replace(shown, call_id=call.id, name=call.name)
        size = self._insert(index, shown)
        if (result.clip or size.bytes > _STUB_ABOVE) and render.pruned(shown) is not shown:
            self._stubs[result.seq] = render.result_marker(result)


def _without_thinking(reply: AssistantMessage) -> AssistantMessage:
    parts = tuple([part for part in reply.parts if not isinstance(part, Thinking | Opaque)])
    return reply if len(parts) == len(reply.parts) else replace(reply, parts=parts)
