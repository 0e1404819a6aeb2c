"""The flags that commands share, and the agent and session that they stand for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from functools import cached_property, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from turnkeep.cli.output import Command
from turnkeep.core import paths
from turnkeep.core.errors import ConfigError, SessionNotFound, suggest

if TYPE_CHECKING:
    from turnkeep import Agent, Session
    from turnkeep.cli.approvals import Approver
    from turnkeep.core.jsonio import Json
    from turnkeep.toolsets import McpTools, Workspace


def _options(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    return lambda command: reduce(lambda wrapped, add: add(wrapped), reversed(options), command)


store_option = click.option(
    "--store",
    default="default",
    metavar="PATH|URL",
    help="A SQLite file or a postgresql:// URL. By default, sessions.db in the data folder.",
)
schema_option = click.option(
    "--schema",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Answer with JSON that fits this JSON schema.",
)
endpoint_options = _options(
    click.option("-m", "--model", help="The model's id; with --local, a .gguf file."),
    click.option("--base-url", metavar="URL", help="A compatible endpoint, such as Ollama."),
    click.option("--profile", help="The kind of endpoint: anthropic, ollama, llama-server..."),
    click.option("--preset", help="A preset of config.toml."),
    click.option("--local", is_flag=True, help="Run a small model on this machine; needs no key."),
    click.option("--no-stream", is_flag=True, help="Ask for each reply in one piece."),
    click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Any setting."),
)
agent_options = _options(
    click.option("-s", "--system", help="The system prompt."),
    click.option(
        "--tools",
        "tool_files",
        multiple=True,
        metavar="FILE.py",
        type=click.Path(path_type=Path),
        help="Offer the public functions of this file as tools.",
    ),
)
session_options = _options(
    click.option("--session", "session_id", metavar="ID", help="Open this session, or create it."),
    click.option("-c", "--continue", "latest", is_flag=True, help="This folder's latest session."),
    agent_options,
    click.option(
        "--workspace",
        "workspace_folder",
        metavar="DIR",
        type=click.Path(),
        help="Offer tools that read and edit this folder, and a shell.",
    ),
    click.option(
        "--mcp",
        "mcp_files",
        multiple=True,
        metavar="FILE",
        type=click.Path(path_type=Path),
        help="Start the MCP servers of this .mcp.json, and offer their tools.",
    ),
    click.option(
        "--trust-mcp", is_flag=True, help="Use the workspace's .mcp.json, until it changes."
    ),
    click.option("--read-only", is_flag=True, help="Refuse edits, the shell and the like."),
    click.option(
        "--allow",
        "allowed",
        multiple=True,
        metavar="TOOL",
        help="Run this tool without asking. Takes commas and *.",
    ),
    store_option,
    click.option("--no-store", is_flag=True, help="Keep nothing."),
)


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

    @classmethod
    def take(cls, options: Json) -> Flags:
        """Take the shared flags out of a command's options."""
        return cls(**{f.name: options.pop(f.name) for f in fields(cls) if f.name in options})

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

    def agent(self, **parts: Any) -> Agent:
        """The agent, with config.toml but without the settings that flags give."""
        from turnkeep import Agent
        from turnkeep.cli.tool_files import load_tools

        tools = [tool for path in self.tool_files for tool in load_tools(path)]
        toolsets = [each for each in (self.workspace, self.mcp) if each]
        if self.read_only and not toolsets:
            raise ConfigError("--read-only holds for --workspace and --mcp. Give one of them.")
        tools += [tool for toolset in toolsets for tool in toolset.tools]
        agent = Agent(
            system=self._system([self.system] if self.system else []),
            tools=[*tools, *parts.pop("tools", ())],
            store=None if self.no_store else self.store,
            preset="default",
            **parts,
        )
        names = [tool.name for tool in agent.tools]
        for pattern in self._allowed_patterns:
            if "*" not in pattern and pattern not in names:
                raise ConfigError(f"--allow names no tool: {pattern!r}. {suggest(pattern, names)}")
        return agent

    def endpoint_agent(self) -> Agent:
        """For commands that have no session to hold the flags' settings."""
        agent = self.agent()
        return agent.derive(**self.values(agent))

    def session(self, agent: Agent, *, must_be_ready: bool = True) -> tuple[Agent, Session]:
        """The session, with the flags as its overrides, and an agent that has their secrets."""
        values = self.values(agent)
        secrets = {key: values.pop(key) for key in list(values) if agent.settings[key].secret}
        session_id, owner, stored = self._which(agent)
        if secrets:
            # A key belongs to the endpoint in force beside it, and beats a stored api_key_env.
            config = _rehearse(agent, stored, values).config
            agent = agent.derive(base_url=config["base_url"], **secrets)
            values["api_key_env"] = None
        if must_be_ready:
            _rehearse(agent, stored, values).check_ready()
        session = agent.session(session_id, owner=owner)
        if self.workspace and self.system is None:
            from turnkeep.toolsets.workspace.workspace import SOURCE

            # The workspace's fragments must not displace a --system given in an earlier run.
            if earlier := [each for each in session.system if each.get("source") != SOURCE]:
                agent = agent.derive(system=self._system(earlier))
                session = agent.session(session_id, owner=owner)
        if values:
            session.configure(**values)
        return agent, session

    def values(self, agent: Agent) -> Json:
        """The settings that the flags give."""
        known = agent.settings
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
            key = key.strip().lower().replace("-", "_")
            if not has_value:
                raise ConfigError("--set takes KEY=VALUE, such as --set max_tokens=2000.")
            if key not in known:
                raise ConfigError(f"Unknown setting {key!r}. {suggest(key, known)}")
            values[key] = known[key].parse(text) if text else None
        if values.get("local") and values.get("base_url"):
            raise ConfigError("--local starts its own server. Leave out it or --base-url.")
        if values.get("local") and values.get("model"):
            values["model"] = str(paths.expanded(values["model"]).absolute())
        return values

    @property
    def _allowed_patterns(self) -> list[str]:
        return [name for each in self.allowed for name in each.replace(",", " ").split()]

    def _system(self, own: list[Any]) -> str | list[Any] | None:
        return [*own, *self.workspace.system] if self.workspace else self.system

    def _which(self, agent: Agent) -> tuple[str | None, str | None, Json]:
        """The session's id, owner and stored overrides."""
        from turnkeep.agent.edits import new_session_id

        if sum(map(bool, (self.session_id, self.latest, self.no_store))) > 1:
            raise ConfigError("Give only one of --session, --continue and --no-store.")
        session_id = self.session_id
        if self.latest:
            latest = agent.sessions.list(folder=str(Path.cwd()), limit=50)
            if not latest:
                raise SessionNotFound("No session was begun in this folder. Leave out --continue.")
            # A run of the app that sent nothing leaves a session with no title.
            session_id = next((each for each in latest if each["title"]), latest[0])["id"]
        if session_id is None:
            return None if self.no_store else new_session_id(), None, {}
        try:
            stored = open_stored(agent, session_id)
        except SessionNotFound:
            return session_id, None, {}
        return session_id, stored.owner, stored.overrides


def open_stored(agent: Agent, session_id: str) -> Session:
    """Whoever can read the store's file may open any owner's session."""
    return agent.session(session_id, create=False, owner=agent.sessions.get(session_id)["owner"])


def _rehearse(agent: Agent, stored: Json, values: Json) -> Session:
    """The same settings on a session in memory, so that wrong ones leave nothing behind."""
    session = agent.session()
    session.configure(**{key: value for key, value in stored.items() if key in agent.settings})
    session.configure(**values)
    return session
