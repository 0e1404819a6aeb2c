"""Ready-made tools: those of a folder, and those of MCP servers."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "MODES",
    "Buffers",
    "Conflict",
    "FileChange",
    "Job",
    "McpTools",
    "Mode",
    "Permissions",
    "Restored",
    "Review",
    "ShellResult",
    "Workspace",
    "run_shell",
]

if TYPE_CHECKING:
    from turnkeep.toolsets.jobs import Job
    from turnkeep.toolsets.mcp.toolset import McpTools
    from turnkeep.toolsets.permissions import MODES, Mode, Permissions
    from turnkeep.toolsets.shell import ShellResult, run_shell
    from turnkeep.toolsets.snapshots import Conflict, Restored
    from turnkeep.toolsets.texts import FileChange
    from turnkeep.toolsets.workspace.file_tools import Buffers
    from turnkeep.toolsets.workspace.policy import Review
    from turnkeep.toolsets.workspace.workspace import Workspace
else:
    # The lightest first, so that the app's start does not wait for tools that it may not have.
    _MODULES = "permissions jobs shell texts snapshots workspace.policy workspace.file_tools"

    def __getattr__(name):
        if name in __all__:
            for module in (*_MODULES.split(), "workspace.workspace", "mcp.toolset"):
                if found := vars(import_module(f"{__name__}.{module}")).get(name):
                    return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
