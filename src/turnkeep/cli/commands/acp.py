"""`turnkeep acp`: the Agent Client Protocol on standard input and output."""

import os
import stat
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from turnkeep.cli.chosen_session import open_chosen
from turnkeep.cli.flags import Flags
from turnkeep.cli.options import attach_option, endpoint_options, session_options
from turnkeep.core import paths
from turnkeep.core.errors import ConfigError

if TYPE_CHECKING:
    from turnkeep.toolsets.mcp.servers import Server


@click.command("acp")
@endpoint_options
@session_options
@attach_option
def command(attachments: list[Path | str], **options: Any) -> None:
    """Be an editor's agent, over the Agent Client Protocol.

    Each session works in the folder that the editor names.
    """
    if not (find_spec("acp") and find_spec("mcp")):
        raise ConfigError('Editors need an extra. In turnkeep\'s folder: pip install ".[acp]"')
    flags = Flags(**options)
    _ = flags.values(), flags.permissions  # A wrong option is refused now, not at each session.
    if flags.trust_mcp and not flags.workspace_folder:
        raise ConfigError("--trust-mcp holds for one folder. Name it with --workspace.")
    if sys.platform != "win32" and not all(map(_is_piped, (0, 1))):
        raise ConfigError("An editor starts this command. In a terminal, use `turnkeep chat`.")
    import asyncio

    from turnkeep import Agent
    from turnkeep.acp.conversation import Opened
    from turnkeep.acp.server import AcpAgent
    from turnkeep.core.attachments import load

    def open_in(folder: Path, session_id: str | None, servers: "list[Server]") -> Opened:
        nonlocal flags
        named = flags.workspace_folder and paths.expanded(flags.workspace_folder).resolve()
        own = replace(
            flags,
            workspace_folder=str(folder),
            mcp_servers=tuple(servers),
            trust_mcp=flags.trust_mcp and named == folder.resolve(),
        )
        if session_id:
            own = replace(own, session_id=session_id, latest=False)
        else:  # --session and --continue choose only the first.
            flags = replace(flags, session_id=None, latest=False)
        assert own.workspace
        agent, session = open_chosen(
            own, own.agent(), must_be_ready=False, folder=str(own.workspace.folder)
        )
        return Opened(agent, session, own.workspace, own.mcp)

    stored = None if flags.no_store else Agent(store=flags.store)
    asyncio.run(AcpAgent(open_in, stored, [*map(load, attachments)]).serve())


def _is_piped(descriptor: int) -> bool:
    mode = os.fstat(descriptor).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
