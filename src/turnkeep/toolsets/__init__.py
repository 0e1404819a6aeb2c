"""Ready-made tools: those of a folder, and those of MCP servers."""

from turnkeep.toolsets.shell import ShellResult, run_shell
from turnkeep.toolsets.workspace.workspace import Workspace

__all__ = ["ShellResult", "Workspace", "run_shell"]
