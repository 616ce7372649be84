"""Rebuilds a view or a turn from the store, reading no more of the log than it has to."""

from __future__ import annotations

from typing import Any

from anyio import to_thread
from msgspec import Struct

from foldline.kernel.errors import NotFound
from foldline.kernel.stores.base import Head
from foldline.runtime.errors import CorruptLog
from foldline.runtime.log.checkpoint import HistoryCompactCheckpoint
from foldline.runtime.log.content import ToolSpec
from foldline.runtime.log.events import (
    AgentConfigured,
    CheckpointRecorded,
    Message,
    TurnEnded,
    TurnStarted,
    UserMessage,
)
from foldline.runtime.turn import Turn, advance
from foldline.runtime.view.render import as_text
from foldline.runtime.view.view import View

from .reader import PAGE, LogReader


class Context(Struct, frozen=True):
    """What the model sees after the event `seq`. `marks` are low, soft and high, and are 0 before any turn."""

    seq: int
    instructions: str
    tools: tuple[ToolSpec, ...]
    messages: list[Message]
    tokens: int
    context_window: int
    marks: tuple[int, int, int]
    checkpoint: HistoryCompactCheckpoint | None
    pins: list[UserMessage]

    def __str__(self) -> str:
        instructions = [f"[instructions]\n{self.instructions}"] if self.instructions else []
        return "\n\n".join([*instructions, *map(as_text, self.messages)])


async def existing_head(log: LogReader) -> Head:
    head = await log.head()
    if not head.count:
        raise NotFound(f"There is no session {log.session_id!r}.")
    return head


async def head_at(log: LogReader, at: int | None) -> Head:
    """The head now, or as it was after the event `at`."""
    head = await existing_head(log)
    if at is not None and not 0 < at <= head.count:
        raise NotFound(f"Session {log.session_id!r} has events 1 to {head.count}, not {at}.")
    return head if at is None else await log.head_at(at)


async def load_view(log: LogReader, head: Head) -> View:
    """The view after `head`: its newest usable checkpoint, what that carries, and the tail."""
    checkpoint = await _usable_checkpoint(log, head.count)
    view = View(checkpoint)
    for seq in checkpoint.carried if checkpoint else ():
        view.apply(await log.with_media(await log.event(seq)))
    await extend_view(log, view, checkpoint.coverage.boundary + 1 if checkpoint else 1, head)
    return view


async def load_context(log: LogReader, at: int | None) -> Context:
    view = await load_view(log, await head_at(log, at))
    tokens, agent = await to_thread.run_sync(view.tokens), view.state.agent
    window, marks = (agent.context_window, agent.marks) if agent else (0, (0, 0, 0))
    window = min(filter(None, (view.state.learned.context_window, view.state.learned.ceiling, window)), default=0)
    pins = list(view.state.pins.values())
    return Context(
        view.head, view.instructions, view.tools, view.messages, tokens, window, marks, view.checkpoint, pins
    )


async def extend_view(log: LogReader, view: View, first: int, head: Head) -> None:
    async for page in log.pages(first, head.count):
        for row, event in page:
            view.apply(await log.with_media(event) if b'"media"' in row.body else event)
            if row.seq == head.count and row.digest != head.digest:
                raise CorruptLog(log.session_id, row.seq, "it does not match the session's head")


async def _usable_checkpoint(log: LogReader, last: int) -> HistoryCompactCheckpoint | None:
    before = last
    while found := await log.locate("checkpoint", before):
        before, record = found[0] - 1, await log.event(found[0])
        if not isinstance(record, CheckpointRecorded):
            continue
        checkpoint = record.checkpoint
        if checkpoint.native and not checkpoint.serves(await _origin(log, last)):
            continue
        if (await log.head_at(checkpoint.coverage.boundary)).digest.hex() == checkpoint.source_digest:
            return checkpoint
    return None


async def _origin(log: LogReader, last: int) -> str:
    events = [await log.event(seq) for seq in await log.locate("agent", last)]
    return next((event.provider for event in events if isinstance(event, AgentConfigured)), "")


async def load_turn(log: LogReader, turn_id: str, last: int) -> Turn[Any] | None:
    """The turn as its events up to `last` leave it. If it has no end there, its status is `running`."""
    marks = await log.locate(f"turn:{turn_id}", last, limit=1_000_000)
    if not marks:
        return None
    turn: Turn[Any] = Turn(log.session_id, turn_id)
    first, size = max(marks[-1] - 8, 1), 32  # A manual fold is found by its end, which its few other events precede.
    while first <= last:
        for event in await log.read(first, min(first + size - 1, last)):
            if event.turn_id == turn_id:
                turn = advance(turn, event)
            done = isinstance(event, TurnEnded) and event.turn_id == turn_id and event.status == "completed"
            if done or (isinstance(event, TurnStarted) and event.seq > marks[0]):
                return turn
        first, size = first + size, min(size * 4, PAGE)
    return turn
