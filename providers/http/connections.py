"""The two ways to send a request: on kept-alive connections of our own, or through the user's httpx client.

A shared `httpx.AsyncClient` scans its whole pool for every request, and collapses with a few hundred in flight. So
by default each request in flight has a bare connection from httpx's core, and the idle ones wait in a list.
"""

from __future__ import annotations

import functools
import os
import resource
import ssl
import sys
import threading
import urllib.request
from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple, cast

import anyio
import anyio.lowlevel
import httpcore
import httpx

from foldline.runtime.errors import ProviderError

from .sockets import Sockets

_LARGE_BYTES = 2**20  # A server that hangs up on a smaller request has some other reason than its size.
_KEEP_ALIVE_SECONDS = 60

_BROKEN = (httpcore.RemoteProtocolError, httpcore.ReadError, httpcore.WriteError)
SILENCE = (httpx.ReadTimeout, httpcore.ReadTimeout)
FAILURES = (
    httpx.RequestError,
    httpcore.NetworkError,
    httpcore.TimeoutException,
    httpcore.ProtocolError,
    httpcore.ProxyError,
    OSError,
)


class UploadCut(httpcore.NetworkError):
    """The server would not take the rest of a large request, and its answer, if it gave one, was lost."""


class _Blocks(httpx.AsyncByteStream):
    """Not a generator, which trio would warn of when a cancelled request left it unfinished."""

    def __init__(self, blocks: Sequence[bytes]) -> None:
        self._blocks = blocks
        self.sent = False

    def __aiter__(self) -> AsyncIterator[bytes]:
        self._left, self.sent = iter(self._blocks), False
        return self

    async def __anext__(self) -> bytes:
        for block in self._left:
            return block
        self.sent = True
        raise StopAsyncIteration


class Answer(NamedTuple):
    status: int
    headers: httpx.Headers
    chunks: AsyncIterator[bytes]  # The body, decompressed.

    @property
    def succeeded(self) -> bool:
        return 200 <= self.status < 300


class UsersClient:
    """Sends through the `http_client` that the user gave."""

    def __init__(self, client: httpx.AsyncClient, timeout: httpx.Timeout) -> None:
        self._client, self._extensions = client, {"timeout": timeout.as_dict()}

    @asynccontextmanager
    async def send(self, url: httpx.URL, headers: Mapping[str, str], body: Sequence[bytes]) -> AsyncIterator[Answer]:
        request = httpx.Request(
            "POST" if body else "GET",
            url,
            params=self._client.params.merge(url.params),
            headers={**self._client.headers, **headers},
            stream=_Blocks(body),
            extensions=self._extensions,
        )
        # A redirect could carry a key in a header that httpx does not know to drop.
        response = await self._client.send(request, stream=True, follow_redirects=False)
        try:
            yield Answer(response.status_code, response.headers, response.aiter_bytes())
        finally:
            await response.aclose()

    async def aclose(self) -> None:
        """The client is the user's to close."""


class _Pool:
    def __init__(self, size: int) -> None:
        self.loop = anyio.lowlevel.current_token()
        self.idle: list[httpcore.AsyncConnectionInterface] = []
        self.free = anyio.Semaphore(size, fast_acquire=True)


class Connections:
    """At most `size` at once, by default half of the files that the process may open. Further requests wait."""

    def __init__(self, url: httpx.URL, size: int | None, timeout: httpx.Timeout) -> None:
        self._url, self._extensions = url, {"timeout": timeout.as_dict()}
        self._size = size or resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        self._thread = threading.local()

    def _pool(self) -> _Pool:
        """A socket belongs to one event loop, and a thread runs one loop at a time."""
        pool: _Pool | None = getattr(self._thread, "pool", None)
        if pool is None or pool.loop != anyio.lowlevel.current_token():
            pool = self._thread.pool = _Pool(self._size)
        return pool

    @functools.cached_property
    def _maker(self) -> httpcore.AsyncConnectionPool:
        """Makes connections that go through the environment's proxy. It never holds any of them."""
        url, proxies, proxy = self._url, urllib.request.getproxies(), None
        address = proxies.get(url.scheme) or proxies.get("all")
        if address and not any(map(urllib.request.proxy_bypass, (url.host, url.netloc.decode()))):
            try:
                parsed = httpx.Proxy(address if "://" in address else f"http://{address}")
            except (httpx.InvalidURL, ValueError):  # Its text may quote a password.
                problem = f"{url.scheme.upper()}_PROXY or ALL_PROXY is no proxy URL. Percent-encode any password in it."
                raise ProviderError(problem) from None
            proxy = httpcore.Proxy(str(parsed.url), parsed.raw_auth)
        try:
            tls = _tls_context() if url.scheme == "https" else None  # Loading the certificates is slow.
        except OSError as error:
            raise ProviderError(f"The certificates could not be loaded ({error}). Check SSL_CERT_FILE.") from None
        return httpcore.AsyncConnectionPool(tls, proxy, keepalive_expiry=_KEEP_ALIVE_SECONDS, network_backend=Sockets())

    @asynccontextmanager
    async def send(self, url: httpx.URL, headers: Mapping[str, str], body: Sequence[bytes]) -> AsyncIterator[Answer]:
        target = httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path)
        fields = [(name.encode(), value.encode()) for name, value in headers.items()]
        method, blocks, pool = b"POST" if body else b"GET", _Blocks(body), self._pool()
        request = httpcore.Request(method, target, headers=fields, content=blocks, extensions=self._extensions)
        async with pool.free:
            while True:
                reused = bool(pool.idle)
                connection = pool.idle.pop() if reused else self._maker.create_connection(target.origin)
                kept = False
                try:
                    if reused and connection.has_expired():
                        continue
                    try:
                        response = await connection.handle_async_request(request)
                    except (*_BROKEN, httpcore.WriteTimeout) as error:
                        if reused and isinstance(error, _BROKEN):  # It hung up on an idle connection as we took it.
                            await self.aclose()
                            continue
                        if not blocks.sent and sum(map(len, body)) > _LARGE_BYTES:
                            raise UploadCut("the server stopped reading the request") from error
                        raise
                    yield _answer(response)
                    await response.aclose()
                    if kept := connection.is_idle():
                        pool.idle.append(connection)
                    return
                finally:
                    if not kept:
                        with anyio.CancelScope(shield=True):
                            await connection.aclose()

    async def aclose(self) -> None:
        """Close the idle connections. Those in use may be serving another kernel."""
        idle = self._pool().idle
        with anyio.CancelScope(shield=True):
            while idle:
                await idle.pop().aclose()


def _answer(response: httpcore.Response) -> Answer:
    headers, stream = httpx.Headers(response.headers), cast(AsyncIterable[bytes], response.stream)
    if "content-encoding" in headers:  # Nothing asks for a compressed body, but a gateway may send one.
        stream = httpx.Response(200, headers=headers, content=stream).aiter_bytes()
    return Answer(response.status, headers, aiter(stream))


def _tls_context() -> ssl.SSLContext:
    """Trusts what `SSL_CERT_FILE` or `SSL_CERT_DIR` names, or else what the system trusts, as the official SDKs do."""
    file, folder = os.environ.get("SSL_CERT_FILE") or None, os.environ.get("SSL_CERT_DIR") or None
    # Where OpenSSL finds the system's certificates itself, truststore would only load them again for each connection.
    if file or folder or (sys.platform == "linux" and ssl.get_default_verify_paths().cafile):
        return ssl.create_default_context(cafile=file, capath=folder)
    import truststore

    return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
