"""Reads a response's body, within limits of size and of time."""

from __future__ import annotations

import codecs
import math
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing

import anyio
import httpx
from httpx_sse import EventSource

from foldline.providers.errors.response import classify_error
from foldline.runtime.errors import ProviderError
from foldline.runtime.provider import Emit
from foldline.runtime.refusals.classify import IN_A_STREAM

from .connections import FAILURES, Answer
from .reader import ErrorEvent, StreamReader

MAX_RESPONSE_BYTES = 256 * 2**20  # 128,000 tokens, each in an event of its own, take about 40 MB.
_MAX_ERROR_BYTES = 2**20
_LINGER_SECONDS = 1.0  # How long a server may take to end the response after the reply's last event.
_KEEP_ALIVES = ("ping", "keepalive")
_ENCODING = "utf-8-sig"  # JSON and event streams are UTF-8 whatever the header says, and may have a BOM.
_EVENT_STREAM = httpx.Headers({"content-type": "text/event-stream"})
QUOTED = 200  # Characters of a malformed answer that an error shows.


class Stalled(Exception):
    """The server keeps the connection alive, but has sent nothing of the reply for too long."""


class _EventStream(httpx.Response):
    """Hands text straight to httpx-sse. An ordinary response would pass each piece through four more generators."""

    def __init__(self, pieces: AsyncIterator[str]) -> None:
        self.headers, self._pieces = _EVENT_STREAM, pieces

    def aiter_text(self, chunk_size: int | None = None) -> AsyncIterator[str]:
        return self._pieces


class ResponseBody:
    """The socket's timeout notices silence. This notices a server that sends only comments, pings or blank lines."""

    def __init__(self, answer: Answer, idle_timeout: float, redact: Callable[[str], str]) -> None:
        self._answer, self._idle_timeout, self._redact = answer, idle_timeout, redact
        self._progressed = False  # Something of the reply came in the latest chunk.

    async def text(self) -> str:
        pieces = []
        async for piece in self._pieces():
            pieces.append(piece)
            self._progressed = not piece.isspace()
        return self._redact("".join(pieces))

    async def feed(self, reader: StreamReader, emit: Emit) -> None:
        """Give each event to `reader`. Raises `ProviderError` unless that ends with a whole reply."""
        failure = None
        try:
            # Reading to the end keeps the connection, but a server that lingers after its last event is left.
            with anyio.CancelScope() as scope:
                async with aclosing(EventSource(_EventStream(self._pieces())).aiter_sse()) as events:
                    async for event in events:
                        if failure or reader.closed or not event.data or event.event in _KEEP_ALIVES:
                            continue
                        failure = self._feed_one(reader, event.event, event.data)
                        _pass_on(reader, emit)
                        if failure or reader.closed:
                            scope.deadline = anyio.current_time() + _LINGER_SECONDS
        except (*FAILURES, Stalled):
            if not (failure or reader.closed):
                raise
        if not (failure or reader.closed):
            reader.end()
            _pass_on(reader, emit)
        if failure or not reader.closed:
            raise failure or ProviderError("The stream ended before the reply did.", "connection")

    def _feed_one(self, reader: StreamReader, name: str, data: str) -> ProviderError | None:
        try:
            if name == "error":
                raise ErrorEvent
            self._progressed |= reader.feed(data) is not False
        except ErrorEvent:
            data = self._redact(data)
            return None if reader.salvage(data) else classify_error(IN_A_STREAM, data)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return ProviderError(f"The stream holds a malformed event: {self._redact(data)[:QUOTED]!r}", "connection")
        return None

    async def _pieces(self) -> AsyncIterator[str]:
        decode = codecs.getincrementaldecoder(_ENCODING)("replace").decode
        size, limit = 0, MAX_RESPONSE_BYTES if self._answer.succeeded else _MAX_ERROR_BYTES
        deadline, chunk = math.inf, b""
        async for chunk in self._answer.chunks:
            if (size := size + len(chunk)) > limit:
                raise ProviderError(f"The server's response is longer than the limit of {limit >> 20} MiB.")
            self._progressed = False
            yield decode(chunk)
            if self._progressed:
                deadline = math.inf
            elif (now := anyio.current_time()) > deadline:
                raise Stalled
            else:  # It counts from the first keep-alive, so that a flowing reply never reads the clock.
                deadline = min(deadline, now + self._idle_timeout)
        if not chunk.endswith(b"\n\n"):
            yield decode(b"\n\n")  # Some servers leave out the blank line that ends their last event.


def _pass_on(reader: StreamReader, emit: Emit) -> None:
    for delta in reader.deltas:
        emit(delta)
    reader.deltas.clear()
