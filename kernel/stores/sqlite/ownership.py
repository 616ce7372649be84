"""Ownership of sessions on one machine: a POSIX lock on one byte of an empty file for each.

Such a lock dies with its process and is not inherited. But it belongs to the whole process, and closing any
descriptor of the file drops them all. So the stores of one process share a descriptor, and a record of who has what.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path


def lock_key(name: str) -> int:
    """62 bits, which suit both a file offset and a PostgreSQL advisory lock. Every release must agree on them."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) >> 2


@dataclass
class _LockFile:
    descriptor: int
    users: int = 0
    owners: dict[int, FileOwnership] = field(default_factory=dict)


_files: dict[tuple[int, int], _LockFile] = {}  # By device and inode.
_guard = threading.Lock()
os.register_at_fork(before=_guard.acquire, after_in_parent=_guard.release, after_in_child=_guard.release)
os.register_at_fork(after_in_child=_files.clear)


def create_private(path: Path) -> None:
    """Make an empty file that only its user can read. One that exists is not opened, which would drop its locks."""
    with _guard, suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))


class FileOwnership:
    """One store's share of a lock file."""

    def __init__(self, path: Path) -> None:
        create_private(path)
        status = path.stat()
        self._identity = status.st_dev, status.st_ino
        with _guard:
            if self._identity not in _files:
                _files[self._identity] = _LockFile(os.open(path, os.O_RDWR))
            self._file = _files[self._identity]
            self._file.users += 1

    def own(self, session_id: str) -> bool:
        key = lock_key(session_id)
        with _guard:
            if key in self._file.owners:
                return False
            try:
                fcntl.lockf(self._file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, key)
            except (BlockingIOError, PermissionError):  # POSIX allows either.
                return False
            self._file.owners[key] = self
            return True

    def release(self, session_id: str) -> None:
        with _guard:
            self._unlock(lock_key(session_id))

    def _unlock(self, key: int) -> None:
        if self._file.owners.get(key) is self:
            fcntl.lockf(self._file.descriptor, fcntl.LOCK_UN, 1, key)
            del self._file.owners[key]

    def close(self) -> None:
        with _guard:
            for key in list(self._file.owners):
                self._unlock(key)
            self._file.users -= 1
            if not self._file.users:
                os.close(self._file.descriptor)
                _files.pop(self._identity, None)


class MemoryOwnership:
    """For a store that nobody else can see."""

    def __init__(self) -> None:
        self._owned: set[str] = set()

    def own(self, session_id: str) -> bool:
        free = session_id not in self._owned
        self._owned.add(session_id)
        return free

    def release(self, session_id: str) -> None:
        self._owned.discard(session_id)

    def close(self) -> None:
        self._owned.clear()
