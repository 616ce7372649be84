"""Sockets that send a request's head together with the start of its body.

httpcore writes the two apart, which costs a packet, a TLS record and a trip through the event loop for each request,
and wakes the server for a head that it can do nothing with.
"""

from __future__ import annotations

import select
import ssl
from typing import Any

import httpcore


class Sockets(httpcore.AnyIOBackend):
    async def connect_tcp(self, *arguments: Any, **options: Any) -> httpcore.AsyncNetworkStream:
        return _Socket(await super().connect_tcp(*arguments, **options))


class _Socket(httpcore.AsyncNetworkStream):
    def __init__(self, stream: httpcore.AsyncNetworkStream) -> None:
        self._stream = stream
        self._head = b""
        self._readiness = select.poll()
        self._readiness.register(stream.get_extra_info("socket"), select.POLLIN)

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if buffer.startswith(b"POST ") and buffer.endswith(b"\r\n\r\n") and not self._head:
            self._head = buffer  # Every POST of ours has a body, so another write follows.
        elif buffer:
            head, self._head = self._head, b""
            await self._stream.write(head + buffer, timeout)

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return await self._stream.read(max_bytes, timeout)

    async def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> httpcore.AsyncNetworkStream:
        return _Socket(await self._stream.start_tls(ssl_context, server_hostname, timeout))

    async def aclose(self) -> None:
        await self._stream.aclose()

    def get_extra_info(self, info: str) -> Any:
        if info == "is_readable":  # Asked before each request. anyio would list all the socket's attributes each time.
            return bool(self._readiness.poll(0))
        return self._stream.get_extra_info(info)
