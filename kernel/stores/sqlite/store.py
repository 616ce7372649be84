"""The store for one machine: a SQLite file that any number of processes share, or a database in memory."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from sqlite3 import Connection
from typing import Concatenate, ParamSpec, TypeVar

import anyio

from foldline.kernel.stores.base import Append, Blob, Head, Row, SessionInfo, StoreError, already_open, not_open
from foldline.kernel.stores.worker import Worker

from . import tables
from .file import check_sessions, connect, explain
from .ownership import FileOwnership, MemoryOwnership

P = ParamSpec("P")
T = TypeVar("T")

# The last connection to close folds the WAL into the file. Two at once would both leave it.
_closing = threading.Lock()


class _Lane:
    """A connection, and the one thread that uses it."""

    def __init__(self, name: str, store: str) -> None:
        self.worker = Worker(name, partial(explain, store))
        self.db: Connection | None = None

    def connect(self, path: Path) -> Connection:
        self.db = connect(path)
        return self.db

    def connection(self) -> Connection:
        if self.db is None:
            raise not_open()
        return self.db

    async def run(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.worker.call(lambda: work(self.connection(), *args, **kwargs)).result()

    def append(self, appends: list[Append]) -> list[None]:
        return tables.append(self.connection(), appends)


class SQLiteStore:
    """Keeps sessions in the file at `path`, which is created if need be. See `Store` for the methods.

    With `":memory:"`, sessions last as long as this object does.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.fspath(path):
            raise StoreError("The store's path is empty. Give a file's path, or ':memory:'.")
        self.path = None if os.fspath(path) == ":memory:" else Path(path).expanduser().resolve()
        self._name = str(self.path or ":memory:")
        self._lanes: list[_Lane] = []  # The writer's, then the reader's. In memory they are one.
        self._ownership: FileOwnership | MemoryOwnership | None = None
        self._memory: Connection | None = None

    def __repr__(self) -> str:
        return f"SQLiteStore({self._name!r})"

    async def open(self) -> None:
        if self._lanes:
            raise already_open()
        names = ["foldline-writer", "foldline-reader"] if self.path else ["foldline-store"]
        self._lanes = [_Lane(name, self._name) for name in names]
        try:
            await self._writer.worker.call(partial(self._connect_writer, self._writer)).result()
            if self.path:
                await self._reader.worker.call(partial(self._reader.connect, self.path)).result()
        except BaseException:
            await self.aclose()
            raise

    def _connect_writer(self, writer: _Lane) -> None:
        if self.path:
            writer.connect(self.path).executescript(tables.WRITER_SETUP)
            check_sessions(writer.connection(), self.path)
            self._ownership = FileOwnership(Path(f"{self.path}-owners"))
            return
        if self._memory is None:
            self._memory = connect(None)
            self._memory.executescript(tables.WRITER_SETUP)
            weakref.finalize(self, self._memory.close).atexit = False
        writer.db, self._ownership = self._memory, MemoryOwnership()

    async def aclose(self) -> None:
        lanes, self._lanes = self._lanes, []
        if not lanes:
            return
        # Both are told before either is awaited, so that not even asyncio's own cancellation can leave one running.
        stops = [lane.worker.stop(partial(self._disconnect, lane, lane is lanes[0])) for lane in lanes]
        with anyio.CancelScope(shield=True):
            for stop in stops:
                await stop.result()

    def _disconnect(self, lane: _Lane, is_writer: bool) -> None:
        if is_writer and self._ownership:
            self._ownership.close()
            self._ownership = None
        if lane.db and self.path:
            with _closing:
                lane.db.close()

    @property
    def _writer(self) -> _Lane:
        if not self._lanes:
            raise not_open()
        return self._lanes[0]

    @property
    def _reader(self) -> _Lane:
        if not self._lanes:
            raise not_open()
        return self._lanes[-1]

    async def own(self, session_id: str) -> bool:
        if not (self._lanes and self._ownership):
            raise not_open()
        try:
            return self._ownership.own(session_id)
        except OSError as error:
            raise explain(self._name, error) from error

    async def release(self, session_id: str) -> None:
        if self._lanes and self._ownership:
            self._ownership.release(session_id)

    async def head(self, session_id: str) -> Head:
        return await self._reader.run(tables.head, session_id)

    async def append(self, session_id: str, expected: Head, rows: Sequence[Row], blobs: Sequence[Blob] = ()) -> None:
        writer = self._writer
        await writer.worker.submit(writer.append, Append(session_id, expected, rows, blobs)).result()

    async def read(self, session_id: str, first: int, last: int) -> list[Row]:
        return await self._reader.run(tables.read, session_id, first, last)

    async def locate(self, session_id: str, label: str, last: int, limit: int) -> list[int]:
        return await self._reader.run(tables.locate, session_id, label, last, limit)

    async def read_blob(self, sha256: str) -> bytes | None:
        return await self._reader.run(tables.read_blob, sha256)

    async def indexed(self, session_id: str) -> int:
        return await self._reader.run(tables.indexed, session_id)

    async def index(
        self, session_id: str, after: int, through: Head, terms: Sequence[tuple[int, Sequence[str]]]
    ) -> None:
        salt, documents = await self._reader.run(tables.documents, session_id, terms)
        await self._writer.run(tables.index, session_id, after, through, salt, documents)

    async def find(self, session_id: str, terms: Sequence[str], limit: int) -> list[int]:
        return await self._reader.run(tables.find, session_id, terms, limit)

    async def fork(self, session_id: str, new_id: str, through: Head) -> None:
        await self._writer.run(tables.fork, session_id, new_id, through)

    async def delete(self, session_id: str) -> None:
        await self._writer.run(tables.delete, session_id)

    async def sessions(self, after: str, limit: int) -> list[SessionInfo]:
        return await self._reader.run(tables.sessions, after, limit)
