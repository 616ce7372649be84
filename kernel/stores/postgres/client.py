"""The event loop's side of an open store: it hands each call to a thread, and tries again until the call's deadline."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import anyio
from anyio.lowlevel import checkpoint
from anyio.to_thread import run_sync

from foldline.kernel.stores.base import FORMAT, Append, Head, StoreError
from foldline.kernel.stores.worker import Job, Worker, loop_caller

from . import statements
from .address import Address
from .attempts import SILENCE, Attempt, Setback, Signal
from .connections import Connection
from .memory_index import MemoryIndex
from .pool import POOL_SIZE
from .server import Server

T = TypeVar("T")

PATIENCE_SECONDS = 30.0  # Long enough for a restart or a failover, which must not cost a finished tool its result.
_FULL_SECONDS = 2.0  # The patience with a server that has no connection free, for all but appends.
_BULK_SECONDS = 300.0  # For the answer to a statement that copies, rewrites or deletes whole sessions.
_CLOSE_SECONDS = 2.0  # For the statements that are running when the store closes.
_PAUSE_SECONDS = (0.01, 0.25)  # The first and the longest pause between tries.
_SIGNAL_SECONDS = 5.0  # A signal that cannot be sent within this time is dropped.
_SIGNAL_BACKLOG = 32_000_000  # Bytes. While more than this waits to be sent, new signals are dropped.

_DOUBT = " A write that was under way may have been made, so read before repeating it."


class Client:
    """Belongs to the event loop and the process in which it is made.

    Attributes:
        receive: What to call with each signal.
        memory_index: Stands in for the search index while the store is read-only.
    """

    def __init__(self, address: Address) -> None:
        self.process = os.getpid()
        self.receive: Callable[[bytes], None] | None = None
        self.server = Server(address, partial(loop_caller(), self._hand_over))
        self.memory_index = MemoryIndex(self._has)
        self._address = address
        self._writer = Worker("foldline-writer", address.explain)
        # More threads than connections, because it is in the pool that a call's wait has a deadline.
        self._threads = anyio.CapacityLimiter(2 * POOL_SIZE)
        self._opening = anyio.Lock()
        self._closed = False
        self._signal_bytes_queued = 0  # In all. The event loop counts these, and the writer's thread the next.
        self._signal_bytes_taken = 0

    async def open(self, *, primary: bool = False) -> None:
        async with self._opening:
            await self._persist(lambda _: self._writer.call(partial(self.server.open, primary=primary)).result())

    async def aclose(self) -> None:
        """Let running statements finish if they do so soon, and then fail whatever is left."""
        self._closed, self.receive = True, None
        self.server.begin_closing()
        try:
            with anyio.move_on_after(_CLOSE_SECONDS, shield=True):
                await self._writer.stop(self.server.close).result()
        finally:
            self.server.cut()

    async def for_writing(self) -> Client:
        """Raise `StoreError` if the store is read-only, after looking whether it still is."""
        if not self.server.writable:
            cause = None
            try:
                await self.open(primary=True)
            except StoreError as error:
                cause = error
            if not self.server.writable:
                advice = "Connect to the primary server, as the role that owns the schema foldline."
                raise StoreError(f"The store {self._address.name} is read-only. {advice}") from cause
        return self

    async def version(self) -> int:
        """The schema's format. While this store is read-only, another may migrate it at any time."""
        return FORMAT if self.server.writable else int((await self.query(statements.VERSION, ()))[0][0])

    async def query(self, statement: str, arguments: Sequence[object] | Mapping[str, object]) -> list[tuple[Any, ...]]:
        """Run a statement that changes nothing."""

        def work(db: Connection) -> list[tuple[Any, ...]]:
            return db.execute(statement, arguments, binary=True).fetchall()

        return await self._persist(lambda attempt: self._pooled(attempt, work))

    async def _has(self, session_id: str, head: Head) -> bool:
        return await self._persist(
            lambda attempt: self._pooled(attempt, lambda db: statements.has(db, session_id, head))
        )

    async def write(self, work: Callable[[Connection, bool], T], *, bulk: bool = True) -> T:
        """Call `work` with a connection, and with whether an earlier call of it may have been committed."""
        await self.for_writing()
        return await self._persist(
            lambda attempt: self._pooled(attempt, lambda db: work(db, attempt.unsure)),
            extra_seconds=_BULK_SECONDS if bulk else 0.0,
            writes=True,
        )

    async def append(self, append: Append) -> bool:
        """Commit along with the others that are waiting. Gives `False` if the head has moved."""
        server, alone = self.server, False

        async def once(attempt: Attempt) -> bool:
            nonlocal alone
            if alone:
                return (await self._pooled(attempt, lambda db: server.append_with(db, [(attempt, append)])))[0]
            try:
                return await self._writer.submit(server.append, (attempt, append)).result()
            except Setback as setback:
                alone = setback.blocked  # So that a lock on one session holds up no other's commits.
                raise

        return await self._persist(once, writes=True, outwait_full=True)

    async def lock(self, session_id: str, awaited: int | None) -> tuple[bool, int | None]:
        """See `Server.lock`."""
        return await self._persist(
            lambda attempt: self._writer.submit(self.server.lock, (attempt, session_id, awaited)).result()
        )

    async def unlock(self, session_id: str) -> None:
        """It never fails. Cancellation ends the wait, and the session is still unlocked."""
        if job := self.unlock_soon(session_id):
            await job.result()

    def unlock_soon(self, session_id: str) -> Job[None] | None:
        self.server.ownership.wanted.discard(session_id)
        return None if self._closed else self._writer.submit(self.server.unlock, session_id)

    async def signal(self, message: bytes, to: str | None) -> None:
        """Queue a signal, without waiting for the server."""
        if self.server.writable and self._signal_bytes_queued - self._signal_bytes_taken < _SIGNAL_BACKLOG:
            self._signal_bytes_queued += len(message)
            self._writer.submit(self._send, Signal(time.monotonic() + _SIGNAL_SECONDS, message, to))
        await checkpoint()

    def _send(self, signals: list[Signal]) -> list[None]:
        self._signal_bytes_taken += sum(len(signal.message) for signal in signals)
        return self.server.send(signals)

    def _hand_over(self, message: bytes) -> None:
        try:
            if self.receive:
                self.receive(message)
        except Exception:  # It would end the whole of a trio program.
            logging.getLogger("foldline").exception("A signal could not be handled.")

    async def _pooled(self, attempt: Attempt, work: Callable[[Connection], T]) -> T:
        try:
            return await run_sync(self.server.pooled, attempt, work, limiter=self._threads, abandon_on_cancel=True)
        except StoreError:
            raise
        except Exception as error:
            raise self._address.explain(error) from error

    async def _persist(
        self,
        once: Callable[[Attempt], Awaitable[T]],
        *,
        extra_seconds: float = 0.0,
        writes: bool = False,
        outwait_full: bool = False,
    ) -> T:
        """Call `once` until it ends in anything but a `Setback`, or time is up, or the store closes."""
        started, pause = time.monotonic(), _PAUSE_SECONDS[0]
        attempt, why, cause = Attempt(started + PATIENCE_SECONDS, extra_seconds), SILENCE, None
        while not self._closed:
            try:
                return await once(attempt)
            except Setback as setback:
                attempt.unsure = attempt.unsure or (writes and setback.sent)
                if str(setback) != SILENCE:  # The last try often just runs out of time, which says less.
                    why, cause = str(setback), setback.__cause__
                patience = _FULL_SECONDS if setback.full and not outwait_full else PATIENCE_SECONDS
            except StoreError as error:
                if attempt.unsure:
                    raise StoreError(f"{error}{_DOUBT}") from error.__cause__
                raise
            if time.monotonic() > started + patience:
                raise StoreError(
                    f"The store {self._address.name} is unreachable: {why}.{_DOUBT * attempt.unsure}"
                ) from cause
            await anyio.sleep(pause)
            pause = min(2 * pause, _PAUSE_SECONDS[1])
        raise StoreError(f"The store {self._address.name} was closed before it answered.{_DOUBT * attempt.unsure}")
