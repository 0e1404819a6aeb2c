"""What the shared options were given, and the agent and the settings that it stands for."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turnkeep.core import paths
from turnkeep.core.errors import ConfigError, suggest

if TYPE_CHECKING:
    from turnkeep import Agent
    from turnkeep.cli.approvals import Approver
    from turnkeep.core.settings import Setting
    from turnkeep.toolsets import McpTools, Workspace
    from turnkeep.util.jsonio import Json


@dataclass(frozen=True, kw_only=True, repr=False)
class Flags:
    model: str | None = None
    base_url: str | None = None
    profile: str | None = None
    preset: str | None = None
    local: bool = False
    no_stream: bool = False
    settings: tuple[str, ...] = ()
    session_id: str | None = None
    latest: bool = False
    system: str | None = None
    tool_files: tuple[Path, ...] = ()
    workspace_folder: str | None = None
    mcp_files: tuple[Path, ...] = ()
    trust_mcp: bool = False
    read_only: bool = False
    allowed: tuple[str, ...] = ()
    store: str = "default"
    no_store: bool = False

    @cached_property
    def workspace(self) -> Workspace | None:
        if self.workspace_folder is None:
            return None
        from turnkeep.toolsets import Workspace

        return Workspace(self.workspace_folder, self.read_only)

    @cached_property
    def mcp(self) -> McpTools | None:
        """The MCP servers, which start on first use and stop at exit."""
        if not (self.mcp_files or self.workspace or self.trust_mcp):
            return None
        from turnkeep.cli.mcp_files import start_servers

        folder = self.workspace.folder if self.workspace else None
        return start_servers(
            self.mcp_files, folder, trust_folder=self.trust_mcp, read_only=self.read_only
        )

    def allows(self, tool_name: str) -> bool:
        """Whether --allow lets this tool run unasked."""
        return any(fnmatchcase(tool_name, pattern) for pattern in self._allowed_patterns)

    def approver(self) -> Approver:
        """An `approve` callback that asks on the terminal, and says no where there is none."""
        from turnkeep.cli.approvals import Approver

        return Approver(self.allows, self.workspace.preview if self.workspace else lambda _: None)

    def agent(self, approve: Approver | None = None) -> Agent:
        """The agent, with config.toml but without the settings that flags give."""
        from turnkeep import Agent
        from turnkeep.cli.tool_files import load_tools

        tools = [tool for path in self.tool_files for tool in load_tools(path)]
        toolsets = [each for each in (self.workspace, self.mcp) if each]
        if self.read_only and not toolsets:
            raise ConfigError("--read-only holds for --workspace and --mcp. Give one of them.")
        tools += [tool for toolset in toolsets for tool in toolset.tools]
        agent = Agent(
            system=self.system_with([self.system] if self.system else []),
            tools=tools,
            store=None if self.no_store else self.store,
            preset="default",
            approve=approve,
        )
        names = [tool.name for tool in agent.tools]
        down = tuple(f"mcp__{server}__" for server in self.mcp.failed) if self.mcp else ()
        for pattern in self._allowed_patterns:
            if "*" not in pattern and pattern not in names and not pattern.startswith(down):
                raise ConfigError(f"--allow names no tool: {pattern!r}. {suggest(pattern, names)}")
        return agent

    def endpoint_agent(self) -> Agent:
        """For commands that have no session to hold the flags' settings."""
        return self.agent().derive(**self.values())

    def system_with(self, own: list[Any]) -> str | list[Any] | None:
        """The system prompt. A workspace adds its fragments to the user's own."""
        return [*own, *self.workspace.system] if self.workspace else self.system

    def values(self) -> Json:
        """The settings that the flags give."""
        given: Json = {
            "model": self.model,
            "base_url": self.base_url,
            "profile": self.profile,
            "preset": self.preset,
            "local": self.local or None,
            "streaming": False if self.no_stream else None,
        }
        values = {key: value for key, value in given.items() if value is not None}
        for assignment in self.settings:
            key, has_value, text = assignment.partition("=")
            if not has_value:
                raise ConfigError("--set takes KEY=VALUE, such as --set max_tokens=2000.")
            setting = setting_named(key)
            values[setting.key] = setting.parse(text) if text else None
        if values.get("local") and values.get("base_url"):
            raise ConfigError("--local starts its own server. Leave out it or --base-url.")
        if values.get("local") and (file := paths.expanded(values.get("model") or "")).is_file():
            values["model"] = str(file.absolute())  # The session may go on in another folder.
        return values

    @property
    def _allowed_patterns(self) -> list[str]:
        return [name for each in self.allowed for name in each.replace(",", " ").split()]


def setting_named(typed: str) -> Setting:
    """A key may be typed as a flag would be, such as `max-tokens`."""
    from turnkeep.core.registry import Registry

    return Registry().schema.setting(typed.strip().lower().replace("-", "_"))
