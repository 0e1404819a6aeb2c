"""Tools that the endpoint runs itself: search, fetch, code, tool search and remote MCP servers."""
