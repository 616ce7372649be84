"""Lets a call that reaches one process act on a turn that runs in another, through the store's signals.

A turn that nobody else follows sends nothing. Signals can be lost, so a request is repeated until it is answered, and
a reader's interest is renewed for as long as it reads. A reader that has missed some updates starts the reply afresh.
"""

from __future__ import annotations

import contextvars
import itertools
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import anyio
import msgspec
from anyio.streams.memory import MemoryObjectReceiveStream

from foldline.kernel.errors import InUseElsewhere
from foldline.kernel.ids import new_id
from foldline.kernel.stores.base import Store, StoreError
from foldline.runtime.errors import FoldlineError
from foldline.runtime.log.events import Event
from foldline.runtime.updates import TextReset

from .feed import Feed, Logged
from .follow import join
from .registry import Registry
from .signals import Following, LiveUpdate, Reply, Request, Signal, Updates, decode, encode
from .supervisor import Supervisor

_REPLY_SECONDS = 0.1  # How long one request waits for its reply.
_RENEW_SECONDS = 1.0
_FORGET_SECONDS = 10.0  # A reader that has not been renewed for this long has left, or its process has died.
_BATCH = 500  # Updates in one signal.


@dataclass
class _Asked:
    reply: Reply | None = None
    answered: anyio.Event = field(default_factory=anyio.Event)


@dataclass
class _Reader:
    """One in this process that follows turns in others."""

    session_id: str
    feed: Feed
    id: str = ""  # It has none until it asks for updates, and gets a new one when it starts afresh.
    received: Counter[str] = field(default_factory=Counter)  # How many `Updates` have come, from each address.


