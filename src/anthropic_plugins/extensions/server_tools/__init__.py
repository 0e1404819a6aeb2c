"""Tools that the endpoint runs itself: search, fetch, code, tool search and remote MCP servers."""

from anthropic_plugins.extensions.server_tools.extension import AnthropicServerToolsExtension

__all__ = ["AnthropicServerToolsExtension"]
