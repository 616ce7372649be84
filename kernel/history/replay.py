"""Rebuilds a view or a turn from the store, reading no more of the log than it has to."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from anyio import to_thread
from msgspec import Struct, structs

from foldline.kernel.stores.base import Head
from foldline.runtime.errors import CorruptLog
from foldline.runtime.log.chain import has_media
from foldline.runtime.log.checkpoint import HistoryCompactCheckpoint
from foldline.runtime.log.content import ToolSpec, Usage
from foldline.runtime.log.events import (
    AgentConfigured,
    CheckpointRecorded,
    Event,
    Message,
    ResultsPruned,
    Rewound,
    TurnEnded,
    TurnStarted,
    UserMessage,
)
from foldline.runtime.log.rewind import is_taken_back, remaining_ranges, taken_back
from foldline.runtime.log.state import as_carried
from foldline.runtime.turn import Turn, advance
from foldline.runtime.view.render import as_text
from foldline.runtime.view.view import View

from .reader import PAGE, LogReader
from .seal import turn_label

_FOLD_EVENTS = 8  # A fold by hand is found by its end, which at most this many of its other events precede.
_SHORT_TURN = 32  # Events. Most turns are read whole with the first page of this size.


class Context(Struct, frozen=True):
    """What the model sees at some point in a session. `str()` gives it as text.

    Attributes:
        seq: The event after which this holds.
        instructions: The system prompt.
        tools: The tools that are offered, the recall tools included.
        messages: The messages, as they are shown.
        tokens: The request's size.
        context_window: The model's window, as far as the session has learned it. It is 0 before any turn.
        marks: The low, soft and high marks. They are 0 before any turn.
        checkpoint: The checkpoint that stands in for older events.
        pins: The pins that hold.
        handed_to: The name of the agent that the session has been handed to, or `""`.
    """

    seq: int
    instructions: str
    tools: tuple[ToolSpec, ...]
    messages: list[Message]
    tokens: int
    context_window: int
    marks: tuple[int, int, int]
    checkpoint: HistoryCompactCheckpoint | None
    pins: list[UserMessage]
    handed_to: str = ""

    def __str__(self) -> str:
        instructions = [f"[instructions]\n{self.instructions}"] if self.instructions else []
        return "\n\n".join([*instructions, *map(as_text, self.messages)])


async def load_view(log: LogReader, head: Head) -> View:
    """The view after `head`: its newest usable checkpoint, what that carries, and the tail."""
    if not head.count:
        return View()
    rewinds = _Rewinds(log, await log.locate_all("rewind", head.count))
    checkpoint = await _usable_checkpoint(log, head.count, rewinds)
    boundary = checkpoint.coverage.boundary if checkpoint else 0
    gone = await rewinds.taken_back(after=boundary)
    view = View(checkpoint, await _carried(log, checkpoint.carried) if checkpoint else ())
    stubs = await _stubs(log, boundary, head.count, gone)
    for first, last in remaining_ranges(boundary + 1, head.count, gone):
        async for page in log.pages(first, last, stubs):
            for _, event in page:
                view.apply(await log.with_media(event) if has_media(event) else event)
            row, _ = page[-1]
            if row.seq == head.count and row.digest != head.digest:
                raise CorruptLog(log.session_id, row.seq, "it does not match the session's head")
    return view


def latest_status(view: View) -> str:
    """The status of the session's latest turn, or `""`. No checkpoint carries a turn that has completed."""
    return view.state.status or ("completed" if view.checkpoint and view.origin else "")


def needs_new_view(view: View, event: Event) -> bool:
    """Whether `event` changes where the view starts from, so that it cannot simply be applied."""
    if isinstance(event, AgentConfigured):
        return event.provider != view.origin and view.folded_at > 0  # A native checkpoint serves only one provider.
    return isinstance(event, CheckpointRecorded | Rewound)


class _Rewinds:
    """A log's rewinds, which are at `seqs`. Each is read only once it matters, and those behind a checkpoint do not."""

    def __init__(self, log: LogReader, seqs: list[int]) -> None:
        self._log, self._unread = log, seqs
        self._newest_first: list[Event] = []

    async def taken_back(self, after: int) -> list[range]:
        """As `LogReader.taken_back`."""
        while self._unread and self._unread[-1] > after:
            self._newest_first.append(await self._log.event(self._unread.pop()))
        return taken_back(reversed(self._newest_first))


async def _usable_checkpoint(log: LogReader, last: int, rewinds: _Rewinds) -> HistoryCompactCheckpoint | None:
    before = last
    while found := await _newest(log, "checkpoint", before, rewinds):
        before = found.seq - 1
        if not isinstance(found, CheckpointRecorded):
            continue
        checkpoint = found.checkpoint
        if checkpoint.native:
            agent = await _newest(log, "agent", last, rewinds)
            if not (isinstance(agent, AgentConfigured) and checkpoint.serves(agent.provider)):
                continue
        if (await log.head_at(checkpoint.coverage.boundary)).digest.hex() == checkpoint.source_digest:
            return checkpoint
    return None


