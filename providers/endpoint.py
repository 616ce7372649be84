"""One server's HTTP: requests, event streams, timeouts and retries. No error that leaves here holds a key."""

from __future__ import annotations

import base64
import itertools
import random
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar

import anyio
import httpx
import msgspec
from httpx_sse import EventSource

from ..runtime.errors import ProviderError
from ..runtime.provider import Emit
from ..runtime.updates import TextReset
from .connections import Connections
from .failures import classify_error
from .reader import ErrorEvent, Reader

T = TypeVar("T")

MAX_RESPONSE_BYTES = 256 * 2**20  # 128,000 tokens, each in an event of its own, take about 40 MB.
_MAX_ERROR_BYTES = 2**20
_CONNECT_SECONDS = 10.0
_LINGER_SECONDS = 1.0
_LONGEST_WAIT = 120.0
_TRANSIENT = ("rate_limit", "capacity", "connection")


class _Blocks(httpx.AsyncByteStream):
    def __init__(self, blocks: Sequence[bytes]) -> None:
        self._blocks = blocks

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for block in self._blocks:
            yield block


class _Bounded(httpx.AsyncByteStream):
    def __init__(self, stream: Any, limit: int) -> None:
        self._stream, self._limit = stream, limit

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > self._limit:
                raise ProviderError(f"The server's response is longer than the limit of {self._limit >> 20} MiB.")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


