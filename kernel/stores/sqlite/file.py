"""Connections to a store: in memory, to a file that processes share, or to a file that cannot be written.

SQLite guards its files with POSIX locks, and a process loses all of those on a file whenever any of its code closes
that file: a tool that greps the folder, say, or `shutil.copy`. SQLite does not notice. So for each of its locks there
is one here that cannot be lost (see `locks`):

    SQLite's lock                           Without it                                      Here
    on the database, while it is open       the next to close deletes the live log          the same bytes, shared
    on `-shm`, while it is open             the next to open resets the log's index         the same byte, shared
    to write                                two commits overwrite each other                _WRITING
    to read a snapshot                      a checkpoint changes pages under the reader     _READING
    to fold the log away on closing         someone opens a log that is being deleted       _DOOR

"The log" in this file is SQLite's write-ahead log, `-wal`, and a checkpoint copies its pages into the database.
"""

from __future__ import annotations

import ctypes
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from foldline.kernel.stores.base import StoreError
from foldline.kernel.stores.worker import Unavailable

from . import locks, schema
from .errors import code_of, opened_before_fork, read_only
from .forks import in_child, no_fork
from .locks import EXCLUSIVE, SHARED, Busy, LockFile, create_private, wait_for

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]

BUSY_SECONDS = 30
DYING_SECONDS = 1  # A process that is killed gives up its locks one file at a time, within this.

_LOG_BYTES = 4 << 20  # A log that outgrows this is checkpointed. It is about SQLite's own default.
_READERS_SECONDS = 0.05  # How long a checkpoint, and so every writer, waits for the reads in progress to end.

# The bytes that every SQLite connection holds shared, as the file format's documentation gives them.
_SQLITE_DATABASE_LOCK = 0x40000002, 510
_SQLITE_INDEX_LOCK = 128

# Foldline's own locks are on bytes of the database that SQLite does not lock. Every release must agree on them.
_DOOR = 0x40001000  # Exclusive, while a connection opens or closes.
_PRESENT = _DOOR + 2  # Shared while a connection is open, on `-shm` too.
_WRITING = _DOOR + 4  # Exclusive, for a write or a checkpoint.
_TURNSTILE = _DOOR + 6  # Readers pass through it, and a checkpoint shuts it, so that they cannot starve one.
_READING = _TURNSTILE + 1  # Shared for a read, and exclusive for a checkpoint.
SCRUBBING = _DOOR + 9  # Exclusive, for a scrub.

_inherited: set[tuple[int, int]] = set()  # The databases that were open in this process's parent when it forked.


def _identity(file: str | Path | int) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_dev, status.st_ino


def _connect(uri: str) -> sqlite3.Connection:
    db = sqlite3.connect(uri, uri=True, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    db.text_factory = lambda text: text.decode(errors="replace")  # Damage is for the hash chain to name.
    return db


class Database:
    """A connection, for one thread at a time. Every method blocks."""

    db: sqlite3.Connection
    owners: LockFile | None = None  # The file whose bytes stand for sessions, if other processes can own them.

    def read(self, work: Work[T]) -> T:
        """Run statements that change nothing."""
        return work(self.db)

    def write(self, work: Work[T]) -> T:
        """Run statements that commit. What they commit is in the store once this returns."""
        return work(self.db)

    def close(self) -> None:
        self.db.close()


class MemoryDatabase(Database):
    def __init__(self) -> None:
        self.db = _connect(":memory:")
        schema.create(self.db)


class _OnDisk(Database):
    def __init__(self, path: Path, *, writable: bool) -> None:
        if not locks.SUPPORTED:
            raise StoreError("A SQLite store needs the file locks of Linux or macOS. On this system, use PostgreSQL.")
        if not path.is_file():
            raise StoreError(f"The store {path} is not a file. Give the path of a file, such as sessions.db.")
        if path.stat().st_size == 1:  # SQLite would take it for an empty file, and overwrite it.
            raise StoreError(f"{path} is not a Foldline store. Choose another path.")
        self.path = path
        self._identity = _identity(path)
        if self._identity in _inherited:
            raise opened_before_fork(path)
        self._cleanup = ExitStack()
        self.file = self._lock_file(path, writable=writable)
        try:
            self._open()
        except schema.ForeignDatabase:
            # The descriptors stay open. If this process uses that database, closing them would drop its locks.
            self.file.unlock_all()
            self._disconnect()
            raise
        except BaseException:
            self._cleanup.close()
            raise

    def _open(self) -> None:
        raise NotImplementedError

    def _lock_file(self, path: str | Path, *, writable: bool = True) -> LockFile:
        file = LockFile(path, writable=writable)
        self._cleanup.callback(file.close)
        return file

    def _connect(self, options: str) -> None:
        with no_fork:
            self.db = _connect(f"{self.path.as_uri()}?{options}")
            in_child.add(self._abandon)
        self._cleanup.callback(self._disconnect)

    def _disconnect(self) -> None:
        self.db.close()
        in_child.discard(self._abandon)

    def _abandon(self) -> None:
        """Leak the connection in a forked child, where SQLite believes that it holds the parent's locks.

        If Python closed it there, even on exit, SQLite could roll back the parent's write or delete a log in use.
        """
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.db))
        _inherited.add(self._identity)

    def read(self, work: Work[T]) -> T:
        self.file.lock(SHARED, _TURNSTILE, 2, seconds=BUSY_SECONDS)  # The second byte is _READING.
        try:
            self.file.unlock(_TURNSTILE)
            return work(self.db)
        finally:
            self.file.unlock(_READING)

    def close(self) -> None:
        self._cleanup.close()


