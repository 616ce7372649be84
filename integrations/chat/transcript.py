"""What a user may see of a session, and how each update changes that. It does no I/O.

Everything that reaches a client passes through here. Instructions, context, pins, notices, summaries and providers'
own state have no place in it, and so cannot leak.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from foldline.runtime import (
    ApprovalAnswered,
    ApprovalRequested,
    ApprovedCallStarted,
    AssistantMessage,
    CallsQueued,
    CheckpointRecorded,
    CompactionFailed,
    Event,
    FoldEnded,
    FoldProgress,
    FoldStarted,
    Media,
    QueuedCallStarted,
    ResultRequested,
    ResultsPruned,
    Text,
    TextDelta,
    TextReset,
    Thinking,
    ThinkingDelta,
    ToolProgress,
    ToolResult,
    TurnEnded,
    TurnStarted,
    Update,
    UserMessage,
)

from . import ids

Parts = tuple[Text | Media, ...]

_CALL_FAILED = "The call failed, or was not run."
_TURN_FAILED = "The reply failed. Try again."
_TOO_LONG = "The conversation does not fit the model's context window."
_INTERRUPTED = "The reply was interrupted, because its server stopped."


@dataclass(eq=False)
class Call:
    """A tool call. Models use their ids again, so clients are given an `id` that no other call has."""

    id: str
    logged_id: str
    name: str
    arguments: str
    is_shown: bool = False  # A call that is queued behind others is shown once it starts, or needs an answer.
    is_external: bool = False
    approval_id: str = ""
    verdict: ApprovalAnswered | None = None
    result: ToolResult | None = None
    output: Parts = ()  # As much of the result as a client may see.

    @property
    def awaits_approval(self) -> bool:
        return bool(self.approval_id) and not (self.verdict or self.result)

    @property
    def awaits_result(self) -> bool:
        return self.is_external and not self.result

    @property
    def is_denied(self) -> bool:
        return self.verdict is not None and not self.verdict.approved


@dataclass(eq=False)
class Step:
    """One reply of the model."""

    id: str
    thinking: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)


@dataclass(frozen=True)
class Steering:
    id: str
    text: str
    seq: int


@dataclass(frozen=True)
class Fold:
    id: str
    facts: dict[str, Any]


@dataclass(eq=False)
class Exchange:
    """A user's message and all that followed from it. It is a turn, unless it was imported."""

    message_id: str
    reply_id: str
    turn_id: str = ""
    request: Parts = ()
    items: list[Step | Steering | Fold] = field(default_factory=list)
    status: str = "completed"
    finish: str = "stop"  # That of its latest reply.
    error: str = ""
    steps: int = 0  # Those that are logged.
    pauses: list[int] = field(default_factory=list)  # The `seq` of each time that it ended.

    @property
    def is_waiting(self) -> bool:
        """Whether the turn has paused for an approval, or for the result of an external call."""
        return self.status.startswith("awaiting")

    @property
    def calls(self) -> list[Call]:
        return [call for item in self.items if isinstance(item, Step) for call in item.calls]


@dataclass(frozen=True)
class Words:
    """More of a step's text or thinking."""

    step: Step
    kind: Literal["text", "thinking"]
    delta: str


@dataclass(frozen=True)
class Withdrawn:
    """The step's words so far are void."""

    step: Step


@dataclass(frozen=True)
class Written:
    """The step's words are whole."""

    step: Step


@dataclass(frozen=True)
class Called:
    step: Step
    call: Call


@dataclass(frozen=True)
class Edited:
    """The call has other arguments now, because they were repaired, or edited as it was approved."""

    step: Step
    call: Call


@dataclass(frozen=True)
class Returned:
    call: Call


@dataclass(frozen=True)
class Notice:
    """Passing news, which no history has."""

    name: Literal["tool-progress", "fold-progress"]
    facts: dict[str, Any]


Change = Words | Withdrawn | Written | Called | Edited | Returned | Notice | Steering | Fold


