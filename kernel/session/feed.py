"""Holds updates for one reader, so that the session never waits for it."""

from __future__ import annotations

from collections import deque

import anyio

from foldline.runtime.errors import FoldlineError
from foldline.runtime.updates import TextDelta, ThinkingDelta, Update

MAX_BACKLOG = 20_000
_MERGE_ABOVE = 1000  # A reader this far behind gets its text in larger pieces.


class Feed:
    def __init__(self) -> None:
        self._backlog: deque[Update] = deque()
        self._waiting: anyio.Event | None = None
        self.closed = self._overrun = False

    def put(self, update: Update) -> None:
        backlog = self._backlog
        if len(backlog) > _MERGE_ABOVE and isinstance(update, TextDelta | ThinkingDelta):
            last = backlog[-1]
            if type(last) is type(update) and isinstance(last, TextDelta | ThinkingDelta) and len(last.text) < 4096:
                backlog.pop()
                update = type(update)(last.text + update.text)
        self._overrun |= len(backlog) >= MAX_BACKLOG
        if not self._overrun:
            backlog.append(update)
        self.wake()

    def close(self) -> None:
        self.closed = True
        self.wake()

    def wake(self) -> None:
        if self._waiting:
            self._waiting.set()
            self._waiting = None

    def take(self) -> Update | None:
        if self._backlog:
            return self._backlog.popleft()
        if self._overrun:
            raise FoldlineError(f"This reader fell {MAX_BACKLOG:,} updates behind. Rejoin with follow(after=seq).")
        return None

    async def wait(self) -> None:
        """Until something may have changed."""
        if not (self._backlog or self.closed):
            self._waiting = self._waiting or anyio.Event()
            await self._waiting.wait()
