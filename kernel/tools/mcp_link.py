"""One life of a connection to an MCP server, through the official `mcp` package."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

import anyio

from foldline.kernel.user_code import contained
from foldline.runtime.secrets import mask_secrets

if TYPE_CHECKING:
    from mcp import Client

CONNECT_SECONDS = 60
"""Long enough for `npx` or `uvx` to fetch a server before starting it."""

_HTTP_SECONDS = 30  # To connect and to send. The time for an answer is the tool's timeout.
_LONGEST_LINE = 65_536
# The last is what the `mcp` package says of an answer with no JSON-RPC error in it.
_ABOUT_THE_SESSION = re.compile("session|not initialized|Server returned an error response", re.IGNORECASE)
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


@dataclass
class Exchange:
    """What HTTP said to the requests of one block of code. The `mcp` package reports most refusals all alike."""

    status: int = HTTPStatus.OK
    had_session: bool = False

    def session_was_forgotten(self, error: Exception) -> bool:
        """The protocol says 404. Many servers say 400, with no reason or with one that speaks of the session."""
        if self.status == HTTPStatus.BAD_REQUEST:
            return self.had_session and bool(_ABOUT_THE_SESSION.search(str(error)))
        return self.had_session and self.status == HTTPStatus.NOT_FOUND

    @property
    def is_unauthorized(self) -> bool:
        return self.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)

    @property
    def is_refusal(self) -> bool:
        return self.status >= HTTPStatus.MULTIPLE_CHOICES

    def problem(self, error: Exception) -> str:
        """Why the block failed. The error's own text is left out, since it may hold the URL or the command."""
        if self.is_unauthorized:
            return f"it answered {self.status} {HTTPStatus(self.status).phrase}, so check the key in its headers"
        if self.is_refusal:
            return f"it answered with HTTP status {self.status}"
        if isinstance(error, ImportError):
            return "the mcp package is missing, so install foldline[mcp]"
        if type(error).__name__ == "ConnectionClosedError" and not error.__cause__:
            return "it closed the connection, or its process ended"
        cause = error.__cause__ or error
        return getattr(cause, "strerror", None) or type(cause).__name__


_exchange: ContextVar[Exchange] = ContextVar("foldline_mcp_exchange")


@contextmanager
def watching_http() -> Iterator[Exchange]:
    """The `mcp` package sends each request in its caller's context, so calls that run side by side are told apart."""
    token = _exchange.set(exchange := Exchange())
    try:
        yield exchange
    finally:
        _exchange.reset(token)


async def _note_response(response: Any) -> None:
    if response.request.method == "POST" and (exchange := _exchange.get(None)):
        exchange.status, exchange.had_session = response.status_code, "mcp-session-id" in response.request.headers


class Link:
    """A connection that a task of its own holds open, so that no turn's cancellation can end it.

    Attributes:
        client: Set once `ready` is, unless connecting failed.
        problem: Why there is no client.
    """

    def __init__(self) -> None:
        self.client: Client | None = None
        self.problem = f"it did not answer in {CONNECT_SECONDS} s"
        self.ready, self.over = anyio.Event(), anyio.Event()
        self._scope = anyio.CancelScope(shield=True, deadline=anyio.current_time() + CONNECT_SECONDS)
        self._users = 0
        self._retired = False

    @property
    def is_usable(self) -> bool:
        return not (self._retired or self._scope.cancel_called)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if self._retired and not self._users:
                self.close()

    def retire(self) -> None:
        """From within `in_use`: take no new requests, and close once those under way have their own answers."""
        self._retired = True

    def close(self) -> None:
        self._scope.cancel()

    async def hold(
        self, target: str | Sequence[str], env: Mapping[str, str], cwd: str | None, headers: Mapping[str, str]
    ) -> None:
        """Connect, and stay connected until `close`. It raises nothing."""
        try:
            with watching_http() as exchange, self._scope, contained():
                async with AsyncExitStack() as stack:
                    if isinstance(target, str):
                        self.client = await _over_http(stack, target, headers)
                    else:
                        self.client = await _over_stdio(stack, target, env, cwd)
                    self._scope.deadline = float("inf")
                    self.ready.set()
                    await anyio.sleep_forever()
        except Exception as error:
            self.problem = exchange.problem(error)
        finally:
            self.close()
            self.ready.set()
            self.over.set()


async def _over_http(stack: AsyncExitStack, url: str, headers: Mapping[str, str]) -> Client:
    import httpx2
    import mcp
    from mcp.client.streamable_http import streamable_http_client

    timeout = httpx2.Timeout(_HTTP_SECONDS, read=None)
    http = httpx2.AsyncClient(headers=headers, timeout=timeout, event_hooks={"response": [_note_response]})
    await stack.enter_async_context(http)
    transport = streamable_http_client(url, http_client=http, keep_open_on_network_error=True)
    return await stack.enter_async_context(mcp.Client(transport, cache=None))


async def _over_stdio(stack: AsyncExitStack, command: Sequence[str], env: Mapping[str, str], cwd: str | None) -> Client:
    import mcp

    program, *arguments = map(str, command)
    process = mcp.StdioServerParameters(command=program, args=arguments, env=dict(env), cwd=cwd)
    reading, writing = os.pipe()
    threading.Thread(target=_relay_stderr, args=(reading,), name="foldline-mcp-stderr", daemon=True).start()
    with open(writing, "w") as stderr:  # Once the server has started, it has a copy of its own.
        return await stack.enter_async_context(mcp.Client(mcp.stdio_client(process, stderr), cache=None))


def _relay_stderr(descriptor: int) -> None:
    """Pass a server's diagnostics on as plain text, which can neither drive the terminal nor show a key."""
    with open(descriptor, encoding="utf-8", errors="replace") as lines:
        while line := lines.readline(_LONGEST_LINE):
            text = mask_secrets(_COLOURS.sub("", line.removesuffix("\n")))
            with suppress(Exception):  # Reading must go on whatever became of stderr, or the server would block.
                sys.stderr.write(_CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text) + "\n")
                sys.stderr.flush()
