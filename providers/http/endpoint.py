"""One server's HTTP: requests, event streams, timeouts and retries. No error that leaves here holds a key."""

from __future__ import annotations

import base64
import itertools
import random
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import TypeVar

import anyio
import httpx
import msgspec
from httpx_sse import EventSource

from foldline.providers.errors.classify import classify_error
from foldline.runtime.errors import ErrorKind, ProviderError
from foldline.runtime.provider import Emit
from foldline.runtime.updates import TextReset

from .connections import FAILURES, SILENCE, Answer, Connections, UploadCut, UsersClient
from .reader import ErrorEvent, Reader

T = TypeVar("T")

_CONNECT_SECONDS = 10.0
_LINGER_SECONDS = 1.0
_LONGEST_WAIT = 120.0
_TRANSIENT = ("rate_limit", "capacity", "connection")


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
        self._headers = {"host": url.netloc.decode(), "accept-encoding": "identity", **headers}
        if url.userinfo:
            basic = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
            self._headers["authorization"] = f"Basic {basic}"
        named = [*self._headers.items(), *url.params.items(), ("key", url.password)]
        values = [value.rpartition(" ")[2] for name, value in named if re.search("auth|key|token|secret|cookie", name)]
        self._secrets = [value for value in values if len(value) >= 8]  # Shorter ones are placeholders such as "none".
        self._label, self._max_retries, self._idle_timeout = label, max_retries, idle_timeout
        timeout = httpx.Timeout(idle_timeout, connect=_CONNECT_SECONDS, pool=None)
        self._sender = UsersClient(http_client, timeout) if http_client else Connections(url, max_connections, timeout)
        self._urls: dict[str, httpx.URL] = {}

    async def stream(
        self, path: str, body: Sequence[bytes], headers: Mapping[str, str], start: Callable[[], Reader], emit: Emit
    ) -> Reader:
        """Feed the reply's events to a reader from `start`, a new one for each attempt. Return the one that ended."""
        spoke = False

        async def read(response: Answer) -> Reader:
            nonlocal spoke
            if "text/event-stream" not in response.headers.get("content-type", ""):
                raise self._unexpected(response, await response.whole_text(), "an event stream")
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
            except FAILURES:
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

        return await self._retry(path, body, headers, read, retract)

    async def fetch(self, path: str, shape: type[T], body: Sequence[bytes] = ()) -> T:
        """POST `body`, or GET if there is none, and decode the JSON that comes back."""

        async def read(response: Answer) -> T:
            text = await response.whole_text()
            try:
                return msgspec.json.decode(text, type=shape)
            except (ValueError, RecursionError):
                raise self._unexpected(response, text, "the JSON expected") from None

        return await self._retry(path, body, {}, read, lambda: None)

    async def aclose(self) -> None:
        await self._sender.aclose()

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
        self,
        path: str,
        body: Sequence[bytes],
        headers: Mapping[str, str],
        read: Callable[[Answer], Awaitable[T]],
        retract: Callable[[], None],
    ) -> T:
        fields, attempts = {**self._headers, **headers}, itertools.count(1)
        if body:
            fields |= {"content-type": "application/json", "content-length": str(sum(map(len, body)))}
        while True:
            advice, attempt = None, next(attempts)
            try:
                async with self._sender.send(self._url(path), fields, body) as response:
                    if response.is_success:
                        return await read(response)
                    advice = response.headers.get("x-should-retry")
                    text = ""
                    with suppress(*FAILURES):  # The status says enough.
                        text = self._redact(await response.whole_text())
                    error = classify_error(response.status_code, text, response.headers)
            except ProviderError as raised:
                error = raised
            except SILENCE:
                silence = f"The server sent nothing for {self._idle_timeout:g} s. If it is slow, raise idle_timeout="
                error = ProviderError(silence, "connection")
            except UploadCut:  # Once may be chance.
                kind: ErrorKind = "bytes" if attempt > min(self._max_retries, 1) else "connection"
                error = ProviderError("The server hung up while a large request was being sent.", kind)
            except FAILURES as raised:
                cause = f"{type(raised).__name__}: {self._redact(_first_words(raised))}".removesuffix(": ")
                error = ProviderError(f"The connection failed ({cause}). Check the server and its URL.", "connection")
            wait = error.retry_after
            if wait is None:
                wait = min(0.25 * 2 ** min(attempt, 8), 8) * random.uniform(0.75, 1)
            transient = advice == "true" if advice else error.kind in _TRANSIENT
            if not transient or attempt > self._max_retries or wait > _LONGEST_WAIT:
                error.args = (f"{self._label}: {self._redact(str(error))}",)  # JSON's escapes can hide a key.
                raise error
            retract()
            await anyio.sleep(wait)

    def _url(self, path: str) -> httpx.URL:
        if (url := self._urls.get(path)) is None:
            joined = self._base.copy_with(path=self._base.path.rstrip("/") + "/").join(path)
            url = self._urls[path] = joined.copy_with(query=self._base.query or None)
        return url

    def _unexpected(self, response: Answer, text: str, wanted: str) -> ProviderError:
        text = self._redact(text)
        if re.match(r'[\s\[{]+.{0,200}"error"', text, re.DOTALL):
            return classify_error(200, text, response.headers)
        return ProviderError(f"The server's answer is not {wanted}, so check base_url. It begins {text[:200]!r}")

    def _redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[redacted]")
        return text


def _first_words(error: BaseException | None) -> str:
    """trio wraps what went wrong in errors that have no text."""
    while error and not str(error):
        error = error.__cause__ or error.__context__
    return str(error or "")