class Peers:
    """`serve` does what a request asks for the turn that is running here, and says whether that worked."""

    def __init__(
        self,
        store: Store,
        registry: Registry,
        supervisor: Supervisor,
        serve: Callable[[Request], Awaitable[bool]],
        on_crash: Callable[[Exception], None],
    ) -> None:
        self._store, self._registry, self._serve = store, registry, serve
        self._start_task = partial(supervisor.start, contextvars.copy_context(), on_crash=on_crash)
        self._asked: dict[str, _Asked] = {}
        self._serving: set[str] = set()
        self._readers: dict[str, _Reader] = {}
        self._renewing: anyio.CancelScope | None = None
        self._relays: dict[str, anyio.CancelScope] = {}  # For the readers elsewhere.
        self._is_closed = False
        # The store calls back from the bare event loop, where anyio can start no task, so a task does the rest.
        self._inbox, inbox = anyio.create_memory_object_stream[bytes](math.inf)
        store.listen(self._post)
        self._start_task(partial(self._listen, inbox))

    def close(self) -> None:
        self._is_closed = True
        self._inbox.close()
        for scope in (self._renewing, *self._relays.values()):
            if scope:
                scope.cancel()

    async def _send(self, signal: Signal, to: str | None = None) -> None:
        with suppress(StoreError):  # It is as if the signal were lost.
            await self._store.signal(encode(signal), to)

    def _post(self, data: bytes) -> None:
        with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            self._inbox.send_nowait(data)

    async def _listen(self, inbox: MemoryObjectReceiveStream[bytes]) -> None:
        with inbox:
            async for data in inbox:
                self._receive(data)

    def _receive(self, data: bytes) -> None:
        try:
            signal = None if self._is_closed else decode(data)
        except msgspec.MsgspecError:
            return  # It is from some other release.
        match signal:
            case Request() if (actor := self._registry.find(signal.session_id)) and actor.core.running:
                self._start_task(partial(self._answer, signal))
            case Reply() if (asked := self._asked.get(signal.request_id)) and not asked.answered.is_set():
                asked.reply = signal
                if signal.is_final:
                    asked.answered.set()
            case Following():
                for reader, session_id in signal.readers.items():
                    self._renew_relay(signal.sender, reader, session_id)
            case Updates() if signal.reader in self._readers:
                self._deliver(self._readers[signal.reader], signal)

    # Requests

    @contextmanager
    def asking(self, request: Request) -> Iterator[Callable[[], Awaitable[Reply | None]]]:
        """Gives a function that sends `request`, waits a moment, and returns any reply that has come."""
        asked = self._asked[request.request_id] = _Asked()

        async def ask() -> Reply | None:
            if not asked.answered.is_set():
                asked.reply = None
                await self._send(request)
                with anyio.move_on_after(_REPLY_SECONDS):
                    await asked.answered.wait()
            return asked.reply

        try:
            yield ask
        finally:
            del self._asked[request.request_id]

    async def _answer(self, request: Request) -> None:
        if request.request_id in self._serving:
            return await self._send(Reply(request.request_id, is_final=False), request.sender)
        self._serving.add(request.request_id)
        try:
            reply = Reply(request.request_id, succeeded=await self._serve(request))
        except InUseElsewhere:
            return None  # The turn has just ended, and the sender will find whoever has the session now.
        except Exception as error:
            reply = Reply.of_error(request.request_id, error)
        finally:
            self._serving.discard(request.request_id)
        return await self._send(reply, request.sender)

    # Readers here

    @contextmanager
    def reader(self, session_id: str, feed: Feed) -> Iterator[Callable[[], None]]:
        """Gives a function that has other kernels send the session's updates to `feed`, until the block ends."""
        reader = _Reader(session_id, feed)

        def ask_others() -> None:
            if not (reader.id or self._is_closed):
                self._announce(reader)

        try:
            yield ask_others
        finally:
            self._readers.pop(reader.id, None)

    def _announce(self, reader: _Reader) -> None:
        """To the others a new id is a new reader, which they first send the whole reply in progress."""
        self._readers.pop(reader.id, None)
        reader.id, reader.received = new_id("reader"), Counter()
        self._readers[reader.id] = reader
        self._start_task(partial(self._send, Following(self._store.address, {reader.id: reader.session_id})))
        if not self._renewing:
            self._renewing = anyio.CancelScope()
            self._start_task(partial(self._keep_renewing, self._renewing))

    def _deliver(self, reader: _Reader, signal: Updates) -> None:
        if signal.number == reader.received[signal.sender]:
            reader.received[signal.sender] += 1
            for update in signal.updates:
                reader.feed.put(update)
            return
        # Some were lost, or the sender had given this reader up and has begun again. Either way the text is wrong.
        actor = self._registry.find(reader.session_id)
        if not (actor and actor.core.running):  # The text of a turn that runs here did not come by signal.
            reader.feed.put(TextReset())
        self._announce(reader)

    async def _keep_renewing(self, scope: anyio.CancelScope) -> None:
        try:
            with scope:
                while self._readers:
                    await anyio.sleep(_RENEW_SECONDS)
                    if sessions := {reader.id: reader.session_id for reader in self._readers.values()}:
                        await self._send(Following(self._store.address, sessions))
        finally:
            self._renewing = None

    # Readers elsewhere

    def _renew_relay(self, address: str, reader: str, session_id: str) -> None:
        if reader not in self._relays:
            self._relays[reader] = anyio.CancelScope()
            self._start_task(partial(self._relay, address, reader, session_id))
        self._relays[reader].deadline = anyio.current_time() + _FORGET_SECONDS

    async def _relay(self, address: str, reader: str, session_id: str) -> None:
        """Every kernel relays, since the session's next turn may run in any of them."""
        feed, numbers = Feed(), itertools.count()
        try:
            # A relay that falls too far behind ends, and the reader's next renewal starts another.
            with self._relays[reader], suppress(FoldlineError), self._registry.lease(session_id) as actor:
                join(actor.core, feed)
                try:
                    while not feed.closed:
                        await feed.wait()
                        if batch := _take_batch(feed):
                            await self._send(Updates(reader, self._store.address, next(numbers), batch), address)
                finally:
                    actor.core.feeds.remove(feed)
        finally:
            del self._relays[reader]


def _take_batch(feed: Feed) -> list[LiveUpdate]:
    batch: list[LiveUpdate] = []
    while len(batch) < _BATCH and (update := feed.take()):
        batch.append(Logged(update.seq) if isinstance(update, Event) else update)
    return batch
