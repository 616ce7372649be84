"""What holds in a session after some event, apart from what the model is shown."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from .content import NO_USAGE, ToolCall
from .events import (
    NOTHING_LEARNED,
    NOTHING_WITHHELD,
    AgentConfigured,
    ApprovalAnswered,
    ApprovalRequested,
    ApprovedCallStarted,
    AssistantMessage,
    CallsQueued,
    CheckpointRecorded,
    Event,
    HandedOff,
    LimitLearned,
    QueuedCallStarted,
    ResultRequested,
    Rewound,
    SessionCreated,
    Status,
    ToolResult,
    TurnEnded,
    TurnStarted,
    UsageRecorded,
    UserMessage,
    Withheld,
)


class OpenCall(Struct, gc=False):
    """A call of the latest reply that has no result yet. `index` is its place among that reply's calls."""

    call: ToolCall
    index: int
    queued: bool = False
    started: bool = False
    approval: ApprovalRequested | None = None
    answer: ApprovalAnswered | None = None
    result_request: ResultRequested | None = None

    @property
    def may_have_run(self) -> bool:
        """A call runs as soon as its reply is logged, unless it was told to wait. Then its start is logged too."""
        return self.started or self.result_request is not None or not (self.queued or self.approval)

    @property
    def awaits_approval(self) -> bool:
        return self.approval is not None and self.answer is None

    @property
    def is_waiting(self) -> bool:
        """For an approval, or for an external result."""
        return self.awaits_approval or self.result_request is not None


class KeptCall(Struct, frozen=True, gc=False):
    """The newest call of a `keep_latest` tool, with the `seq` of its reply and of its result."""

    call: ToolCall
    reply: int
    result: int


class State:
    """Give `apply` each event in turn. A message can also go straight to the `add_` method for its kind."""

    def __init__(self) -> None:
        self._created: SessionCreated | None = None
        self.agent: AgentConfigured | None = None
        self._configured_at: list[int] = []
        self.handed_off: HandedOff | None = None
        self.learned = NOTHING_LEARNED
        self.withheld = NOTHING_WITHHELD
        self.system: list[UserMessage] = []  # The system messages that an imported history began with.
        self.pins: dict[int, UserMessage] = {}
        self.kept: dict[str, KeptCall] = {}  # By the tool's name.
        self.started: TurnStarted | None = None
        self.ended: TurnEnded | None = None
        self.asked: list[UserMessage] = []  # The request and steering of the latest turn, until it completes.
        self.unheard: list[UserMessage] = []  # Steering that no reply has followed yet.
        self.calls: dict[str, OpenCall] = {}
        self.replied = 0  # The latest reply's `seq`.
        self.accepted = 0  # The last event of the latest request that the provider answered.
        self.failed_at = 0  # The end of the latest turn that failed.
        self.usage = NO_USAGE

    @property
    def status(self) -> Status | None:
        """Of the latest turn. `running` only means that no end is logged: its process may have died."""
        return self.ended.status if self.ended else "running" if self.started else None

    @property
    def turn_id(self) -> str:
        return self.started.turn_id if self.started else ""

    def lasting(self) -> set[int]:
        """The user's messages that survive every fold word for word, and a new turn too."""
        return {*self.pins, *(message.seq for message in (*self.system[1:], *self.unheard))}

    def standing(self) -> set[int]:
        """The user's messages that survive a fold now: the lasting ones, and those of the current turn."""
        return self.lasting().union(message.seq for message in self.asked)

    def carried(self, boundary: int, *, with_kept_calls: bool = True) -> tuple[int, ...]:
        """The events up to `boundary` that a session needs in order to open from a checkpoint there."""
        turn = () if self.status == "completed" else (self.started, self.ended)
        facts = (self._created, self.learned, self.withheld, self.handed_off, *self.system, *turn)
        needed = self.standing().union(event.seq for event in facts if event)
        needed.add(max((seq for seq in self._configured_at if seq <= boundary), default=0))  # The tail began under it.
        if with_kept_calls:
            needed.update(seq for kept in self.kept.values() for seq in (kept.reply, kept.result))
        return tuple(sorted(seq for seq in needed if 0 < seq <= boundary))

    def apply(self, event: Event) -> None:
        match event:
            case UserMessage():
                self.add_user_message(event)
            case AssistantMessage():
                self.add_reply(event)
            case ToolResult():
                self.add_result(event)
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
                elif event.status == "failed":
                    self.failed_at = event.seq
            case AgentConfigured():
                was = self.agent
                if was and (was.provider, was.context_window) != (event.provider, event.context_window):
                    self.learned, self.withheld = NOTHING_LEARNED, NOTHING_WITHHELD
                self.agent = event
                self._configured_at.append(event.seq)
            case SessionCreated():
                self._created = event
            case HandedOff():
                self.handed_off = event
            case LimitLearned():
                self.learned = event
            case Withheld():
                self.withheld = event
            case CallsQueued():
                for call_id in self.calls.keys() & event.call_ids:
                    self.calls[call_id].queued = True
            case ApprovalRequested() if event.call_id in self.calls:
                self.calls[event.call_id].approval = event
            case ApprovalAnswered() if event.call_id in self.calls:
                self.calls[event.call_id].answer = event
            case ApprovedCallStarted() | QueuedCallStarted() if event.call_id in self.calls:
                self.calls[event.call_id].started = True
            case ResultRequested() if event.call_id in self.calls:
                self.calls[event.call_id].result_request = event
            case UsageRecorded():
                self.usage += event.usage
            case CheckpointRecorded() | Rewound():
                self.usage = event.session_usage

    def add_reply(self, reply: AssistantMessage) -> None:
        self.calls = {}
        index = 0
        for part in reply.parts:
            if isinstance(part, ToolCall):
                self.calls[part.id] = OpenCall(part, index)
                index += 1
        self.replied = reply.seq
        self.accepted = reply.asked_at or self.accepted
        if reply.usage is not NO_USAGE:
            self.usage += reply.usage
        if self.unheard and reply.finish != "interrupted":
            self.unheard = [steer for steer in self.unheard if steer.seq > (reply.asked_at or reply.seq)]

    def add_result(self, result: ToolResult) -> None:
        answered = self.calls.pop(result.call_id, None)
        if answered and result.keep:
            self.kept[answered.call.name] = KeptCall(answered.call, self.replied, result.seq)

    def add_user_message(self, message: UserMessage) -> None:
        match message.kind:
            case "request" | "context" | "steer":
                if message.turn_id and (message.turn_id != self.turn_id or self.status != "completed"):
                    if message.kind == "request" and self.asked and self.asked[-1].turn_id != message.turn_id:
                        self.asked = []  # A loop that is not Foldline's logs no start: a new request is its new turn.
                    self.asked.append(message)
                if message.kind == "steer":
                    self.unheard.append(message)
            case "pin":
                self.pins[message.seq] = message
            case "unpin":
                self.pins.pop(message.pin_id, None)
            case "system" if message.seq == bool(self._created) + len(self.system) + 1:
                self.system.append(message)


def as_carried(events: Sequence[Event]) -> list[Event]:
    """The events that a checkpoint carries, with each reply cut down to the calls whose results are among them."""
    carried: list[Event] = []
    answered: set[str] = set()
    for event in reversed(events):
        if isinstance(event, ToolResult):
            answered.add(event.call_id)
        elif isinstance(event, AssistantMessage) and event.calls:
            event = replace(event, parts=tuple(call for call in event.calls if call.id in answered))
            answered = set()
        carried.append(event)
    return carried[::-1]
