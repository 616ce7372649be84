"""The store for many machines. It uses psycopg's blocking API in threads, since the async one needs asyncio."""

from __future__ import annotations

import importlib
import math
import os
from collections.abc import Callable, Mapping, Sequence
from itertools import starmap
from typing import TYPE_CHECKING, Any

import anyio

from foldline.kernel.stores.base import (
    EMPTY,
    FORMAT,
    NO_FILTER,
    Append,
    Blob,
    Head,
    Order,
    Rewrite,
    Row,
    SessionInfo,
    StoreError,
    already_open,
    fork_refused,
    head_moved,
    not_open,
)
from foldline.kernel.stores.sqlite.ownership import lock_key

from . import statements

if TYPE_CHECKING:
    from .client import Client
    from .connections import Connection

# A session with an unfinished turn and no lock has a worker that is either dead or about to retake the lock, which
# takes it a twentieth of a second and one connection. Only waiting tells which.
GRACE_SECONDS = 0.5


class PostgresStore:
    """Keeps sessions in the schema `foldline` of a PostgreSQL database. See `Store` for the methods.

    Opening creates or migrates the schema. A call waits up to 30 s for a server that is down, blocked or silent, and
    then raises `StoreError`. Cancellation ends the wait at once. A read-only server can be opened and read.

    Args:
        url: A `postgresql://` URL, or a libpq keyword string such as `"host=db dbname=app"`. It must lead to the
            server itself or to a pooler in session mode. Its password appears in no error and no `repr`.

    Raises:
        StoreError: The address is malformed, or psycopg is not installed.
    """

    def __init__(self, url: str) -> None:
        try:
            importlib.import_module("psycopg")
        except ImportError as error:
            raise StoreError("The PostgreSQL store needs psycopg, so install foldline[postgres].") from error
        from .address import Address

        self._address = Address(url)
        self._opened: Client | None = None

    def __repr__(self) -> str:
        return f"PostgresStore({self._address.name!r})"

    @property
    def _is_open(self) -> bool:
        return self._opened is not None and self._opened.process == os.getpid()

    @property
    def _client(self) -> Client:
        if self._opened is None:
            raise not_open()
        if not self._is_open:
            raise StoreError("This store was opened before the process forked. Open a new kernel in the child.")
        return self._opened

    async def open(self) -> None:
        from .client import Client

        if self._is_open:
            raise already_open()
        self._opened = Client(self._address)
        try:
            await self._opened.open()
        except BaseException:
            await self.aclose()
            raise

    async def aclose(self) -> None:
        client = self._client if self._is_open else None
        self._opened = None
        if client:
            await client.aclose()

    # Ownership

    async def own(self, session_id: str) -> bool:
        client = await self._client.for_writing()
        server, owned = client.server, False
        if session_id in server.ownership.wanted:
            return False
        server.ownership.wanted.add(session_id)
        try:
            owned, last_worker = await client.lock(session_id, None)
            if last_worker:
                await anyio.sleep(GRACE_SECONDS)
                owned, _ = await client.lock(session_id, last_worker)
                server.give_up_on({last_worker} if owned else set())
        except BaseException:
            client.unlock_soon(session_id)  # The lock may yet be taken, with nobody left to release it.
            raise
        if not owned:
            server.ownership.wanted.discard(session_id)
        return owned

    async def release(self, session_id: str) -> None:
        if self._is_open and session_id in self._client.server.ownership.wanted:
            await self._client.unlock(session_id)

    async def owned(self, session_ids: Sequence[str]) -> set[str]:
        client, names = self._client, list(session_ids)
        if not names or await client.version() < FORMAT:
            return set()
        arguments = list(map(lock_key, names)), names
        found = await client.query(statements.OWNED, arguments)
        if doubtful := {
            worker for _, locked, worker in found if worker and not (locked or client.server.is_gone(worker))
        }:
            await anyio.sleep(GRACE_SECONDS)
            found = await client.query(statements.OWNED, arguments)
            client.server.give_up_on(doubtful.intersection(worker for _, locked, worker in found if not locked))
        return {name for name, locked, _ in found if locked or client.server.ownership.is_retaking(name)}

    # The log

    async def head(self, session_id: str) -> Head:
        return next(starmap(Head, await self._client.query(statements.HEAD, [session_id])), EMPTY)

    async def append(
        self,
        session_id: str,
        expected: Head,
        rows: Sequence[Row],
        blobs: Sequence[Blob] = (),
        status: str | None = None,
        parent: str = "",
    ) -> None:
        client = await self._client.for_writing()
        if not await client.append(Append(session_id, expected, rows, blobs, status, parent)):
            raise head_moved(session_id)

    async def read(
        self, session_id: str, first: int, last: int, max_bytes: int | None = None, skip: Sequence[int] = ()
    ) -> list[Row]:
        skipped = [seq for seq in skip if first <= seq <= last]
        statement = statements.read(limited=max_bytes is not None, skipping=bool(skipped))
        arguments = {"id": session_id, "first": first, "last": last, "max_bytes": max_bytes, "skip": skipped}
        return list(starmap(Row, await self._client.query(statement, arguments)))

    async def locate(self, session_id: str, label: str, last: int, limit: int) -> list[int]:
        arguments = {"id": session_id, "label": label, "last": last, "limit": limit}
        return [seq for (seq,) in await self._client.query(statements.LOCATE, arguments)]

    async def read_blob(self, sha256: str) -> bytes | None:
        return next((data for (data,) in await self._client.query(statements.READ_BLOB, [sha256])), None)

    async def fork(self, session_id: str, new_id: str, through: Head, status: str = "") -> None:
        def work(db: Connection, unsure: bool) -> bool:
            arguments = session_id, new_id, through.count, through.digest, status
            return _value(db, statements.FORK, arguments) or (unsure and statements.has(db, new_id, through))

        if not await self._client.write(work):
            raise fork_refused(session_id, new_id)

    async def delete(self, *session_ids: str) -> None:
        await self._client.write(lambda db, _: db.execute(statements.DELETE, [list(session_ids)]))

    async def rewrite(self, rewrites: Sequence[Rewrite]) -> None:
        def work(db: Connection, unsure: bool) -> str | None:
            moved: str | None = _value(db, statements.REWRITE, statements.rewrite_arguments(rewrites))
            made = unsure and all(statements.has(db, one.session_id, statements.new_head(one)) for one in rewrites)
            return None if made else moved

        if rewrites and (moved := await self._client.write(work)) is not None:
            raise head_moved(moved)

    # The list of sessions

    async def info(self, session_id: str) -> SessionInfo | None:
        statement = statements.info(await self._client.version())
        return next(starmap(SessionInfo, await self._client.query(statement, [session_id])), None)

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
        cursor = await self.info(after) if order == "recent" and after and isinstance(after, str) else after
        if cursor is None:
            return []
        arguments = {
            "after": cursor if isinstance(cursor, str) else cursor.session_id,
            "after_time": math.inf if isinstance(cursor, str) else cursor.updated_at,
            "where": statements.as_json(where),
            "statuses": list(statuses),
            "kinds": [False, True] if subagents else [False],
            "limit": limit,
        }
        statement = statements.sessions(await self._client.version(), order)
        return list(starmap(SessionInfo, await self._client.query(statement, arguments)))

    async def relatives(self, session_id: str) -> list[str]:
        if await self._client.version() < FORMAT:
            return []
        return sorted(name for (name,) in await self._client.query(statements.RELATIVES, {"id": session_id}))

    async def set_metadata(self, session_id: str, changes: Mapping[str, str | None]) -> bool:
        arguments = session_id, statements.as_json(changes)
        return bool(await self._client.write(lambda db, _: _value(db, statements.SET_METADATA, arguments), bulk=False))

    # The search index

    async def read_index(self, session_id: str, keys: Sequence[int]) -> dict[int, bytes]:
        if not self._client.server.writable:
            return await self._client.memory_index.read(session_id, keys)
        found = await self._client.query(statements.READ_INDEX, {"id": session_id, "keys": list(keys)})
        return {key: page for key, page in found if page is not None}

    async def write_index(
        self, session_id: str, through: Head, expected: bytes | None, pages: Mapping[int, bytes | None]
    ) -> bool:
        def work(db: Connection, unsure: bool) -> bool:
            put = {key: page for key, page in pages.items() if page is not None}
            changes = list(pages.keys() - put.keys()), list(put), list(put.values())
            if _value(db, statements.WRITE_INDEX, (session_id, through.count, through.digest, expected, *changes)):
                return True
            first_page = {"id": session_id, "keys": [0]}
            return unsure and 0 in put and db.execute(statements.READ_INDEX, first_page).fetchall() == [(0, put[0])]

        if not self._client.server.writable:
            return await self._client.memory_index.write(session_id, through, expected, pages)
        return await self._client.write(work)

    # Signals

    @property
    def address(self) -> str:
        return self._client.server.ownership.address

    def listen(self, receive: Callable[[bytes], None]) -> None:
        self._client.receive = receive

    async def signal(self, message: bytes, to: str | None = None) -> None:
        await self._client.signal(message, to)


def _value(db: Connection, statement: str, arguments: Sequence[object]) -> Any:
    [(value,)] = db.execute(statement, arguments).fetchall()
    return value