async def _newest(log: LogReader, label: str, last: int, rewinds: _Rewinds) -> Event | None:
    while found := await log.locate(label, last):
        if not is_taken_back(found[0], await rewinds.taken_back(after=found[0])):
            return await log.event(found[0])
        last = found[0] - 1
    return None


async def _carried(log: LogReader, seqs: Sequence[int]) -> list[Event]:
    events: list[Event] = []
    for _, neighbours in groupby(enumerate(seqs), key=lambda pair: pair[1] - pair[0]):
        run = [seq for _, seq in neighbours]
        events += [await log.with_media(event) for event in await log.read(run[0], run[-1])]
    return as_carried(events)


async def _stubs(log: LogReader, after: int, last: int, gone: Sequence[range]) -> dict[int, Event]:
    prunes = [
        await log.event(seq) for seq in await log.locate_all("prune", last, after) if not is_taken_back(seq, gone)
    ]
    return {stub.seq: stub for prune in prunes if isinstance(prune, ResultsPruned) for stub in prune.stubs}


async def load_context(log: LogReader, at: int | None) -> Context:
    view = await load_view(log, await log.existing_head(at))
    state, agent = view.state, view.state.agent
    windows = state.learned.context_window, state.learned.ceiling, agent.context_window if agent else 0
    return Context(
        seq=view.head,
        instructions=view.instructions,
        tools=view.tools,
        messages=view.messages,
        tokens=await to_thread.run_sync(view.tokens),
        context_window=min(filter(None, windows), default=0),
        marks=agent.marks if agent else (0, 0, 0),
        checkpoint=view.checkpoint,
        pins=list(state.pins.values()),
        handed_to=state.handed_off.agent if state.handed_off else "",
    )


async def load_usage(log: LogReader) -> Usage:
    """What the session has used. What a fork was copied with was used by its source."""
    total = (await load_view(log, await log.existing_head())).state.usage
    info = await log.store.info(log.session_id)
    inherited = (await load_view(log, await log.head_at(info.inherited if info else 0))).state.usage
    return Usage(*map(int.__sub__, structs.astuple(total), structs.astuple(inherited)))


async def turn_marks(log: LogReader, turn_id: str, last: int, *, even_taken_back: bool = False) -> list[int]:
    """The events at which a turn was started and resumed, oldest first.

    An id is free again once its turn has been taken back. `even_taken_back` finds such a turn if no other has the id.
    """
    if not (marks := await log.locate_all(turn_label(turn_id), last)):
        return []
    gone = await log.taken_back(last, after=marks[0])
    standing = [seq for seq in marks if not is_taken_back(seq, gone)]
    if standing or not even_taken_back:
        return standing
    latest = next(taken for taken in gone if marks[-1] in taken)
    return [seq for seq in marks if seq in latest]


async def latest_turn_id(log: LogReader) -> str:
    """Of the latest turn that has not been taken back. It is read from the end, and is empty if there is none."""
    last = (await log.existing_head()).count
    for start, end in reversed(remaining_ranges(1, last, await log.taken_back(last))):
        for upto in range(end, start - 1, -_SHORT_TURN):
            for event in reversed(await log.read(max(upto - _SHORT_TURN + 1, start), upto)):
                if isinstance(event, TurnStarted):
                    return event.turn_id
    return ""


async def load_turn(log: LogReader, turn_id: str, marks: Sequence[int], last: int) -> Turn[Any]:
    """The turn that has these `turn_marks`, as its events up to `last` leave it. With no end, it is `running`."""
    turn: Turn[Any] = Turn(log.session_id, turn_id)
    first, size = max(marks[0] - _FOLD_EVENTS, 1), _SHORT_TURN
    while first <= last:
        page = await log.page(first, min(first + size - 1, last))
        for _, event in page:
            if isinstance(event, TurnStarted) and event.seq == marks[0]:
                turn = Turn(log.session_id, turn_id)  # Anything before it was of a turn that has been taken back.
            if event.seq > marks[-1] and isinstance(event, TurnStarted | Rewound):
                return turn
            if event.turn_id == turn_id:
                turn = advance(turn, event)
                if event.seq >= marks[0] and isinstance(event, TurnEnded) and event.status == "completed":
                    return turn
        first, size = first + len(page), min(size * 4, PAGE)
    return turn


async def load_request(log: LogReader, started_at: int, last: int) -> list[UserMessage]:
    """The user's messages that opened the turn which started at this event. They were all logged in one write."""
    request: list[UserMessage] = []
    first = started_at + 1
    while first <= last:
        page = await log.page(first, min(first + _SHORT_TURN, last))
        for _, event in page:
            if isinstance(event, UserMessage) and event.kind == "request":
                request.append(await log.with_media(event))  # type: ignore[arg-type]
            elif request or not isinstance(event, AgentConfigured | UserMessage):
                return request
        first += len(page)
    return request
