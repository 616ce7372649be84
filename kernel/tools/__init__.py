"""Tools: from functions, from MCP servers, and the two that recall history."""
