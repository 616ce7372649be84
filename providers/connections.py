"""Kept-alive connections to one server, one for each request in flight.

A shared `httpx.AsyncClient` scans its whole pool for every request, and collapses with a few hundred in flight. So
each connection has a bare transport of its own, and the idle ones wait in a list.
"""

from __future__ import annotations

import functools
import resource
import ssl
import threading
import urllib.request
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
import anyio.lowlevel
import httpx

_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=60)
_CLOSED_BY_PEER = (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError)


class _Pool:
    def __init__(self, size: int) -> None:
        self.loop = anyio.lowlevel.current_token()
        self.idle: list[httpx.AsyncHTTPTransport] = []
        self.free = anyio.Semaphore(size, fast_acquire=True)


class Connections:
    """At most `size` at once, by default half of the files that the process may open. Further requests wait."""

    def __init__(self, url: httpx.URL, size: int | None) -> None:
        self._url = url
        self._size = size or resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        self._thread = threading.local()

    def _pool(self) -> _Pool:
        """A socket belongs to one event loop, and a thread runs one loop at a time."""
        pool: _Pool | None = getattr(self._thread, "pool", None)
        if pool is None or pool.loop != anyio.lowlevel.current_token():
            pool = self._thread.pool = _Pool(self._size)
        return pool

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        # Loading the certificates is slow, and plain HTTP never uses them.
        return httpx.create_ssl_context() if self._url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    @functools.cached_property
    def _proxy(self) -> str | None:
        proxies = urllib.request.getproxies()
        proxy = proxies.get(self._url.scheme) or proxies.get("all")
        if not proxy or any(map(urllib.request.proxy_bypass, (self._url.host, self._url.netloc.decode()))):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"

    @asynccontextmanager
    async def send(self, request: httpx.Request) -> AsyncIterator[httpx.Response]:
        pool = self._pool()
        async with pool.free:
            reused = bool(pool.idle)
            transport = (
                pool.idle.pop()
                if reused
                else httpx.AsyncHTTPTransport(verify=self._tls, proxy=self._proxy, limits=_ONE_CONNECTION)
            )
            try:
                try:
                    response = await transport.handle_async_request(request)
                except _CLOSED_BY_PEER:
                    if not reused:
                        raise
                    # The server hung up on an idle connection as we took it. That calls for no backoff.
                    response = await transport.handle_async_request(request)
                try:
                    yield response
                finally:
                    await response.aclose()
            except BaseException:
                # A cancellation can leave the transport's one connection half open, and it would never be free again.
                with anyio.CancelScope(shield=True):
                    await transport.aclose()
                raise
            pool.idle.append(transport)

    async def aclose(self) -> None:
        """Close the idle connections. Those in use may be serving another kernel."""
        idle = self._pool().idle
        with anyio.CancelScope(shield=True):
            while idle:
                await idle.pop().aclose()
