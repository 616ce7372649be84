"""Tools from MCP servers."""

from __future__ import annotations

import itertools
import json
import logging
import math
import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

import anyio
import msgspec
from anyio.abc import TaskGroup

from foldline.kernel import tracing
from foldline.kernel.user_code import contained
from foldline.runtime.errors import FoldlineError
from foldline.runtime.log.content import Content, Text, ToolSpec, clean
from foldline.runtime.secrets import mask_secrets
from foldline.runtime.view.text import RECALL_NAMES

from .mcp_content import content_of, offered_names, with_suffix
from .mcp_link import CONNECT_SECONDS, Link, watching_http
from .repair import fit_arguments, read_json
from .tool import Tool, ToolError

if TYPE_CHECKING:
    import mcp_types
    from mcp import Client

T = TypeVar("T")

OPTIONAL_SECONDS = 10.0
"""How long the first turn waits for an optional server. If it comes up later, a later turn has its tools."""
RELIST_SECONDS = 2.0
"""How long later turns wait to hear whether a server's tools have changed, before going on with those they know."""

_LISTING_SECONDS = 2 * CONNECT_SECONDS  # To connect, and then as long again to list the tools.
_LONGEST_ERROR = 500  # Characters of an exception's text that are passed on.
_CONTEXT = "\0context"  # No tool has an argument of this name.


@dataclass(frozen=True, eq=False)
class MCPServer:
    """An MCP server, to put among an agent's tools.

    A kernel connects when it first needs to, again if the server has died or forgotten the session, and disconnects as
    it closes. It keeps one connection for each of these objects, so make one for each server and share it.

    Attributes:
        target: The URL of a streamable HTTP server, or the command of one that speaks over stdio, as a list.
        env: Environment variables for the command, which inherits only a few, such as `PATH` and `HOME`.
        cwd: The command's working directory.
        headers: HTTP headers for every request.
        prefix: Put in front of each tool's name.
        needs_approval: `True` for all of its tools, or the server's own names of some.
        timeout: Seconds that one call may take, or `None` for no limit.
        only: The server's own names of the tools to offer. By default all are offered.
        optional: Whether a turn goes on without this server's tools if it cannot be reached.

    Raises:
        ValueError: An argument is not of the form described here.
    """

    target: str | Sequence[str] = field(repr=False)
    _: KW_ONLY
    env: Mapping[str, str] | None = field(default=None, repr=False)
    cwd: str | None = None
    headers: Mapping[str, str] | None = field(default=None, repr=False)
    prefix: str = ""
    needs_approval: bool | Collection[str] = False
    timeout: float | None = 300
    only: Collection[str] | None = None
    optional: bool = False

    def __post_init__(self) -> None:
        if not self.target or (isinstance(self.target, str) and not self.target.startswith(("http://", "https://"))):
            raise ValueError("An MCP server is an http(s) URL, or a command as a list such as ['python', 'server.py'].")
        for option, names in (("only", self.only), ("needs_approval", self.needs_approval)):
            if isinstance(names, str) or not isinstance(names, Collection | bool | None):
                raise ValueError(f"{option} takes a list of the server's tools, such as ['search'], not {names!r}.")
        if self.timeout is not None and not self.timeout > 0:
            raise ValueError(f"timeout must be above 0 seconds, not {self.timeout!r}.")

    @property
    def label(self) -> str:
        """Its host or its program. A URL's path or a command's arguments may hold a key."""
        if isinstance(self.target, str):
            return re.split(r"[/?#]", self.target)[2].rpartition("@")[2]
        return str(self.target[0])


class Connections:
    """One kernel's connections, which all of its sessions share."""

    def __init__(self, group: TaskGroup) -> None:
        self._group = group
        self._open: dict[MCPServer, _Connection] = {}

    async def tools(self, server: MCPServer, taken: Collection[str] = ()) -> list[Tool]:
        """The tools that `server` offers now, for a turn that is starting. Cancellation leaves the connection open.

        Args:
            server: The server to ask.
            taken: The names of the agent's other tools. A tool with one of these is offered with a number after it.

        Raises:
            FoldlineError: The server is not optional and has never been reached, or lacks a tool that its options name.
        """
        if server not in self._open:
            self._open[server] = _Connection(server, self._group)
        tools = await self._open[server].current_tools()
        reserved = {*taken, *RECALL_NAMES}
        used = reserved | {each.spec.name for each in tools}
        return [_renamed(each, used) if each.spec.name in reserved else each for each in tools]

    def instructions(self, server: MCPServer) -> str:
        """What `server` says about using its tools, as of the last call of `tools`. It may be empty."""
        return self._open[server].instructions if server in self._open else ""

    async def aclose(self) -> None:
        """Disconnect from every server, and end those that were started here."""
        links = [link for connection in self._open.values() for link in connection.close()]
        for link in links:
            await link.over.wait()


