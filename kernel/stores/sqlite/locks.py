"""Locks on bytes of a file that belong to one descriptor: "open file description" locks.

An ordinary POSIX lock belongs to the process, which loses it when any code closes any descriptor of that file. These
last until they are released or the process dies. They conflict with ordinary locks, and with each other even within
one process. Linux and macOS have them.
"""

from __future__ import annotations

import fcntl
import os
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from .forks import in_child, no_fork

SUPPORTED = sys.platform in ("linux", "android", "darwin")
_MACOS = sys.platform == "darwin"

# F_OFD_GETLK and F_OFD_SETLK. Python names them only if it was built with headers that do.
_TEST, _SET = (92, 90) if _MACOS else (36, 37)
# `struct flock`. Linux has type, whence, start, length and pid, in that order. macOS puts the last three first.
_FLOCK = struct.Struct("qqihh" if _MACOS else "hhqqi0q")
_TYPE_FIELD = 3 if _MACOS else 0

SHARED, EXCLUSIVE = fcntl.F_RDLCK, fcntl.F_WRLCK

# The system cannot wait for a lock with a timeout, so a waiter tries again, at first after about the time of a commit.
_FIRST_PAUSE_SECONDS = 0.0002
_LONGEST_PAUSE_SECONDS = 0.004


class Busy(Exception):
    """Someone else kept a lock for as long as there was to wait."""


def wait_for(attempt: Callable[[], bool], seconds: float) -> None:
    """Call `attempt` until it gives `True`, or raise `Busy` after `seconds`."""
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE_SECONDS
    while not attempt():
        if time.monotonic() >= deadline:
            raise Busy
        time.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)


def create_private(path: Path, owner: int = -1) -> None:
    """Make an empty file that only its user can read, unless the path is taken.

    Root gives it to `owner`, as SQLite does with its side files, so that `sudo` does not lock the store's user out.
    """
    with suppress(FileExistsError):
        descriptor = os.open(path, os.O_CREAT | os.O_EXCL, 0o600)
        with suppress(OSError):
            os.fchown(descriptor, owner, -1)
        os.close(descriptor)


@lru_cache(maxsize=64)
def _flock(kind: int, start: int, length: int) -> bytes:
    fields = (start, length, 0, kind, os.SEEK_SET) if _MACOS else (kind, os.SEEK_SET, start, length, 0)
    return _FLOCK.pack(*fields)


class LockFile:
    """One descriptor of a file, and the locks that it holds. A forked child holds none of them."""

    def __init__(self, path: str | Path, *, writable: bool = True) -> None:
        with no_fork:
            self.descriptor = os.open(path, os.O_RDWR if writable else os.O_RDONLY)
            in_child.add(self._close_descriptor)

    def try_lock(self, kind: int, start: int, length: int = 1) -> bool:
        """Take a lock at once, or change the kind of one that is held. If that fails, what was held stays held."""
        try:
            fcntl.fcntl(self.descriptor, _SET, _flock(kind, start, length))
        except (BlockingIOError, PermissionError):  # POSIX allows either.
            return False
        return True

    def lock(self, kind: int, start: int, length: int = 1, *, seconds: float) -> None:
        """Wait for a lock, or raise `Busy`."""
        if not self.try_lock(kind, start, length):
            wait_for(lambda: self.try_lock(kind, start, length), seconds)

    def unlock(self, start: int, length: int = 1) -> None:
        fcntl.fcntl(self.descriptor, _SET, _flock(fcntl.F_UNLCK, start, length))

    @contextmanager
    def holding(self, kind: int, byte: int, *, seconds: float) -> Iterator[None]:
        self.lock(kind, byte, seconds=seconds)
        try:
            yield
        finally:
            self.unlock(byte)

    def is_held_by_another(self, byte: int) -> bool:
        obstacle = fcntl.fcntl(self.descriptor, _TEST, _flock(EXCLUSIVE, byte, 1))
        return bool(_FLOCK.unpack(obstacle)[_TYPE_FIELD] != fcntl.F_UNLCK)

    def unlock_all(self) -> None:
        self.unlock(0, 0)  # A length of 0 has no end.

    def close(self) -> None:
        if self.descriptor >= 0:
            self.unlock_all()  # Closing would not do it while a child that is about to exec still has a copy.
            self._close_descriptor()

    def _close_descriptor(self) -> None:
        with no_fork:
            in_child.discard(self._close_descriptor)
            descriptor, self.descriptor = self.descriptor, -1
            os.close(descriptor)
