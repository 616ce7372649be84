"""Copies a SQLite store that may be in use."""

from __future__ import annotations

import os
import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from foldline.kernel.stores.base import StoreError

from .errors import code_of, explain
from .file import open_file

_SIDE_FILES = ("-wal", "-shm", "-owners", "-journal")
_STEPS_PER_CHECK = 10_000  # Of SQLite's virtual machine, which takes a few for each row.


def back_up(store: Path, target: Path, *, replace: bool = False, cancelled: Callable[[], bool] | None = None) -> int:
    """Write the store, as it is at one moment, to one file of mode 600 that appears whole or not at all.

    It blocks. Writers carry on meanwhile, and the store's format is left as it is.

    Args:
        store: The path of a store that exists.
        target: The copy's path.
        replace: Whether a file at `target` may be replaced.
        cancelled: Asked often while copying. If it gives `True`, nothing is left and `StoreError` is raised.

    Returns:
        How many sessions the copy has.

    Raises:
        FileExistsError: `target` exists, and `replace` is false.
        ValueError: `target` is no place for a copy.
        StoreError: The store could not be read, or the copy could not be written.
    """
    store, target = store.resolve(), target.resolve()
    _check_target(store, target, replace)
    # A folder, so that SQLite's journal for the copy is as private as the copy, and is removed with it.
    with tempfile.TemporaryDirectory(prefix=".foldline-backup-", dir=target.parent) as folder:
        draft = Path(folder, "copy")
        draft.touch(0o600)
        sessions = _copy(store, draft, cancelled)
        _sync(draft)
        _check_target(store, target, replace)  # Copying may have taken long.
        draft.replace(target)
    _sync(target.parent)
    return sessions


def _check_target(store: Path, target: Path, replace: bool) -> None:
    if str(target) in [f"{store}{suffix}" for suffix in ("", *_SIDE_FILES)]:
        raise ValueError(f"{target} is one of the store's own files. Choose another path for the copy.")
    if not target.parent.is_dir():
        raise ValueError(f"The folder {target.parent} does not exist. Create it, or choose another path for the copy.")
    if not os.access(target.parent, os.W_OK):
        raise ValueError(f"The folder {target.parent} is read-only. Choose another path for the copy.")
    if target.exists() and not target.is_file():
        raise ValueError(f"{target} is not a file. Give the copy a file's path, such as backup.db.")
    if target.exists() and not replace:
        raise FileExistsError(f"{target} exists already.")
    for log in f"{target}-wal", f"{target}-journal":
        if os.path.exists(log):  # SQLite would apply it to the copy.
            raise ValueError(f"{log} shows that a database at that path is in use, or crashed. Choose another path.")


def _copy(store: Path, draft: Path, cancelled: Callable[[], bool] | None) -> int:
    if not store.is_file() or not store.stat().st_size:
        raise StoreError(f"There is no store at {store}.")
    try:
        with closing(open_file(store)) as database:
            database.db.set_progress_handler(cancelled, _STEPS_PER_CHECK)
            # One snapshot, where SQLite's backup in steps starts again after each commit. It copies no deleted bytes.
            database.read(lambda db: db.execute("VACUUM INTO ?", (str(draft),)))
        with closing(sqlite3.connect(draft)) as copy:
            return int(copy.execute("SELECT count(*) FROM sessions").fetchone()[0])
    except StoreError:
        raise
    except Exception as error:
        if code_of(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            raise StoreError(f"The store could not be copied ({error}). Check the free space for the copy.") from error
        raise explain(str(store), error) from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