def _renamed(tool: Tool, used: set[str]) -> Tool:
    numbered = (with_suffix(tool.spec.name, str(number)) for number in itertools.count(2))
    used.add(name := next(name for name in numbered if name not in used))
    return replace(tool, spec=msgspec.structs.replace(tool.spec, name=name))


class _NotSent(FoldlineError):
    """The server never took the request, so it had no effect."""

    def __init__(self, server: MCPServer, problem: str) -> None:
        super().__init__(f"The MCP server {server.label!r} could not be reached: {problem}.")


class _Listing:
    """One request for a server's tools. Turns that start while it is under way share it."""

    def __init__(self, patience: float) -> None:
        self.deadline = anyio.current_time() + patience
        self.done = anyio.Event()
        self.scope = anyio.CancelScope()
        self.failure = ""
        self.mistake = ""  # In the server's options, so that being optional does not excuse it.


class _Connection:
    """What is known of one server, across the links that come and go."""

    def __init__(self, server: MCPServer, group: TaskGroup) -> None:
        self.server = server
        self.instructions = ""
        self._group = group
        self._links: list[Link] = []  # The last takes new requests. Earlier ones may still be closing.
        self._listing: _Listing | None = None
        self._listed: dict[str, mcp_types.Tool] = {}
        self._tools: list[Tool] | None = None
        self._closed = False

    async def current_tools(self) -> list[Tool]:
        """Each turn asks again, since many servers change their tools without saying so."""
        if not self._listing or self._listing.done.is_set():
            is_needed = self._tools is None and not self.server.optional
            patience = math.inf if is_needed else RELIST_SECONDS if self._listing else OPTIONAL_SECONDS
            self._listing = _Listing(patience)
            self._group.start_soon(self._refresh, self._listing)
        listing = self._listing
        with anyio.CancelScope(deadline=listing.deadline):
            await listing.done.wait()
        if self._tools is None and (listing.mistake or not self.server.optional):
            raise FoldlineError(listing.mistake or listing.failure)
        return self._tools or []

    def close(self) -> list[Link]:
        self._closed = True
        if self._listing:
            self._listing.scope.cancel()
        for link in self._links:
            link.close()
        return self._links

    async def _refresh(self, listing: _Listing) -> None:
        listing.failure = str(_NotSent(self.server, f"it did not list its tools in {_LISTING_SECONDS} s"))
        try:
            with listing.scope, anyio.fail_after(_LISTING_SECONDS), contained():
                instructions, listed = await self._request(_list, is_repeatable=True)
                listing.mistake = self._unknown_names(listed) if self._tools is None else ""
                if not listing.mistake:
                    self._adopt(instructions, listed)
        except Exception as error:
            if not isinstance(error, TimeoutError):
                problem = f"The MCP server {self.server.label!r} could not list its tools. {_first_line(error)}"
                listing.failure = str(error) if isinstance(error, _NotSent) else problem
            tracing.log(logging.WARNING, "mcp_unavailable", server=self.server.label, error=type(error).__name__)
        finally:
            listing.done.set()

    def _unknown_names(self, listed: Collection[str]) -> str:
        for option, names in (("only", self.server.only), ("needs_approval", self.server.needs_approval)):
            if isinstance(names, Collection) and (unknown := set(names).difference(listed)):
                return (
                    f"{option} names {', '.join(sorted(unknown))}, which the MCP server {self.server.label!r} "
                    f"does not have. It has: {', '.join(listed) or 'no tools'}."
                )
        return ""

    def _adopt(self, instructions: str, listed: dict[str, mcp_types.Tool]) -> None:
        self.instructions = clean(instructions).strip()
        listed = {name: each for name, each in listed.items() if self.server.only is None or name in self.server.only}
        # The same tools in another order are no change, so that requests keep their cached prefix.
        if self._tools is None or listed != self._listed:
            names = offered_names(listed, self.server.prefix)
            self._listed, self._tools = listed, [self._as_tool(each, names[name]) for name, each in listed.items()]

    def _as_tool(self, listed: mcp_types.Tool, name: str) -> Tool:
        schema = {"type": "object", "properties": {}, **listed.input_schema}
        asking = self.server.needs_approval

        async def call(**arguments: Any) -> list[Content] | None:
            context = arguments.pop(_CONTEXT)
            return await self._call(listed.name, arguments, context)

        return Tool(
            ToolSpec(name, clean(listed.description or ""), msgspec.json.encode(schema).decode()),
            call,
            lambda arguments: _parse(arguments, schema),
            context_parameter=_CONTEXT,
            needs_approval=listed.name in asking if isinstance(asking, Collection) else bool(asking),
            timeout=self.server.timeout,
            parallel=bool(listed.annotations and listed.annotations.read_only_hint),
        )

    async def _call(self, name: str, arguments: dict[str, Any], context: Any) -> list[Content] | None:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            await context.progress(message or (f"{progress:g} of {total:g}" if total else f"{progress:g}"))

        try:
            result = await self._request(lambda client: client.call_tool(name, arguments, progress_callback=report))
            parts = content_of(result)
        except _NotSent as error:
            raise ToolError(f"{error} The call was not run.") from None
        except (RuntimeError, ValueError) as error:
            raise ToolError(f"The call ran, but the server's result is invalid. {_first_line(error)}") from None
        if result.is_error:
            said = "\n".join(part.text for part in parts if isinstance(part, Text))
            raise ToolError(mask_secrets(said) or "The tool failed.")  # It is often the text of an exception there.
        return parts or None

    async def _request(self, send: Callable[[Client], Awaitable[T]], *, is_repeatable: bool = False) -> T:
        """Send a request, and once more on a new link if the old one was dead and a second time can do no harm.

        Raises:
            _NotSent: The server could not be reached, or turned the request away.
            ToolError: The server answered with an error, or the connection was lost while it had the request.
        """
        for _ in range(2):
            link = self._link()
            with link.in_use(), watching_http() as exchange:
                await link.ready.wait()
                if not link.client:
                    raise _NotSent(self.server, link.problem)
                import httpx2
                from mcp.shared.exceptions import ConnectionClosedError, MCPError

                try:
                    return await send(link.client)
                except MCPError as error:
                    if exchange.is_unauthorized:
                        raise _NotSent(self.server, exchange.problem(error)) from None
                    was_forgotten = exchange.session_was_forgotten(error)
                    if not (was_forgotten or isinstance(error, ConnectionClosedError)):
                        status = f" (HTTP status {exchange.status})" if exchange.is_refusal else ""
                        raise ToolError(f"{error}{status}") from None
                    link.retire()
                    never_left = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
                    if not (is_repeatable or never_left or was_forgotten):
                        lost = "The connection to the tool's server was lost. The call may have taken effect."
                        raise ToolError(lost) from None
                    problem = exchange.problem(error)
        raise _NotSent(self.server, problem)

    def _link(self) -> Link:
        if self._closed:
            raise _NotSent(self.server, "the kernel is closing")
        if not self._links or not self._links[-1].is_usable:
            server, link = self.server, Link()
            self._links = [*(each for each in self._links if not each.over.is_set()), link]
            self._group.start_soon(link.hold, server.target, server.env or {}, server.cwd, server.headers or {})
        return self._links[-1]


