"""One server's HTTP: requests, timeouts and retries. No error that leaves here holds a key."""

from __future__ import annotations

import base64
import itertools
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

import anyio
import httpx
import msgspec

from foldline.providers.errors.response import classify_error
from foldline.providers.errors.retry import wait_before_retry
from foldline.providers.retractable import Retractable
from foldline.runtime.errors import ErrorKind, ProviderError
from foldline.runtime.provider import Emit
from foldline.runtime.refusals.classify import IN_A_STREAM

from .connections import FAILURES, SILENCE, Answer, Connections, UploadCut, UsersClient
from .credentials import Credentials
from .events import QUOTED, ResponseBody, Stalled
from .reader import StreamReader

T = TypeVar("T")

_CONNECT_SECONDS = 10.0


class Endpoint:
    """`label` starts every error. `headers` replace those of `credentials`."""

    def __init__(
        self,
        base_url: str,
        headers: Mapping[str, str],
        credentials: Credentials,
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
        credentials.hide([*self._headers.items(), *url.params.items(), ("key", url.password)])
        self._credentials, self._redact = credentials, credentials.redact
        self._label, self._max_retries, self._idle_timeout = label, max_retries, idle_timeout
        timeout = httpx.Timeout(idle_timeout, connect=_CONNECT_SECONDS, pool=None)
        self._sender = UsersClient(http_client, timeout) if http_client else Connections(url, max_connections, timeout)
        self._urls: dict[str, httpx.URL] = {}

    async def stream(
        self,
        path: str,
        body: Sequence[bytes],
        headers: Mapping[str, str],
        start: Callable[[], StreamReader],
        emit: Emit,
    ) -> StreamReader:
        """Feed the reply's events to a reader from `start`, a new one for each attempt. Return the one that ended."""
        speak = Retractable(emit)

        async def read(answer: Answer) -> StreamReader:
            reader = start()
            if answer.succeeded and "text/event-stream" in answer.headers.get("content-type", ""):
                try:
                    await self._body_of(answer).feed(reader, speak)
                except Exception:
                    speak.retract()
                    raise
            elif not reader.salvage(text := await self._text_of(answer)):
                raise _unexpected(answer, text, "an event stream")
            return reader

        return await self._send(path, body, headers, read)

    async def fetch(self, path: str, shape: type[T], body: Sequence[bytes] = ()) -> T:
        """POST `body`, or GET if there is none, and decode the JSON that comes back."""

        async def read(answer: Answer) -> T:
            text = await self._text_of(answer)
            if answer.succeeded:
                with suppress(msgspec.MsgspecError, ValueError, RecursionError):
                    return msgspec.json.decode(text, type=shape)
            raise _unexpected(answer, text, "the JSON expected")

        return await self._send(path, body, {}, read)

    async def aclose(self) -> None:
        await self._sender.aclose()

    async def _send(
        self, path: str, body: Sequence[bytes], headers: Mapping[str, str], read: Callable[[Answer], Awaitable[T]]
    ) -> T:
        """Try until `read` returns, or there is no point in trying again."""
        fields, attempts = {**self._headers, **headers}, itertools.count(1)
        if body:
            fields |= {"content-type": "application/json", "content-length": str(sum(map(len, body)))}
        may_renew = self._credentials.renewable
        while True:
            advice, attempt = None, next(attempts)
            try:
                signed = await self._credentials.headers() | fields
                async with self._sender.send(self._url(path), signed, body) as answer:
                    advice = None if answer.succeeded else answer.headers.get("x-should-retry")
                    try:
                        return await read(answer)
                    except ProviderError as refusal:  # Leaving the block in the normal way keeps the connection.
                        error = refusal
            except (ProviderError, Stalled, *FAILURES) as raised:
                error = self._explain(raised, attempt)
            if error.status == 401 and may_renew:  # The token may have expired on its way.
                may_renew = False
                continue
            if (wait := wait_before_retry(error, attempt, self._max_retries, advice)) is None:
                error.args = (f"{self._label}: {self._redact(str(error))}",)  # JSON's escapes can hide a key.
                raise error
            await anyio.sleep(wait)

    def _explain(self, failure: Exception, attempt: int) -> ProviderError:
        if isinstance(failure, ProviderError):
            return failure
        if isinstance(failure, (Stalled, *SILENCE)):
            silence = f"The server sent nothing of its reply for {self._idle_timeout:g} s."
            return ProviderError(f"{silence} If it is slow, raise idle_timeout=", "connection")
        if isinstance(failure, UploadCut):  # Once may be chance.
            kind: ErrorKind = "bytes" if attempt > min(self._max_retries, 1) else "connection"
            return ProviderError("The server hung up while a large request was being sent.", kind)
        cause = f"{type(failure).__name__}: {self._redact(_first_words(failure))}".removesuffix(": ")
        return ProviderError(f"The connection failed ({cause}). Check the server and its URL.", "connection")

    def _body_of(self, answer: Answer) -> ResponseBody:
        return ResponseBody(answer, self._idle_timeout, self._redact)

    async def _text_of(self, answer: Answer) -> str:
        try:
            return await self._body_of(answer).text()
        except (Stalled, *FAILURES):
            if answer.succeeded:
                raise
            return ""  # The status says enough.

    def _url(self, path: str) -> httpx.URL:
        if (url := self._urls.get(path)) is None:
            joined = self._base.copy_with(path=self._base.path.rstrip("/") + "/").join(path)
            url = self._urls[path] = joined.copy_with(query=self._base.query or None)
        return url


def _unexpected(answer: Answer, text: str, wanted: str) -> ProviderError:
    if not answer.succeeded:
        return classify_error(answer.status, text, answer.headers)
    if re.match(r'[\s\[{]+.{0,200}"error"', text, re.DOTALL):
        return classify_error(IN_A_STREAM, text, answer.headers)
    return ProviderError(f"The server's answer is not {wanted}, so check base_url. It begins {text.strip()[:QUOTED]!r}")


def _first_words(error: BaseException | None) -> str:
    """trio wraps what went wrong in errors that have no text."""
    while error and not str(error):
        error = error.__cause__ or error.__context__
    return str(error or "")
