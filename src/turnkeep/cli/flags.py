"""What the shared options were given, and the agent and the settings that it stands for."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turnkeep.core import paths
from turnkeep.core.errors import ConfigError, suggest

if TYPE_CHECKING:
    from turnkeep import Agent
    from turnkeep.core.settings import Setting
    from turnkeep.tools.executor import Approve
    from turnkeep.toolsets import McpTools, Mode, Permissions, Workspace
    from turnkeep.toolsets.mcp.servers import Server
    from turnkeep.util.jsonio import Json


@dataclass(frozen=True, kw_only=True, repr=False)
class Flags:
    model: str | None = None
    provider: str | None = None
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
    mcp_servers: tuple[Server, ...] = ()
    """An editor's."""
    trust_mcp: bool = False
    chosen_mode: Mode | None = None
    only_reads: bool = False
    allowed: tuple[str, ...] = ()
    denied: tuple[str, ...] = ()
    store: str = "default"
    no_store: bool = False

    @cached_property
    def permissions(self) -> Permissions:
        from turnkeep.toolsets import Permissions

        if self.only_reads and self.chosen_mode not in (None, "read-only"):
            raise ConfigError(f"Give only one of --read-only and --mode {self.chosen_mode}.")
        mode = "read-only" if self.only_reads else self.chosen_mode
        folder = paths.expanded(self.workspace_folder) if self.workspace_folder else None
        return Permissions.of_user(folder, mode, self.allowed, self.denied)

    @property
    def read_only(self) -> bool:
        return self.permissions.mode == "read-only"

    @cached_property
    def workspace(self) -> Workspace | None:
        if self.workspace_folder is None:
            return None
        from turnkeep.toolsets import Workspace

        return Workspace(self.workspace_folder, permissions=self.permissions)

    @cached_property
    def mcp(self) -> McpTools | None:
        """The MCP servers, which start on first use and stop at exit."""
        if not (self.mcp_files or self.workspace or self.trust_mcp):
            return None
        from turnkeep.cli.mcp_files import start_servers

        folder = self.workspace.folder if self.workspace else None
        return start_servers(
            self.mcp_files,
            self.mcp_servers,
            folder,
            trust_folder=self.trust_mcp,
            read_only=self.read_only,
        )

    def agent(self, approve: Approve | None = None) -> Agent:
        """The agent, with config.toml but without the settings that flags give."""
        from turnkeep import Agent
        from turnkeep.cli.tool_files import load_tools

        if not (self.workspace or self.mcp) and (
            self.only_reads or self.chosen_mode not in (None, "ask")
        ):
            flag = "--read-only" if self.only_reads else "--mode"
            raise ConfigError(f"{flag} holds for --workspace and --mcp. Give one of them.")
        tools = [tool for path in self.tool_files for tool in load_tools(path)]
        agent = Agent(
            system=self.system,
            tools=[*tools, *([self.mcp] if self.mcp else ())],
            store=None if self.no_store else self.store,
            preset="default",
            approve=approve,
        )
        if self.workspace:
            agent = self.workspace.equip(agent)
        elif agent.tools or self.mcp:
            guard = self.permissions.guard
            agent = agent.derive(tools=[*map(guard, agent.tools), *map(guard, agent.toolsets)])
        if self.allowed or self.denied:
            offered = [*agent.tools, *(self.mcp.tools if self.mcp else ())]
            self._check_rules([tool.name for tool in offered])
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
            "provider": self.provider,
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

    def _check_rules(self, names: list[str]) -> None:
        from turnkeep.toolsets.permissions import parse_rules

        down = tuple(f"mcp__{server}__" for server in self.mcp.failed) if self.mcp else ()
        for flag, texts in (("--allow", self.allowed), ("--deny", self.denied)):
            for name in (rule.tool for rule in parse_rules(texts)):
                if "*" not in name and name not in names and not name.startswith(down):
                    raise ConfigError(f"{flag} names no tool: {name!r}. {suggest(name, names)}")


def setting_named(typed: str) -> Setting:
    """A key may be typed as a flag would be, such as `max-tokens`."""
    from turnkeep.core.registry import Registry

    return Registry().schema.setting(typed.strip().lower().replace("-", "_"))
