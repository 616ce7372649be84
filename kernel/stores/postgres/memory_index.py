"""The search index of a store that cannot be written to, so that its sessions can still be searched."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence

from foldline.kernel.stores.base import Head

_SESSIONS = 32  # An index is dropped once this many others have been written to since.


class MemoryIndex:
    """Has the two index methods of a `Store`. `has` says whether a session's log passes through a head."""

    def __init__(self, has: Callable[[str, Head], Awaitable[bool]]) -> None:
        self._has = has
        self._indexes: dict[str, tuple[Head, dict[int, bytes]]] = {}

    async def read(self, session_id: str, keys: Sequence[int]) -> dict[int, bytes]:
        index = self._indexes.get(session_id)
        if index and not await self._has(session_id, index[0]):  # It was deleted or rewritten on the primary.
            self._indexes.pop(session_id, None)
        pages = self._pages(session_id)
        return {key: pages[key] for key in keys if key in pages}

    async def write(
        self, session_id: str, through: Head, expected: bytes | None, changes: Mapping[int, bytes | None]
    ) -> bool:
        if not await self._has(session_id, through) or self._pages(session_id).get(0) != expected:
            return False
        pages = self._pages(session_id)
        for key, page in changes.items():
            if page is None:
                pages.pop(key, None)
            else:
                pages[key] = page
        self._indexes.pop(session_id, None)
        self._indexes[session_id] = through, pages
        if len(self._indexes) > _SESSIONS:
            del self._indexes[next(iter(self._indexes))]
        return True

    def _pages(self, session_id: str) -> dict[int, bytes]:
        return self._indexes[session_id][1] if session_id in self._indexes else {}