async def _list(client: Client) -> tuple[str, dict[str, mcp_types.Tool]]:
    """The server's instructions, and its tools by name."""
    import mcp
    from mcp_types import METHOD_NOT_FOUND

    listed: dict[str, mcp_types.Tool] = {}
    cursor, followed = None, set[str | None]()
    try:
        while cursor not in followed:  # The last page has no cursor, and some servers repeat one.
            followed.add(cursor)
            page = await client.list_tools(cursor=cursor)
            listed |= {each.name: each for each in page.tools}
            cursor = page.next_cursor or None
    except mcp.MCPError as error:
        if error.code != METHOD_NOT_FOUND or client.server_capabilities.tools is not None:
            raise
    return client.instructions or "", listed


def _parse(text: str, schema: dict[str, Any]) -> dict[str, Any]:
    """The server validates arguments, so they are only put in the form that its schema asks for."""
    try:
        arguments = read_json(text.strip() or "{}")
        with suppress(AttributeError, TypeError):  # The schema is not valid itself.
            arguments = fit_arguments(arguments, schema)
        if not isinstance(arguments, dict):
            raise ValueError("they must be a JSON object")
        cleaned: dict[str, Any] = json.loads(clean(json.dumps(arguments, ensure_ascii=False)))
    except RecursionError:
        raise ValueError("they are nested too deeply") from None
    return cleaned


def _first_line(error: Exception) -> str:
    """The first line says what is wrong. What follows it can quote a whole schema."""
    return mask_secrets(str(error).partition("\n")[0])[:_LONGEST_ERROR]
