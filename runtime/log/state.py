"""What holds in a session after some event, apart from what the model is shown."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from .content import NO_USAGE, ToolCall
from .events import (
    NOTHING_LEARNED,
    AgentConfigured,
    ApprovalAnswered,
    ApprovalRequested,
    ApprovedCallStarted,
    AssistantMessage,
    CheckpointRecorded,
    Event,
    LimitLearned,
    Status,
    ToolResult,
    TurnEnded,
    TurnStarted,
    UsageRecorded,
    UserMessage,
)


class OpenCall(Struct, gc=False):
    """A call of the latest reply that has no result yet."""

    call: ToolCall
    index: int
    approval_id: str = ""
    answer: ApprovalAnswered | None = None
    started: bool = False

    @property
    def may_have_run(self) -> bool:
        return self.started or not self.approval_id

    @property
    def pending(self) -> bool:
        return bool(self.approval_id) and self.answer is None


class State:
    def __init__(self) -> None:
        self.agent: AgentConfigured | None = None
        self._configured: list[int] = []
        self.learned = NOTHING_LEARNED
        self.system: UserMessage | None = None  # What an imported history began with.
        self.pins: dict[int, UserMessage] = {}
        self.started: TurnStarted | None = None
        self.ended: TurnEnded | None = None
        self.asked: list[UserMessage] = []  # The request and steering of the latest turn, until it completes.
        self.unheard: list[UserMessage] = []  # Steering that no reply has followed yet.
        self.calls: dict[str, OpenCall] = {}
        self.replied = 0  # The latest reply's `seq`.
        self.usage = NO_USAGE

    @property
    def status(self) -> Status | None:
        """Of the latest turn. `running` only means that no end is logged: its process may have died."""
        return self.ended.status if self.ended else "running" if self.started else None

    @property
    def turn_id(self) -> str:
        return self.started.turn_id if self.started else ""

    def standing(self) -> dict[int, UserMessage]:
        """The messages that survive a fold verbatim."""
        return self.pins | {message.seq: message for message in (*self.asked, *self.unheard)}

    def lasting(self) -> list[UserMessage]:
        """Those of them that a new turn would keep."""
        return [*self.pins.values(), *self.unheard]

    def carried(self, boundary: int) -> tuple[int, ...]:
        """The events up to `boundary` that a session needs in order to open from there."""
        turn = () if self.status == "completed" else (self.started, self.ended)
        needed = {event.seq for event in (self.learned, self.system, *turn) if event}
        needed.add(max((seq for seq in self._configured if seq <= boundary), default=0))  # The tail began under it.
        return tuple(sorted(seq for seq in needed | self.standing().keys() if 0 < seq <= boundary))

    def apply(self, event: Event) -> None:
        match event:
            case UserMessage():
                self._hear(event)
            case AssistantMessage():
                self.calls = {call.id: OpenCall(call, index) for index, call in enumerate(event.calls)}
                self.replied = event.seq
                self.usage += event.usage
                if self.unheard and event.finish != "interrupted":
                    self.unheard = [steer for steer in self.unheard if steer.seq > (event.asked_at or event.seq)]
            case ToolResult():
                self.calls.pop(event.call_id, None)
            case TurnStarted():
                # What is carried over a fold can come before the start of the resumed turn that it belongs to.
                own = {message.seq: message for message in self.asked if message.turn_id == event.turn_id}
                waiting = {steer.seq: replace(steer, turn_id=event.turn_id) for steer in self.unheard}
                self.asked = [*(waiting | own).values()]
                self.started, self.ended = event, None
            case TurnEnded() if event.turn_id == self.turn_id:
                self.ended = event
                if event.status == "completed":
                    self.asked = []
            case AgentConfigured():
                was = self.agent
                if was and (was.provider, was.context_window) != (event.provider, event.context_window):
                    self.learned = NOTHING_LEARNED
                self.agent = event
                self._configured.append(event.seq)
            case LimitLearned():
                self.learned = event
            case ApprovalRequested() if event.call_id in self.calls:
                self.calls[event.call_id].approval_id = event.approval_id
            case ApprovalAnswered() if event.call_id in self.calls:
                self.calls[event.call_id].answer = event
            case ApprovedCallStarted() if event.call_id in self.calls:
                self.calls[event.call_id].started = True
            case UsageRecorded():
                self.usage += event.usage
            case CheckpointRecorded():
                self.usage = event.session_usage

    def _hear(self, message: UserMessage) -> None:
        match message.kind:
            case "request" | "context" | "steer":
                if message.turn_id and (message.turn_id != self.turn_id or self.status != "completed"):
                    self.asked.append(message)
                if message.kind == "steer":
                    self.unheard.append(message)
            case "pin":
                self.pins[message.seq] = message
            case "unpin":
                self.pins.pop(message.pin_id, None)
            case "system" if message.seq == 1:
                self.system = message
