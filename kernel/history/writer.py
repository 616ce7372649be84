"""A session's log as its one writer holds it: the head, the view there, and the right to append."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress

from anyio import to_thread
from msgspec.structs import replace

from foldline.kernel.errors import SessionBusy
from foldline.kernel.stores.base import EMPTY, Head, HeadMoved
from foldline.runtime.errors import FoldlineError
from foldline.runtime.log.events import AgentConfigured, CheckpointRecorded, Event, TurnStarted
from foldline.runtime.view.view import View

from .reader import PAGE, LogReader, seal
from .replay import extend_view, load_view


class LogWriter:
    def __init__(self, log: LogReader) -> None:
        self.log = log
        self.owned = False
        self.forget()

    def forget(self) -> None:
        self.head = EMPTY
        self.view = View()
        self.sound = True  # `view` is the view at `head`, though the store may have moved on.

    async def own(self) -> None:
        self.owned = self.owned or await self.log.store.own(self.log.session_id)
        if not self.owned:
            raise SessionBusy(f"Session {self.log.session_id!r} is in use by another kernel. Try again, or fork it.")

    async def release(self) -> None:
        if self.owned:
            self.owned = False
            await self.log.store.release(self.log.session_id)

    async def catch_up(self) -> None:
        """Take in whatever other processes have done. It needs no ownership."""
        head = await self.log.head()
        if self.sound and head == self.head:
            return
        extends = self.sound and await self._only_grew(head)
        self.sound = False
        if extends:
            await extend_view(self.log, self.view, self.head.count + 1, head)
        else:
            self.view = await load_view(self.log, head) if head.count else View()
        self.head, self.sound = head, True

    async def _only_grew(self, head: Head) -> bool:
        known = self.head.count
        if not 0 < known < head.count or await self.log.head_at(known) != self.head:
            return False
        resets = [seq for label in ("checkpoint", "agent") for seq in await self.log.locate(label, head.count)]
        return max(resets, default=0) <= known

    async def append(self, events: Sequence[Event], turn_id: str) -> list[Event]:
        """Number the events, make them durable, and only then show them. Raises `HeadMoved` if the head is stale."""
        now, head = time.time_ns() // 1_000_000, self.head
        stamped = [
            replace(event, seq=seq, at=event.at or now, turn_id=event.turn_id or turn_id)
            for seq, event in enumerate(events, head.count + 1)
        ]
        bulk = len(stamped) > PAGE
        rows, blobs = await to_thread.run_sync(seal, stamped, head) if bulk else seal(stamped, head)
        try:
            await self.log.store.append(self.log.session_id, head, rows, blobs)
        except Exception as error:
            # In a turn, any failure calls for a fresh look at the store. Before one, a stale view can still catch up.
            self.sound = isinstance(error, HeadMoved) and any(isinstance(event, TurnStarted) for event in events)
            raise
        if bulk and not turn_id:
            return stamped  # The view catches up with an import if and when it is needed.
        self.head, self.sound = Head(rows[-1].seq, rows[-1].digest), False
        if any(map(self._changes_checkpoint, stamped)):
            with suppress(FoldlineError):  # The write stands, and whoever needs the view next will meet the error.
                self.view, self.sound = await load_view(self.log, self.head), True
        else:
            for event in stamped:
                self.view.apply(event)
            self.sound = True
        return stamped

    def _changes_checkpoint(self, event: Event) -> bool:
        if isinstance(event, AgentConfigured):
            return event.provider != self.view.origin and self.view.folded_at > 0
        return isinstance(event, CheckpointRecorded)
