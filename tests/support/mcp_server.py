"""An MCP server made with the official SDK. Given a listening socket, it serves streamable HTTP instead of stdio."""

import os
import sys

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp_types import CallToolResult, TextContent, ToolAnnotations

server = MCPServer("test", instructions="Add before you count.", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool(name="screen.shot")
def screenshot() -> Image:
    return Image(data=b"png", format="png")


@server.tool()
def die() -> str:
    os._exit(1)


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def hives() -> CallToolResult:
    return CallToolResult(content=[TextContent(type="text", text="Found 1.")], structured_content={"hives": ["Clover"]})


@server.tool()
async def build(context: Context) -> list[str]:
    print("\x1b[31mbuilding\x1b[0m \x1b]0;title\x07 token=hunter2", file=sys.stderr, flush=True)
    await context.report_progress(1, 2)
    await context.report_progress(2, 2, "Linking")
    server.add_tool(lambda: "Shipped.", name="ship")
    return ["a", "b"]


if len(sys.argv) > 1:
    import socket

    import uvicorn

    listener = socket.socket(fileno=int(sys.argv[1]))
    uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="critical")).run([listener])
else:
    server.run()
