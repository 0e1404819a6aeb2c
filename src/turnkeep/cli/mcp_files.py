"""`--mcp FILE`, and the workspace's own `.mcp.json` if the user trusts it."""

import logging
from collections.abc import Sequence
from pathlib import Path

from turnkeep.core.errors import ConfigError
from turnkeep.toolsets import McpTools
from turnkeep.toolsets.mcp import servers, trust


def start_servers(
    named: Sequence[Path],
    given: Sequence[servers.Server],
    folder: Path | None,
    *,
    trust_folder: bool,
    read_only: bool,
) -> McpTools | None:
    own = folder / ".mcp.json" if folder else None
    trusted: list[servers.Server] = []
    if own is None or not own.is_file():
        if trust_folder:
            raise ConfigError("--trust-mcp needs a --workspace that has a .mcp.json.")
    elif trust_folder or own not in [path.resolve() for path in named]:
        trusted = _if_trusted(own, trust_folder)
    # An editor may have read the same file.
    listed = {server.name: server for server in (*trusted, *given)}.values()
    if not named and not listed:
        return None
    # The SDK logs a traceback for each stray line that a server prints.
    logging.getLogger("mcp").setLevel(logging.CRITICAL)
    return McpTools(*named, *listed, read_only=read_only, skip_failed=True).connect()


def _if_trusted(path: Path, from_now_on: bool) -> list[servers.Server]:
    data = servers.read_file(path)  # Once, so that what is checked is what runs.
    if not (from_now_on or trust.is_trusted(path, data)):
        logging.getLogger("turnkeep.mcp").warning(
            "%s is new or changed, so its servers were not started. "
            "Read it, then add --trust-mcp once.",
            path,
        )
        return []
    found = servers.from_file(path, data)
    if from_now_on:
        trust.trust(path, data)
    return found
