"""What each failure of a SQLite store means to a user, and what to do about it."""

from __future__ import annotations

import sqlite3

from foldline.kernel.stores.base import StoreError
from foldline.kernel.stores.worker import Unavailable

from .locks import Busy

_ADVICE = {
    sqlite3.SQLITE_FULL: " Nothing was written. Free some space and try again.",
    sqlite3.SQLITE_IOERR: " Check the disk, its free space and any quota, and try again.",
    sqlite3.SQLITE_CORRUPT: " It is damaged: restore it from a backup.",
}


def code_of(error: Exception) -> int:
    """SQLite's primary result code, or 0 for an error that is not SQLite's."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def read_only(name: object) -> StoreError:
    return Unavailable(
        f"The store {name} or its folder is read-only, so nothing was written. Allow writing to both, or use a copy."
    )


def opened_before_fork(name: object) -> StoreError:
    return StoreError(
        f"This process was forked while the store {name} was open, and SQLite cannot be used across a fork. "
        "Open the kernel only after forking, or start the process with multiprocessing's 'spawn' or 'forkserver'."
    )


def explain(name: str, error: Exception) -> StoreError:
    """The `StoreError` for whatever SQLite or the system raised."""
    code = code_of(error)
    if isinstance(error, StoreError):
        return error
    if code == sqlite3.SQLITE_BUSY or isinstance(error, Busy):
        return Unavailable(f"Another process has kept the store {name} locked for too long. End or resume it.")
    if code == sqlite3.SQLITE_NOTADB:
        return StoreError(f"{name} is not a Foldline store, nor any SQLite database. Choose another path.")
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return StoreError(f"The folder of the store {name} does not exist. Create it, or choose another path.")
    if code == sqlite3.SQLITE_READONLY:
        return read_only(name)
    if isinstance(error, PermissionError):
        return StoreError(f"This user may not open or create {error.filename or name}. Check its owner and mode.")
    return StoreError(f"The store {name} failed: {error}.{_ADVICE.get(code, '')}")
