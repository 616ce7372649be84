"""An MCP server made with the official SDK. Given a listening socket, it serves streamable HTTP instead of stdio."""

import os
import sys

from mcp.server.mcpserver import Image, MCPServer

server = MCPServer("test", log_level="CRITICAL")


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


if len(sys.argv) > 1:
    import socket

    import uvicorn

    listener = socket.socket(fileno=int(sys.argv[1]))
    uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="critical")).run([listener])
else:
    server.run()
