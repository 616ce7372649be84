"""Tools from MCP servers, through the official `mcp` package."""

from __future__ import annotations

import base64
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

import anyio
import msgspec
from anyio.abc import TaskGroup

from foldline.kernel.user_code import contained
from foldline.runtime.errors import FoldlineError
from foldline.runtime.log.content import Content, Media, Text, ToolSpec

from .schema import codec_for, to_json
from .tool import Tool, ToolError

if TYPE_CHECKING:
    from mcp import Client
    from mcp_types import ContentBlock

_CONNECT_SECONDS = 60
_MODELS_READ = {"image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf"}


@dataclass(frozen=True, eq=False)
class MCPServer:
    """Put this among an agent's tools. `target` is a streamable HTTP URL, or a command that speaks over stdio.

    A kernel connects when it first needs to, again if the server has died, and disconnects as it closes.
    `needs_approval` is `True` for all of the server's tools, or the names of some.
    """

    target: str | Sequence[str] = field(repr=False)
    _: KW_ONLY
    env: Mapping[str, str] | None = field(default=None, repr=False)
    cwd: str | None = None
    headers: Mapping[str, str] | None = field(default=None, repr=False)
    prefix: str = ""
    needs_approval: bool | Collection[str] = False
    timeout: float | None = 300

    def __post_init__(self) -> None:
        if not self.target or (isinstance(self.target, str) and not self.target.startswith(("http://", "https://"))):
            raise ValueError("An MCP server is an http(s) URL, or a command as a list such as ['python', 'server.py'].")

    @property
    def label(self) -> str:
        """Enough to recognise it by. A URL's path or a command's arguments may hold a key."""
        return re.split(r"[/?#]", self.target)[2].rpartition("@")[2] if isinstance(self.target, str) else self.target[0]


class Connections:
    """One kernel's connections, which all of its sessions share."""

    def __init__(self, group: TaskGroup) -> None:
        self._group = group
        self._open: dict[MCPServer, _Connection] = {}

    async def tools(self, server: MCPServer) -> list[Tool]:
        if server not in self._open:
            self._open[server] = _Connection(server, self._group)
        connection = self._open[server]
        if connection.tools is None:
            await connection.client()
        return connection.tools or []

    async def aclose(self) -> None:
        for connection in self._open.values():
            await connection.aclose()


class _Link:
    """One life of a connection. A task of its own holds it open, so that no turn's cancellation can end it."""

    def __init__(self) -> None:
        self.client: Client | None = None
        self.problem = "it was closed"
        self.scope = anyio.CancelScope(shield=True, deadline=anyio.current_time() + _CONNECT_SECONDS)
        self.ready, self.over = anyio.Event(), anyio.Event()


class _Connection:
    def __init__(self, server: MCPServer, group: TaskGroup) -> None:
        self.server = server
        self.tools: list[Tool] | None = None  # Listed once, so that requests keep their prefix.
        self._group = group
        self._link: _Link | None = None

    async def client(self) -> tuple[Client, _Link]:
        if not self._link or self._link.scope.cancel_called:
            self._link = _Link()
            self._group.start_soon(self._hold, self._link)
        link = self._link
        await link.ready.wait()
        if not link.client:
            raise FoldlineError(f"The MCP server {self.server.label!r} could not be reached: {link.problem}.")
        return link.client, link

    async def aclose(self) -> None:
        if self._link:
            self._link.scope.cancel()
            await self._link.over.wait()

    async def _hold(self, link: _Link) -> None:
        try:
            with link.scope, contained():
                async with AsyncExitStack() as stack:
                    link.problem = f"it did not answer in {_CONNECT_SECONDS} s"
                    client = await self._connect(stack)
                    self.tools = await self._list(client) if self.tools is None else self.tools
                    link.client, link.scope.deadline = client, float("inf")
                    link.ready.set()
                    await anyio.sleep_forever()
        except ImportError:
            link.problem = "the mcp package is missing, so install foldline[mcp]"
        except FoldlineError as error:
            link.problem = str(error)
        except Exception as error:  # Its text may hold the URL or the arguments.
            link.problem = getattr(error, "strerror", None) or type(error).__name__
        finally:
            link.scope.cancel()
            link.ready.set()
            link.over.set()

    async def _connect(self, stack: AsyncExitStack) -> Client:
        import httpx2
        import mcp
        from mcp.client.streamable_http import streamable_http_client

        server = self.server
        if isinstance(server.target, str):
            http = httpx2.AsyncClient(headers=server.headers, timeout=httpx2.Timeout(30, read=None))
            transport = streamable_http_client(server.target, http_client=await stack.enter_async_context(http))
            return await stack.enter_async_context(mcp.Client(transport))
        command, *arguments = map(str, server.target)
        process = mcp.StdioServerParameters(command=command, args=arguments, env=dict(server.env or {}), cwd=server.cwd)
        # A process needs a real file, and notebooks and test runners replace `sys.stderr` with one that is not.
        return await stack.enter_async_context(mcp.Client(mcp.stdio_client(process, sys.__stderr__ or sys.stderr)))

    async def _list(self, client: Client) -> list[Tool]:
        server, parse = self.server, codec_for(dict[str, Any]).decode
        page = await client.list_tools()
        listed = list(page.tools)
        while page.next_cursor:
            page = await client.list_tools(cursor=page.next_cursor)
            listed += page.tools
        asking = server.needs_approval
        if not isinstance(asking, bool) and (unknown := set(asking) - {tool.name for tool in listed}):
            raise FoldlineError(f"needs_approval names {', '.join(sorted(unknown))}, which it does not have")
        return [
            Tool(
                ToolSpec(
                    re.sub(r"[^A-Za-z0-9_-]", "_", server.prefix + tool.name)[:64],
                    tool.description or "",
                    msgspec.json.encode({"type": "object", "properties": {}, **tool.input_schema}).decode(),
                ),
                self._caller(tool.name),
                lambda arguments: parse(arguments.strip() or "{}"),
                needs_approval=asking if isinstance(asking, bool) else tool.name in asking,
                timeout=server.timeout,
            )
            for tool in listed
        ]

    def _caller(self, name: str) -> Callable[..., Any]:
        async def call(**arguments: Any) -> list[Content] | str:
            import mcp
            from mcp_types import CONNECTION_CLOSED

            client, link = await self.client()
            try:
                result = await client.call_tool(name, arguments)
            except Exception as error:
                if isinstance(error, mcp.MCPError) and error.code != CONNECTION_CLOSED:
                    raise ToolError(str(error)) from None
                link.scope.cancel()
                raise ToolError(
                    "The connection to the tool's server was lost. The call may have taken effect."
                ) from None
            parts = [_part(block) for block in result.content]
            if result.is_error:
                raise ToolError("\n".join(part.text for part in parts if isinstance(part, Text)) or "The tool failed.")
            return parts or to_json(result.structured_content)

        return call


def _part(block: ContentBlock) -> Content:
    body: Any = getattr(block, "resource", block)
    if hasattr(body, "text"):
        return Text(body.text)
    data = getattr(body, "data", None) or getattr(body, "blob", None)
    if data and body.mime_type in _MODELS_READ:
        return Media(body.mime_type, base64.b64decode(data))
    return Text(f"[{getattr(body, 'uri', None) or body.mime_type}]")
