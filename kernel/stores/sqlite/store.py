"""The store for one machine: a SQLite file that any number of processes share, or a database in memory."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from sqlite3 import Connection
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import anyio

from foldline.kernel.stores.base import (
    FORMAT,
    NO_FILTER,
    Append,
    Blob,
    Head,
    NotScrubbed,
    Order,
    Rewrite,
    Row,
    SessionInfo,
    StoreError,
    already_open,
    not_open,
)
from foldline.kernel.stores.worker import Worker, loop_caller

from . import listing, schema, tables
from .errors import explain, opened_before_fork, read_only
from .file import Database, FileDatabase, MemoryDatabase, ReadOnlyDatabase, Work, open_file
from .locks import Busy
from .ownership import Ownership
from .paths import store_path
from .scrub import scrub
from .signals import Signals, new_address

P = ParamSpec("P")
T = TypeVar("T")


class _Erasure(NamedTuple):
    """A write that must be followed by a scrub. `outcome` says what it did, for an error that comes after it."""

    work: Work[None]
    outcome: str


class _Lane:
    """A thread, and the connection that it makes when it first needs one."""

    def __init__(self, role: str, store: str, connect: Callable[[], Database]) -> None:
        self._connect = connect
        self.worker = Worker(f"foldline-{role}", partial(explain, store))
        self.connected: Database | None = None

    def database(self) -> Database:
        self.connected = self.connected or self._connect()
        return self.connected

    async def read(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.worker.call(lambda: self.database().read(lambda db: work(db, *args, **kwargs))).result()

    async def write(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.worker.call(lambda: self.database().write(lambda db: work(db, *args, **kwargs))).result()

    def append(self, appends: list[Append]) -> list[None]:
        return self.database().write(lambda db: tables.append(db, appends))

    def set_metadata(self, updates: list[tuple[str, Mapping[str, str | None]]]) -> list[bool]:
        return self.database().write(lambda db: listing.set_metadata(db, updates))

    def erase(self, erasures: list[_Erasure]) -> list[StoreError | None]:
        """Commit each, and scrub once for all. Errors are returned, since raising would have the work done again."""
        database = self.database()
        errors = [self._attempt(partial(database.write, erasure.work)) for erasure in erasures]
        if all(errors) or not isinstance(database, FileDatabase):
            return errors
        try:
            scrub(database)
        except Exception as cause:
            why = "a backup or another program is reading the store" if isinstance(cause, Busy) else cause
            for place, erasure in enumerate(erasures):
                errors[place] = errors[place] or NotScrubbed(
                    f"{erasure.outcome} still in the store's files ({why}). The next delete or redaction removes "
                    "them, so repeat this one later."
                )
        return errors

    def _attempt(self, work: Callable[[], None]) -> StoreError | None:
        try:
            work()
        except Exception as cause:
            return self.worker.error_for(cause)
        return None


class _Open:
    """All that an open store holds. In memory or on a read-only file, one lane does everything."""

    def __init__(self, writer: _Lane) -> None:
        self.process = os.getpid()
        self.writer = self.reader = writer
        self.eraser: _Lane | None = None  # A scrub reads the whole file, so it has a lane of its own.
        self.ownership: Ownership | None = None
        self.signals: Signals | None = None
        self.read_only = False
        self.shared = False


class SQLiteStore:
    """Keeps sessions in a SQLite file, which any number of processes on one machine can share.

    See `Store` for the methods. If the file or its folder is read-only, the store can be read and searched, and each
    write raises `StoreError`. A process that is forked while a store is open cannot use that file.

    Args:
        path: The file, which is created if need be. With `":memory:"`, sessions last as long as this object does.

    Raises:
        StoreError: `path` is empty, or is plainly something else, such as a connection string.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = store_path(path)
        self._name = str(self.path or ":memory:")
        self._address = new_address()
        self._state: _Open | None = None
        self._memory: MemoryDatabase | None = None

    def __repr__(self) -> str:
        return f"SQLiteStore({self._name!r})"

    # Opening and closing

    async def open(self) -> None:
        if self._state:
            raise already_open() if self._state.process == os.getpid() else opened_before_fork(self._name)
        connect = partial(_open_prepared, self.path) if self.path else self._open_memory
        state = self._state = _Open(_Lane("writer", self._name, connect))
        self._address = new_address()
        try:
            database = await state.writer.worker.call(state.writer.database).result()
            if isinstance(database, FileDatabase):
                state.reader = _Lane("reader", self._name, database.another)
                await state.reader.worker.call(state.reader.database).result()
        except BaseException:
            await self.aclose()
            raise
        state.read_only, state.shared = isinstance(database, ReadOnlyDatabase), isinstance(database, FileDatabase)
        state.ownership = Ownership(database.owners)

    def _open_memory(self) -> Database:
        if self._memory is None:
            self._memory = MemoryDatabase()
            self._memory.db.executescript(tables.WRITER_SETUP)
            weakref.finalize(self, self._memory.close).atexit = False
        return self._memory

    async def aclose(self) -> None:
        state, self._state = self._state, None
        if state is None or state.process != os.getpid():  # A forked child has none of the threads.
            return
        # All are told before any is awaited, so that not even asyncio's own cancellation can leave one running.
        lanes = {state.writer, state.reader, state.eraser or state.writer}
        stops = [lane.worker.stop(partial(self._disconnect, state, lane)) for lane in lanes]
        with anyio.CancelScope(shield=True):
            for stop in stops:
                await stop.result()

    def _disconnect(self, state: _Open, lane: _Lane) -> None:
        if lane is state.writer and state.signals:
            state.signals.close()
        if lane.connected and self.path:
            lane.connected.close()

    @property
    def _open(self) -> _Open:
        if self._state is None or self._state.ownership is None:
            raise not_open()
        if self._state.process != os.getpid():
            raise opened_before_fork(self._name)
        return self._state

    # Ownership

    def _with_ownership(self, ask: Callable[[Ownership], T]) -> T:
        ownership = self._open.ownership
        assert ownership
        try:
            return ask(ownership)
        except OSError as error:
            raise explain(self._name, error) from error

    async def own(self, session_id: str) -> bool:
        if self._open.read_only:
            raise read_only(self._name)
        return self._with_ownership(lambda ownership: ownership.own(session_id))

    async def release(self, session_id: str) -> None:
        if self._state and self._state.ownership and self._state.process == os.getpid():
            self._state.ownership.release(session_id)

    async def owned(self, session_ids: Sequence[str]) -> set[str]:
        return self._with_ownership(lambda ownership: ownership.owned(session_ids))

    # The log

    async def head(self, session_id: str) -> Head:
        return await self._open.reader.read(tables.head, session_id)

    async def append(
        self,
        session_id: str,
        expected: Head,
        rows: Sequence[Row],
        blobs: Sequence[Blob] = (),
        status: str | None = None,
        parent: str = "",
    ) -> None:
        writer = self._open.writer
        await writer.worker.submit(writer.append, Append(session_id, expected, rows, blobs, status, parent)).result()

    async def read(
        self, session_id: str, first: int, last: int, max_bytes: int | None = None, skip: Sequence[int] = ()
    ) -> list[Row]:
        return await self._open.reader.read(tables.read, session_id, first, last, max_bytes, skip)

    async def locate(self, session_id: str, label: str, last: int, limit: int) -> list[int]:
        return await self._open.reader.read(tables.locate, session_id, label, last, limit)

    async def read_blob(self, sha256: str) -> bytes | None:
        return await self._open.reader.read(tables.read_blob, sha256)

    async def fork(self, session_id: str, new_id: str, through: Head, status: str = "") -> None:
        await self._open.writer.write(tables.fork, session_id, new_id, through, status)

    async def relatives(self, session_id: str) -> list[str]:
        return await self._open.reader.read(tables.relatives, session_id)

    async def delete(self, *session_ids: str) -> None:
        work = partial(tables.delete, session_ids=session_ids)
        await self._erase(_Erasure(work, "The session is deleted, but its bytes are"))

    async def rewrite(self, rewrites: Sequence[Rewrite]) -> None:
        work = partial(tables.rewrite, rewrites=rewrites)
        await self._erase(_Erasure(work, "The text is replaced in the log, but its old bytes are"))

    async def _erase(self, erasure: _Erasure) -> None:
        state = self._open
        if state.eraser is None and isinstance(database := state.writer.connected, FileDatabase):
            state.eraser = _Lane("eraser", self._name, database.another)
        lane = state.eraser or state.writer
        if error := await lane.worker.submit(lane.erase, erasure).result():
            raise error

    # The list of sessions

    async def info(self, session_id: str) -> SessionInfo | None:
        return await self._open.reader.read(listing.info, session_id)

    async def sessions(
        self,
        after: str | SessionInfo,
        limit: int,
        *,
        where: Mapping[str, str] = NO_FILTER,
        statuses: Sequence[str] = (),
        order: Order = "id",
        subagents: bool = False,
    ) -> list[SessionInfo]:
        wanted = listing.Filter(where, statuses, subagents)
        return await self._open.reader.read(listing.sessions, after, limit, wanted, order)

    async def set_metadata(self, session_id: str, changes: Mapping[str, str | None]) -> bool:
        writer = self._open.writer
        return await writer.worker.submit(writer.set_metadata, (session_id, changes)).result()

    # The search index

    async def read_index(self, session_id: str, keys: Sequence[int]) -> dict[int, bytes]:
        return await self._open.reader.read(tables.read_index, session_id, keys)

    async def write_index(
        self, session_id: str, through: Head, expected: bytes | None, pages: Mapping[int, bytes | None]
    ) -> bool:
        state = self._open
        run = state.writer.read if state.read_only else state.writer.write  # There, the index is kept in memory.
        return await run(tables.write_index, session_id, through, expected, pages)

    # Signals

    @property
    def address(self) -> str:
        return self._address

    def listen(self, receive: Callable[[bytes], None]) -> None:
        state, call_soon = self._open, loop_caller()

        def deliver(message: bytes) -> None:
            try:
                if self._state is state:
                    receive(message)
            except Exception:  # It would end the whole of a trio program.
                logging.getLogger("foldline").exception("A signal could not be handled.")

        self._with_signals(lambda signals: signals.listen(partial(call_soon, deliver)))

    async def signal(self, message: bytes, to: str | None = None) -> None:
        self._with_signals(lambda signals: signals.send(message, to))
        await anyio.lowlevel.checkpoint()

    def _with_signals(self, use: Callable[[Signals], None]) -> None:
        """A store with nowhere to put a socket still keeps sessions, so that is a warning, given once."""
        state = self._open
        if not (state.shared and self.path):
            return
        try:
            state.signals = state.signals or Signals(self.path, self._address)
            use(state.signals)
        except OSError as error:
            state.shared = False
            logging.getLogger("foldline").warning(
                "Stop, steering and live text cannot reach other processes on the store %s: %s", self._name, error
            )


def _open_prepared(path: Path) -> Database:
    """A connection to the store at `path` that has been checked, brought to today's format and made ready to write."""
    database = open_file(path)
    try:
        database.read(lambda db: schema.check_sessions(db, path))
        version = database.read(lambda db: schema.format_of(db, path))
        if isinstance(database, ReadOnlyDatabase):
            database.read(lambda db: schema.overlay(db, version))
            return database
        if version < FORMAT:
            survey = database.read(lambda db: schema.survey(db, {}))
            database.write(lambda db: schema.migrate(db, survey))
        database.read(schema.refresh)
        database.read(lambda db: db.executescript(tables.WRITER_SETUP))
    except BaseException:
        database.close()
        raise
    return database