class Transcript:
    """Is given a session's updates in order, from the start of some turn, less those that rewinds took back.

    Args:
        show_errors: Keep the text of failed calls and turns. It comes from exceptions, so by default it is replaced.
    """

    def __init__(self, *, show_errors: bool = False) -> None:
        self.exchanges: list[Exchange] = []
        self._show_errors = show_errors
        self._first_seq = 0  # Of the latest exchange.
        self._writing: Step | None = None  # The step whose reply is not logged yet.
        self._calls: dict[str, tuple[Step, Call]] = {}  # Of the latest reply, by the ids in the log.

    def replay(self, events: Sequence[Event], start: int = 0, stop: int | None = None) -> Iterator[Change]:
        """Add `events[start:stop]`. Each is added only when the changes before it have been taken."""
        for place in range(start, len(events) if stop is None else stop):
            yield from self.add(events[place], events[place + 1] if place + 1 < len(events) else None)

    def add(self, update: Update, following: Event | None = None) -> Iterator[Change]:
        """For a reply with several calls, `following` must be the next event, since that says which are queued."""
        match update:
            case TextDelta(text):
                yield from self._write("text", text)
            case ThinkingDelta(text):
                yield from self._write("thinking", text)
            case TextReset():
                yield from self._withdraw()
            case TurnStarted():
                if not (self.exchanges and self.exchanges[-1].turn_id == update.turn_id):
                    self._begin(update, update.turn_id)
                self.exchanges[-1].status, self.exchanges[-1].error = "running", ""
            case TurnEnded() if self.exchanges and self.exchanges[-1].turn_id == update.turn_id:
                yield from self._withdraw()
                self._end(update)
            case UserMessage(kind="request"):
                last = self.exchanges[-1] if self.exchanges else None
                opens_last = last is not None and last.turn_id == update.turn_id != "" and not last.steps
                exchange = last if last and opens_last else self._begin(update)
                exchange.request += update.parts
            case UserMessage(kind="steer"):
                yield self._place(Steering(ids.made_up("steering", update.seq), update.text, update.seq), update)
            case AssistantMessage():
                yield from self._reply(update, following.call_ids if isinstance(following, CallsQueued) else ())
            case CheckpointRecorded() | ResultsPruned() | CompactionFailed():
                yield self._place(Fold(ids.made_up("fold", update.seq), _fold_facts(update)), update)
            case FoldStarted() | FoldProgress() | FoldEnded():
                stage = update.stage if isinstance(update, FoldProgress) else "started"
                yield Notice("fold-progress", {"stage": "ended" if isinstance(update, FoldEnded) else stage})
            case _ if (call_id := getattr(update, "call_id", None)) in self._calls:
                yield from self._advance(*self._calls[call_id], update)

    def _begin(self, first: Event, turn_id: str = "") -> Exchange:
        message_id = ids.message_id_of(turn_id) or ids.made_up("message", first.seq)
        self.exchanges.append(Exchange(message_id, ids.made_up("reply", first.seq), turn_id))
        self._first_seq, self._writing, self._calls = first.seq, None, {}
        return self.exchanges[-1]

    def _end(self, end: TurnEnded) -> None:
        exchange = self.exchanges[-1]
        exchange.status = end.status
        exchange.pauses.append(end.seq)
        if end.status == "interrupted":
            exchange.error = _INTERRUPTED
        elif end.reason == "context_budget_exhausted":
            exchange.error = _TOO_LONG
        elif end.status == "failed":
            exchange.error = (self._show_errors and end.reason) or _TURN_FAILED

    def _place(self, item: Steering | Fold, event: Event) -> Steering | Fold:
        (self.exchanges[-1] if self.exchanges else self._begin(event)).items.append(item)
        return item

    # Words

    def _step(self) -> Step:
        if not self._writing:
            exchange = self.exchanges[-1]
            self._writing = Step(ids.made_up("step", self._first_seq, exchange.steps))
            exchange.items.append(self._writing)
        return self._writing

    def _write(self, kind: Literal["text", "thinking"], delta: str) -> Iterator[Change]:
        if delta:
            step = self._step()
            (step.text if kind == "text" else step.thinking).append(delta)
            yield Words(step, kind, delta)

    def _withdraw(self) -> Iterator[Change]:
        if step := self._writing:
            self._writing = None
            self.exchanges[-1].items.remove(step)
            yield Withdrawn(step)

    def _reply(self, reply: AssistantMessage, queued: Sequence[str]) -> Iterator[Change]:
        """The log is the authority: what was streamed is completed from it, or withdrawn if the text differs."""
        exchange = self.exchanges[-1] if self.exchanges else self._begin(reply)
        if self._writing and not reply.text.startswith("".join(self._writing.text)):
            yield from self._withdraw()
        was_streamed, step = self._writing is not None, self._step()
        thinking = "".join(part.text for part in reply.parts if isinstance(part, Thinking))
        if thinking.startswith(thought := "".join(step.thinking)):
            yield from self._write("thinking", thinking[len(thought) :])
        yield from self._write("text", reply.text[sum(map(len, step.text)) :])
        if reply.asked_at and not was_streamed:
            _put_before_unheard_steering(exchange.items, reply.asked_at)
        self._writing, exchange.finish = None, reply.finish
        exchange.steps += 1
        yield Written(step)

        for number, call in enumerate(reply.calls):
            arguments = call.arguments.strip() or "{}"
            step.calls.append(Call(ids.made_up("call", reply.seq, number), call.id, call.name, arguments))
        self._calls = {call.logged_id: (step, call) for call in step.calls}
        for shown in step.calls:
            if shown.logged_id not in queued:
                yield from _show(step, shown)

    # Calls

    def _advance(self, step: Step, call: Call, update: Update) -> Iterator[Change]:
        match update:
            case QueuedCallStarted() | ApprovedCallStarted():
                yield from _show(step, call)
            case ResultRequested():
                call.is_external = True
                yield from _edit(step, call, update.arguments)
                yield from _show(step, call)
            case ApprovalRequested():
                call.approval_id = update.approval_id
                yield from _edit(step, call, update.arguments)
                yield from _show(step, call)
            case ApprovalAnswered():
                call.verdict = update
                yield from _edit(step, call, update.arguments)
            case ToolProgress() if not call.result:
                yield Notice("tool-progress", {"toolCallId": call.id, "toolName": call.name, "message": update.message})
            case ToolResult():
                yield from _show(step, call)
                call.result, call.output = update, self._output(call, update)
                yield Returned(call)

    def _output(self, call: Call, result: ToolResult) -> Parts:
        if result.is_error and not (self._show_errors or call.is_denied or call.is_external):
            return (Text(_CALL_FAILED),)
        edits = call.verdict.arguments if call.verdict else ""
        last = result.parts[-1] if result.parts else None
        is_note = edits and len(result.parts) > 1 and isinstance(last, Text) and last.text.endswith(edits)
        return result.parts[:-1] if is_note else result.parts  # The note that arguments were edited is for the model.


def text_of(parts: Sequence[Text | Media]) -> str:
    return "\n".join(part.text for part in parts if isinstance(part, Text))


def _show(step: Step, call: Call) -> Iterator[Change]:
    if not call.is_shown:
        call.is_shown = True
        yield Called(step, call)


def _edit(step: Step, call: Call, arguments: str) -> Iterator[Change]:
    if arguments not in ("", call.arguments):
        call.arguments = arguments
        if call.is_shown:
            yield Edited(step, call)


def _put_before_unheard_steering(items: list[Step | Steering | Fold], asked_at: int) -> None:
    """Steering that came while the last item was being written is logged before it, but was said after it began."""
    place = len(items) - 1
    while place and isinstance(before := items[place - 1], Steering) and before.seq > asked_at:
        place -= 1
    items.insert(place, items.pop())


def _fold_facts(event: CheckpointRecorded | ResultsPruned | CompactionFailed) -> dict[str, Any]:
    if isinstance(event, CompactionFailed):
        return {"outcome": "failed"}
    outcome = "pruned" if isinstance(event, ResultsPruned) else "summarized"
    return {"outcome": outcome, "tokensBefore": event.tokens_before, "tokensAfter": event.tokens_after}
