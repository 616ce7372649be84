"""A session's log as its one writer holds it: the head, the view there, and the right to append."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress

from anyio import to_thread
from msgspec.structs import replace

from foldline.kernel.errors import InUseElsewhere
from foldline.kernel.stores.base import EMPTY, Head, HeadMoved
from foldline.runtime.errors import FoldlineError
from foldline.runtime.log.events import Event, Rewound, TurnEnded, TurnStarted
from foldline.runtime.log.rewind import remaining_events
from foldline.runtime.view.view import View

from .reader import PAGE, LogReader
from .replay import latest_status, load_view, needs_new_view
from .seal import seal


def now() -> int:
    """The time as an event's `at` has it."""
    return time.time_ns() // 1_000_000


def in_use(session_id: str) -> InUseElsewhere:
    return InUseElsewhere(f"Session {session_id!r} is in use by another kernel. Try again, stop it, or fork it.")


class LogWriter:
    """Only a session's actor has one."""

    def __init__(self, log: LogReader) -> None:
        self.log = log
        self.is_owner = False
        self.forget()

    def forget(self) -> None:
        self.head = EMPTY
        self.view = View()
        self.is_consistent = True  # `view` is the view at `head`, though the store may have moved on.

    async def own(self) -> None:
        self.is_owner = self.is_owner or await self.log.store.own(self.log.session_id)
        if not self.is_owner:
            raise in_use(self.log.session_id)

    async def release(self) -> None:
        if self.is_owner:
            self.is_owner = False
            await self.log.store.release(self.log.session_id)

    async def catch_up(self) -> None:
        """Take in whatever other processes have done. It needs no ownership."""
        head = await self.log.head()
        if self.is_consistent and head == self.head:
            return
        known = self.head
        only_grew = self.is_consistent and 0 < known.count < head.count and await self.log.head_at(known.count) == known
        self.is_consistent = False
        if not (only_grew and await self._extend_view(head)):
            self.view = await load_view(self.log, head)
        self.head, self.is_consistent = head, True

    async def _extend_view(self, head: Head) -> bool:
        """False if the view has to be built anew."""
        async for page in self.log.pages(self.head.count + 1, head.count):
            for _, event in page:
                if needs_new_view(self.view, event):
                    return False
                self.view.apply(await self.log.with_media(event))
        return page[-1][0].digest == head.digest

    async def append(self, events: Sequence[Event], turn_id: str, parent: str = "") -> list[Event]:
        """Number the events, make them durable, and only then show them. Raises `HeadMoved` if the head is stale."""
        at, head = now(), self.head
        stamped = [
            replace(event, seq=seq, at=event.at or at, turn_id=event.turn_id or turn_id)
            for seq, event in enumerate(events, head.count + 1)
        ]
        in_bulk = len(stamped) > PAGE
        rows, blobs = await to_thread.run_sync(seal, stamped, head) if in_bulk else seal(stamped, head)
        status = await self._status_after(stamped)
        try:
            await self.log.store.append(self.log.session_id, head, rows, blobs, status, parent)
        except Exception as error:
            # In a turn, any failure calls for a fresh look at the store. Before one, a stale view can still catch up.
            opens_turn = any(isinstance(event, TurnStarted) for event in events)
            self.is_consistent = opens_turn and isinstance(error, HeadMoved)
            raise
        if in_bulk and not turn_id:
            return stamped  # The view catches up with an import if and when it is needed.
        self.head, self.is_consistent = Head(rows[-1].seq, rows[-1].digest), False
        if any([needs_new_view(self.view, event) for event in stamped]):  # noqa: C419
            with suppress(FoldlineError):  # The write stands, and whoever needs the view next will meet the error.
                self.view, self.is_consistent = await load_view(self.log, self.head), True
        else:
            for event in stamped:
                self.view.apply(event)
            self.is_consistent = True
        return stamped

    async def _status_after(self, events: Sequence[Event]) -> str | None:
        """The status of the session's latest turn, if these events change it."""
        status: str | None = None
        turn_id = self.view.state.turn_id
        for event in events if self.head.count else remaining_events(events):
            if isinstance(event, TurnStarted):
                status, turn_id = "running", event.turn_id
            elif isinstance(event, TurnEnded) and event.turn_id == turn_id:
                status = event.status
            elif isinstance(event, Rewound) and event.first <= self.head.count:
                status = latest_status(await load_view(self.log, await self.log.head_at(event.first - 1)))
        return status