class Endpoint:
    def __init__(
        self,
        base_url: str,
        headers: Mapping[str, str],
        *,
        label: str,
        max_retries: int,
        idle_timeout: float,
        max_connections: int | None,
        http_client: httpx.AsyncClient | None,
    ) -> None:
        url = httpx.URL(base_url)
        self._base = url.copy_with(userinfo=b"")
        self._headers = dict(headers)
        if url.userinfo:
            basic = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
            self._headers["authorization"] = f"Basic {basic}"
        named = [*self._headers.items(), *url.params.items(), ("key", url.password)]
        values = [value.rpartition(" ")[2] for name, value in named if re.search("auth|key|token|secret|cookie", name)]
        self._secrets = [value for value in values if len(value) >= 8]  # Shorter ones are placeholders such as "none".
        self._label, self._max_retries, self._client = label, max_retries, http_client
        self._timeout = httpx.Timeout(idle_timeout, connect=_CONNECT_SECONDS, pool=None)
        self._connections = Connections(self._base, max_connections)
        self._urls: dict[str, httpx.URL] = {}

    async def stream(
        self, path: str, body: Sequence[bytes], headers: Mapping[str, str], start: Callable[[], Reader], emit: Emit
    ) -> Reader:
        """Feed the reply's events to a reader from `start`, a new one for each attempt. Return the one that ended."""
        spoke = False

        async def read(response: httpx.Response) -> Reader:
            nonlocal spoke
            if "text/event-stream" not in response.headers.get("content-type", ""):
                raise await self._unexpected(response, "an event stream")
            response.encoding = "utf-8-sig"  # An event stream is UTF-8 whatever its header says, and may have a BOM.
            reader, failure = start(), None
            try:
                # Reading to the end keeps the connection, but a server that lingers after its last event is left.
                with anyio.CancelScope() as scope:
                    async with aclosing(EventSource(response).aiter_sse()) as events:
                        async for event in events:
                            if failure or reader.closed or not event.data:
                                continue
                            failure = self._feed(reader, event.event, event.data)
                            while reader.deltas:
                                spoke = True
                                emit(reader.deltas.pop(0))
                            if failure or reader.closed:
                                scope.deadline = anyio.current_time() + _LINGER_SECONDS
            except httpx.TransportError:
                if not (failure or reader.closed):
                    raise
            if failure or not reader.whole:
                raise failure or ProviderError("The stream ended before the reply did.", "connection")
            return reader

        def retract() -> None:
            nonlocal spoke
            if spoke:
                spoke = False
                emit(TextReset())

        return await self._retry(self._request(path, body, headers), read, retract)

    async def fetch(self, path: str, shape: type[T], body: Sequence[bytes] = ()) -> T:
        """POST `body`, or GET if there is none, and decode the JSON that comes back."""

        async def read(response: httpx.Response) -> T:
            try:
                return msgspec.json.decode(await response.aread(), type=shape)
            except (ValueError, RecursionError):
                raise await self._unexpected(response, "the JSON expected") from None

        return await self._retry(self._request(path, body, {}), read, lambda: None)

    async def aclose(self) -> None:
        await self._connections.aclose()

    def _feed(self, reader: Reader, event: str, data: str) -> ProviderError | None:
        try:
            if event == "error":
                raise ErrorEvent
            if event not in ("ping", "keepalive"):
                reader.feed(data)
        except ErrorEvent:
            return classify_error(200, self._redact(data))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return ProviderError(f"The stream holds a malformed event: {self._redact(data)[:200]!r}", "connection")
        return None

    async def _retry(
        self, request: httpx.Request, read: Callable[[httpx.Response], Awaitable[T]], retract: Callable[[], None]
    ) -> T:
        attempts = itertools.count(1)
        while True:
            advice = None
            try:
                async with self._send(request) as response:
                    limit = MAX_RESPONSE_BYTES if response.is_success else _MAX_ERROR_BYTES
                    response.stream = _Bounded(response.stream, limit)
                    if response.is_success:
                        return await read(response)
                    advice = response.headers.get("x-should-retry")
                    await response.aread()
                    error = classify_error(response.status_code, self._redact(response.text), response.headers)
            except ProviderError as raised:
                error = raised
            except httpx.ReadTimeout:
                silence = (
                    f"The server sent nothing for {self._timeout.read:g} s. If it is just slow, raise idle_timeout="
                )
                error = ProviderError(silence, "connection")
            except (httpx.RequestError, ssl.SSLError) as raised:
                cause = f"{type(raised).__name__}: {self._redact(str(raised))}".removesuffix(": ")
                error = ProviderError(f"The connection failed ({cause}). Check the server and its URL.", "connection")
            attempt = next(attempts)
            wait = error.retry_after
            if wait is None:
                wait = min(0.25 * 2 ** min(attempt, 8), 8) * random.uniform(0.75, 1)
            transient = advice == "true" if advice else error.kind in _TRANSIENT
            if not transient or attempt > self._max_retries or wait > _LONGEST_WAIT:
                error.args = (f"{self._label}: {self._redact(str(error))}",)  # JSON's escapes can hide a key.
                raise error
            retract()
            await anyio.sleep(wait)

    def _request(self, path: str, body: Sequence[bytes], headers: Mapping[str, str]) -> httpx.Request:
        if (url := self._urls.get(path)) is None:
            joined = self._base.copy_with(path=self._base.path.rstrip("/") + "/").join(path)
            url = self._urls[path] = joined.copy_with(query=self._base.query or None)
        fields = {"host": url.netloc.decode(), **(self._client.headers if self._client else {}), **self._headers}
        fields.update(headers)
        if body:
            fields.update({"content-type": "application/json", "content-length": str(sum(map(len, body)))})
        extensions = {"timeout": self._timeout.as_dict()}
        params = self._client.params.merge(url.params) if self._client else None
        method = "POST" if body else "GET"
        return httpx.Request(method, url, params=params, headers=fields, stream=_Blocks(body), extensions=extensions)

    @asynccontextmanager
    async def _send(self, request: httpx.Request) -> AsyncIterator[httpx.Response]:
        if self._client:
            # A redirect could carry a key in a header that httpx does not know to drop.
            async with aclosing(await self._client.send(request, stream=True, follow_redirects=False)) as response:
                yield response
        else:
            async with self._connections.send(request) as response:
                yield response

    async def _unexpected(self, response: httpx.Response, wanted: str) -> ProviderError:
        await response.aread()
        text = self._redact(response.text)
        if re.match(r'[\s\[{]+.{0,200}"error"', text, re.DOTALL):
            return classify_error(200, text, response.headers)
        return ProviderError(f"The server's answer is not {wanted}, so check base_url. It begins {text[:200]!r}")

    def _redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[redacted]")
        return text
