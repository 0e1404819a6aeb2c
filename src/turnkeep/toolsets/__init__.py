"""Ready-made tools: those of a folder, and those of MCP servers."""

from turnkeep.toolsets.mcp.toolset import McpTools
from turnkeep.toolsets.shell import ShellResult, run_shell
from turnkeep.toolsets.workspace.workspace import Workspace

__all__ = ["McpTools", "ShellResult", "Workspace", "run_shell"]