class FileDatabase(_OnDisk):
    """A connection to a store that any number of processes write to. An empty file is made a store."""

    def __init__(self, path: Path) -> None:
        self.log_path = f"{path}-wal"
        self._index_path = f"{path}-shm"
        self._checkpoint_beyond = _LOG_BYTES
        self._displaced = False
        super().__init__(path, writable=True)

    def _open(self) -> None:
        self.file.lock(EXCLUSIVE, _DOOR, seconds=BUSY_SECONDS)
        owners_path = Path(f"{self.path}-owners")
        index = self._lock_file(self._index_path) if os.path.exists(self._index_path) else None
        self._check_company(index, owners_path)
        self._connect("mode=rw")
        wait_for(self._try_to_prepare, BUSY_SECONDS)

        # These come after SQLite's first read. Otherwise it would take them for another connection's, and trust
        # whatever index a crash had left.
        if not index or _identity(index.descriptor) != _identity(self._index_path):
            index = self._lock_file(self._index_path)
        self._index = index
        self.file.lock(SHARED, *_SQLITE_DATABASE_LOCK, seconds=BUSY_SECONDS)
        index.lock(SHARED, _SQLITE_INDEX_LOCK, seconds=BUSY_SECONDS)
        for file in self.file, index:
            file.lock(SHARED, _PRESENT, seconds=BUSY_SECONDS)
        self._identities = [
            (self.log_path, _identity(self.log_path)),
            (self._index_path, _identity(index.descriptor)),
            (str(self.path), self._identity),
        ]
        create_private(owners_path, owner=self.path.stat().st_uid)
        self.owners = self._lock_file(owners_path)
        self.file.unlock(_DOOR)

    def _check_company(self, index: LockFile | None, owners_path: Path) -> None:
        """Refuse to join connections whose files are not all the ones at these paths, since both sides would lose."""

        def consistent() -> bool:
            on_index = index is not None and index.is_held_by_another(_PRESENT)
            if self.file.is_held_by_another(_PRESENT):
                return on_index and os.path.exists(self.log_path) and owners_path.exists()
            return not on_index

        try:
            wait_for(consistent, DYING_SECONDS)
        except Busy:
            raise StoreError(
                f"A file of the store {self.path} was deleted, moved or replaced while the store was open, and it is "
                "open still. Close every kernel that uses it, and then try again."
            ) from None

    def _try_to_prepare(self) -> bool:
        """SQLite's own timeout does not cover a change of journal mode."""
        try:
            self.db.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON")
            if not schema.format_of(self.db, self.path):
                if self.path.stat().st_uid == os.geteuid():
                    self.path.chmod(0o600)  # It may have been made by `touch`. SQLite gives its side files that mode.
                schema.create(self.db)
            self.db.executescript(
                f"""PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = {_LOG_BYTES}; PRAGMA wal_autocheckpoint = 0;
                    SELECT count(*) FROM sqlite_master"""
            )
        except sqlite3.OperationalError as error:
            if code_of(error) != sqlite3.SQLITE_BUSY:
                raise
            return False
        return True

    def another(self) -> FileDatabase:
        """One more connection to the same files. Any thread may call this."""
        self.check_in_place()
        return FileDatabase(self.path)

    def write(self, work: Work[T]) -> T:
        if self._displaced:
            self.check_in_place()
        self.file.lock(EXCLUSIVE, _WRITING, seconds=BUSY_SECONDS)
        try:
            result = work(self.db)
            try:
                log_bytes = self.check_in_place()
            except StoreError:
                self._displaced = True
                self._try_checkpoint("TRUNCATE")  # Earlier commits may be in a log that nobody will find again.
                raise
            if log_bytes <= _LOG_BYTES:
                self._checkpoint_beyond = _LOG_BYTES
            elif log_bytes > self._checkpoint_beyond:
                self._checkpoint_beyond = log_bytes + _LOG_BYTES  # A long read must not make every commit wait.
                self._try_checkpoint("PASSIVE")
            return result
        finally:
            self.file.unlock(_WRITING)

    def check_in_place(self) -> int:
        """Raise unless the open files are still the ones that the store's path leads to. Gives the log's size."""
        sizes = []
        for path, identity in self._identities:
            try:
                status = os.stat(path)
            except (FileNotFoundError, NotADirectoryError):
                status = None
            if status is None or (status.st_dev, status.st_ino) != identity:
                raise Unavailable(
                    f"{path} was deleted, moved or replaced while the store was open, so this write cannot be relied "
                    "on. Close every kernel that uses the store, and then open it again."
                )
            sizes.append(status.st_size)
        return sizes[0]

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keep out every other read and write. Raises `Busy` if a read goes on for more than a moment.

        Afterwards no checkpoint can run until `allow_checkpoints`.
        """
        with self.file.holding(EXCLUSIVE, _WRITING, seconds=BUSY_SECONDS), self._without_readers():
            yield

    def allow_checkpoints(self) -> None:
        self.file.unlock(_READING)

    @contextmanager
    def _without_readers(self) -> Iterator[None]:
        with self.file.holding(EXCLUSIVE, _TURNSTILE, seconds=_READERS_SECONDS):
            self.file.lock(EXCLUSIVE, _READING, seconds=_READERS_SECONDS)
            try:
                yield
            finally:
                self.file.try_lock(SHARED, _READING)

    def checkpoint(self, mode: str) -> None:
        """Call it with no other reader or writer. Raises `Busy` if another program is in the way."""
        self.db.execute(f"PRAGMA busy_timeout = {_READERS_SECONDS * 1000:.0f}")
        try:
            [(blocked, _, _)] = self.db.execute(f"PRAGMA wal_checkpoint({mode})").fetchall()
        finally:
            self.db.execute(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000}")
        if blocked:
            raise Busy

    def _try_checkpoint(self, mode: str) -> None:
        """A failure is no error, since the commits stay in the log."""
        with suppress(Busy, sqlite3.Error), self._without_readers():
            self.checkpoint(mode)
        self.allow_checkpoints()

    def close(self) -> None:
        with self._cleanup:
            try:
                self.check_in_place()
            except (StoreError, OSError):
                # SQLite leaves the log of a database that has moved, and it would corrupt the next one at this path.
                with suppress(Busy, sqlite3.Error), self.alone():
                    self.checkpoint("TRUNCATE")
            with suppress(Busy):
                self.file.lock(EXCLUSIVE, _DOOR, seconds=BUSY_SECONDS)
                self.file.unlock(_PRESENT)
                self._index.unlock_all()
                self.file.unlock(*_SQLITE_DATABASE_LOCK)  # If this is the last connection, it folds the log away.


class ReadOnlyDatabase(_OnDisk):
    """A connection to a store whose file or folder cannot be written. It creates and changes no file."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, writable=False)

    def _open(self) -> None:
        log, index, owners = (Path(f"{self.path}-{suffix}") for suffix in ("wal", "shm", "owners"))
        self.file.lock(SHARED, *_SQLITE_DATABASE_LOCK, seconds=BUSY_SECONDS)
        self._live = log.exists() and index.exists()
        if self._live:  # Another user may be writing, and SQLite can follow that.
            self._connect("mode=ro&readonly_shm=1")
        else:
            # SQLite would have to create a side file, unless it is told that nothing changes. The lock makes that so.
            self.file.lock(SHARED, _READING, seconds=BUSY_SECONDS)
            has_log = log.exists() and log.stat().st_size > 0
            self._connect("mode=ro&vfs=unix-none" if has_log else "mode=ro&immutable=1")
            self.db.execute("PRAGMA locking_mode = EXCLUSIVE")  # The log's index is then kept in memory.
        self.db.execute("PRAGMA temp_store = MEMORY")
        if not self.read(lambda db: schema.format_of(db, self.path)):
            raise read_only(self.path)
        if os.access(owners, os.R_OK):
            self.owners = self._lock_file(owners, writable=False)

    def read(self, work: Work[T]) -> T:
        return super().read(work) if self._live else work(self.db)

    def write(self, work: Work[T]) -> T:
        raise read_only(self.path)


def open_file(path: Path) -> FileDatabase | ReadOnlyDatabase:
    """Connect to the store at `path`, and create it if need be. Anything else there is left as it is."""
    if not path.exists():
        create_private(path)
    writable = all(os.access(place, os.W_OK, effective_ids=True) for place in (path, path.parent))
    protected = not path.stat().st_mode & 0o222  # Root could write to it, but someone has asked that nobody does.
    return FileDatabase(path) if writable and not protected else ReadOnlyDatabase(path)
