"""The store for many machines. It uses psycopg's blocking API in threads, since the async one needs asyncio."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import anyio
from anyio.to_thread import run_sync

from foldline.kernel.stores.base import (
    EMPTY,
    Append,
    Blob,
    Head,
    Row,
    SessionInfo,
    StoreError,
    already_open,
    fork_refused,
    head_moved,
    not_open,
)
from foldline.kernel.stores.worker import Worker

from . import tables

if TYPE_CHECKING:
    from .server import Server

T = TypeVar("T")


class _Open(NamedTuple):
    server: Server
    writer: Worker
    threads: anyio.CapacityLimiter


class PostgresStore:
    """Keeps sessions in the schema `foldline` of a database, creating it if need be. See `Store` for the methods."""

    def __init__(self, url: str) -> None:
        try:
            from .server import Address
        except ImportError as error:
            raise StoreError("The PostgreSQL store needs psycopg, so install foldline[postgres].") from error
        self._address = Address(url)
        self._state: _Open | None = None

    def __repr__(self) -> str:
        return f"PostgresStore({self._address.name!r})"

    @property
    def _open(self) -> _Open:
        if self._state is None:
            raise not_open()
        return self._state

    async def open(self) -> None:
        from .server import POOL_SIZE, Server

        if self._state:
            raise already_open()
        server, writer = Server(self._address), Worker("foldline-writer", self._address.explain)
        self._state = _Open(server, writer, anyio.CapacityLimiter(POOL_SIZE))
        try:
            await writer.call(server.open).result()
        except BaseException:
            await self.aclose()
            raise

    async def aclose(self) -> None:
        state, self._state = self._state, None
        if state:
            state.server.closing.set()
            with anyio.CancelScope(shield=True):
                await state.writer.stop(state.server.close).result()

    async def _pooled(self, work: Callable[..., T], *arguments: object) -> T:
        threads = self._open.threads
        try:
            return await run_sync(work, *arguments, limiter=threads, abandon_on_cancel=True)
        except StoreError:
            raise
        except Exception as error:
            raise self._address.explain(error) from error

    async def _query(self, statement: str, *arguments: object) -> list[tuple[Any, ...]]:
        return await self._pooled(self._open.server.query, statement, *arguments)

    async def own(self, session_id: str) -> bool:
        server, writer, _ = self._open
        if session_id in server.wanted:
            return False
        server.wanted.add(session_id)
        try:
            owned = await writer.submit(server.settle, session_id).result()
        except BaseException:
            server.wanted.discard(session_id)
            writer.submit(server.settle, session_id)  # The lock may yet be taken, with nobody left to release it.
            raise
        if not owned:
            server.wanted.discard(session_id)
        return owned

    async def release(self, session_id: str) -> None:
        if self._state and session_id in self._state.server.wanted:
            server, writer, _ = self._state
            server.wanted.discard(session_id)
            with suppress(StoreError):  # The connection is lost, and the lock with it.
                await writer.submit(server.settle, session_id).result()

    async def head(self, session_id: str) -> Head:
        return next((Head(*row) for row in await self._query(tables.HEAD, session_id)), EMPTY)

    async def append(self, session_id: str, expected: Head, rows: Sequence[Row], blobs: Sequence[Blob] = ()) -> None:
        server, writer, _ = self._open
        if not await writer.submit(server.append, Append(session_id, expected, rows, blobs)).result():
            raise head_moved(session_id)

    async def read(self, session_id: str, first: int, last: int) -> list[Row]:
        return [Row(*row) for row in await self._query(tables.READ, session_id, first, last)]

    async def locate(self, session_id: str, label: str, last: int, limit: int) -> list[int]:
        return [seq for (seq,) in await self._query(tables.LOCATE, session_id, label, label, last, limit)]

    async def read_blob(self, sha256: str) -> bytes | None:
        return next((data for (data,) in await self._query(tables.READ_BLOB, sha256)), None)

    async def indexed(self, session_id: str) -> int:
        return next((seq for (seq,) in await self._query(tables.INDEXED, session_id)), 0)

    async def index(
        self, session_id: str, after: int, through: Head, terms: Sequence[tuple[int, Sequence[str]]]
    ) -> None:
        await self._pooled(self._open.server.index, session_id, after, through, terms)

    async def find(self, session_id: str, terms: Sequence[str], limit: int) -> list[int]:
        if not terms:
            return []
        return [
            seq for (seq,) in await self._query(tables.FIND, tables.term_array(session_id, terms), session_id, limit)
        ]

    async def fork(self, session_id: str, new_id: str, through: Head) -> None:
        if not await self._pooled(self._open.server.fork, session_id, new_id, through):
            raise fork_refused(session_id, new_id)

    async def delete(self, session_id: str) -> None:
        await self._query(tables.DELETE, session_id)

    async def sessions(self, after: str, limit: int) -> list[SessionInfo]:
        return [SessionInfo(*row) for row in await self._query(tables.SESSIONS, after, limit)]
