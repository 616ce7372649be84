"""Ownership of sessions on one machine: a lock on one byte of an empty file for each, which dies with its process."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from .locks import EXCLUSIVE, LockFile


def lock_key(name: str) -> int:
    """62 bits, which suit both a file offset and a PostgreSQL advisory lock. Every release must agree on them."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) >> 2


class Ownership:
    """The sessions that one store owns. `file` is the `-owners` file, or `None` if nobody else can own any."""

    def __init__(self, file: LockFile | None) -> None:
        self._file = file
        self._mine: set[str] = set()

    def own(self, session_id: str) -> bool:
        if session_id in self._mine or (self._file and not self._file.try_lock(EXCLUSIVE, lock_key(session_id))):
            return False
        self._mine.add(session_id)
        return True

    def release(self, session_id: str) -> None:
        if session_id in self._mine:
            self._mine.remove(session_id)
            if self._file:
                self._file.unlock(lock_key(session_id))

    def owned(self, session_ids: Sequence[str]) -> set[str]:
        file = self._file
        return {id for id in session_ids if id in self._mine or (file and file.is_held_by_another(lock_key(id)))}
