"""Holds updates for one reader, so that the session never waits for it."""

from __future__ import annotations

from collections import deque

import anyio
from msgspec import Struct

from foldline.runtime.errors import FoldlineError
from foldline.runtime.log.events import CheckpointRecorded, Event, Message
from foldline.runtime.sizing.size import size_of
from foldline.runtime.updates import TextDelta, ThinkingDelta, ToolProgress, Update

MAX_BACKLOG = 20_000  # Updates.
MAX_BACKLOG_BYTES = 32_000_000

_EVENT_BYTES = 1_000_000  # A reader that is this far behind is left to fetch events from the store.
_CHECKPOINT_BYTES = 50_000  # About the most that one takes.
_MERGE_ABOVE = 1000  # A reader that is this many updates behind gets its text in larger pieces.
_MERGED_LENGTH = 4096

_WithText = TextDelta | ThinkingDelta


class Logged(Struct, frozen=True, gc=False, tag_field="type", tag="logged"):
    """Stands for the event `seq`, which the reader must fetch from the store."""

    seq: int


class Feed:
    def __init__(self) -> None:
        self._backlog: deque[tuple[Update | Logged, int]] = deque()  # Each with its size in bytes.
        self._bytes = 0
        self._waiting: anyio.Event | None = None
        self.closed = self._overrun = False

    def put(self, update: Update | Logged) -> None:
        backlog = self._backlog
        self._overrun |= len(backlog) >= MAX_BACKLOG or self._bytes > MAX_BACKLOG_BYTES
        if not self._overrun:
            if len(backlog) > _MERGE_ABOVE and isinstance(update, _WithText):
                update = self._merged(update)
            size = _bytes_of(update)
            if self._bytes + size > _EVENT_BYTES and isinstance(update, Event):
                update, size = Logged(update.seq), 0
            backlog.append((update, size))
            self._bytes += size
        self.wake()

    def _merged(self, delta: TextDelta | ThinkingDelta) -> TextDelta | ThinkingDelta:
        last, size = self._backlog[-1]
        if not (isinstance(last, type(delta)) and size < _MERGED_LENGTH):
            return delta
        self._backlog.pop()
        self._bytes -= size
        return type(delta)(last.text + delta.text)

    def close(self) -> None:
        self.closed = True
        self.wake()

    def wake(self) -> None:
        if self._waiting:
            self._waiting.set()
            self._waiting = None

    def take(self) -> Update | Logged | None:
        if self._backlog:
            update, size = self._backlog.popleft()
            self._bytes -= size
            return update
        if self._overrun:
            raise FoldlineError("This reader fell too far behind. Rejoin with follow(after=seq).")
        return None

    async def wait(self) -> None:
        """Until something may have changed."""
        if not (self._backlog or self.closed):
            self._waiting = self._waiting or anyio.Event()
            await self._waiting.wait()


def _bytes_of(update: Update | Logged) -> int:
    if isinstance(update, _WithText):
        return len(update.text)
    if isinstance(update, ToolProgress):
        return len(update.message)
    if isinstance(update, Message):
        return size_of(update).bytes
    return _CHECKPOINT_BYTES if isinstance(update, CheckpointRecorded) else 0
