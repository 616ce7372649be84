"""The little HTTP that a chat needs, on bare ASGI, so that any framework can mount it."""

from __future__ import annotations

import json
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, MutableMapping
from contextlib import aclosing, suppress
from typing import Any, NoReturn
from urllib.parse import unquote

import anyio
import msgspec

from foldline.kernel import FoldlineError

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]

KEEP_ALIVE_SECONDS = 15.0  # Proxies commonly drop a connection that has been silent for 30 s or 60 s.

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_PRIVATE = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_UNBUFFERED = {"cache-control": "no-store, no-transform", "x-accel-buffering": "no"}


class Refusal(FoldlineError):
    """Ends a request with this HTTP `status`. The message is for the client."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Connection:
    """One HTTP request, and the response to it."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope, self._receive, self._send = scope, receive, send
        self.headers: dict[str, str] = {}
        for raw_name, raw_value in scope["headers"]:
            name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1")
            joiner = "; " if name == "cookie" else ", "
            self.headers[name] = self.headers[name] + joiner + value if name in self.headers else value

    @property
    def segments(self) -> list[str]:
        """The parts of the path. They are split before they are decoded, since a chat's id may have a slash."""
        if raw := self.scope.get("raw_path"):
            return [unquote(part) for part in raw.partition(b"?")[0].decode("utf-8", "replace").split("/") if part]
        return [part for part in self.scope["path"].split("/") if part]

    async def read_json(self, max_bytes: int) -> dict[str, Any]:
        """The body, which must be a JSON object. An empty body reads as an empty object."""
        # A page on another site cannot send this type unless CORS allows it, so it cannot use a visitor's cookies.
        if self.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal(415, "A POST must have the Content-Type application/json.")
        data = await self._read(max_bytes)
        try:
            body = _decode(data.decode("utf-8-sig") or "{}")
        except RecursionError:
            raise Refusal(400, "The body is nested too deeply.") from None
        except ValueError as error:
            raise Refusal(400, f"The body is not JSON: {error}") from None
        if not isinstance(body, dict):
            raise Refusal(422, "The body must be a JSON object.")
        return body

    async def _read(self, max_bytes: int) -> bytearray:
        data = bytearray()
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise Refusal(400, "The body was cut off.")
            data += message.get("body", b"")
            if len(data) > max_bytes:
                raise Refusal(413, f"The body is over {max_bytes:,} bytes. Earlier messages need not be sent.")
            if not message.get("more_body"):
                return data

    async def respond(self, status: int, value: object = None) -> None:
        """With `value` as JSON, or with no body if it is `None`."""
        body = b"" if value is None else msgspec.json.encode(value)
        headers = {"content-type": "application/json", "content-length": str(len(body))} if body else {}
        with suppress(OSError):  # This is how a server says that the client has gone.
            await self._start(status, headers)
            await self._send({"type": "http.response.body", "body": body})

    async def stream(self, chunks: AsyncGenerator[bytes, None], headers: Mapping[str, str]) -> None:
        """Send server-sent events until `chunks` ends or the client leaves."""
        sending = anyio.Lock(fast_acquire=True)

        async def write(chunk: bytes) -> None:
            try:
                async with sending:
                    await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
            except OSError:
                group.cancel_scope.cancel()

        async def keep_alive() -> None:
            while True:
                await anyio.sleep(KEEP_ALIVE_SECONDS)
                await write(b": keep-alive\n\n")

        async def notice_leaving() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            group.cancel_scope.cancel()

        try:
            await self._start(200, {"content-type": "text/event-stream; charset=utf-8", **_UNBUFFERED, **headers})
        except OSError:
            return
        async with aclosing(chunks), anyio.create_task_group() as group:
            group.start_soon(keep_alive)
            group.start_soon(notice_leaving)
            async for chunk in chunks:
                if chunk:
                    await write(chunk)
            group.cancel_scope.cancel()
        with suppress(OSError):
            await self._send({"type": "http.response.body", "body": b""})

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in {**_PRIVATE, **headers}.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})


def _decode(text: str) -> object:
    """JavaScript leaves half of an emoji when it cuts a string. That is replaced here, and msgspec would refuse it."""
    value = json.loads(text, parse_constant=_refuse_constant)
    if not _SURROGATE.search(text):
        return value
    return json.loads(
        json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    )


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")
