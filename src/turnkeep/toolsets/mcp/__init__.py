"""The tools of MCP servers. Only `connection` imports the `mcp` SDK, on first use."""
