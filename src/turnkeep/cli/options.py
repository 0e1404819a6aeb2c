"""The options that several commands take. `Flags` holds what most of them were given."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click

from turnkeep.app.file_names import path_or_url
from turnkeep.cli.output import Command


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    return lambda command: reduce(lambda wrapped, add: add(wrapped), reversed(options), command)


attach_option = click.option(
    "-a",
    "--attach",
    "attachments",
    multiple=True,
    metavar="FILE",
    callback=lambda _, __, typed: [*map(path_or_url, typed)],
    help="Send an image, a PDF or a text file along; for the first two, a URL will do.",
)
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
endpoint_options = together(
    click.option("-m", "--model", help="The model's id; with --local, a .gguf file."),
    click.option("--provider", help="The protocol: anthropic, the default, or openai."),
    click.option("--base-url", metavar="URL", help="A compatible endpoint, such as Ollama."),
    click.option("--profile", help="The kind of endpoint: anthropic, ollama, llama-server..."),
    click.option("--preset", help="A preset of config.toml."),
    click.option("--local", is_flag=True, help="Run a small model on this machine; needs no key."),
    click.option("--no-stream", is_flag=True, help="Ask for each reply in one piece."),
    click.option(
        "--set",
        "settings",
        multiple=True,
        metavar="KEY=VALUE",
        help="Any setting. Lists and mappings are JSON; an empty value removes a stored one.",
    ),
)
agent_options = together(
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
session_options = together(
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
    click.option(
        "--mode",
        "chosen_mode",
        type=click.Choice(["ask", "auto", "read-only"]),
        help="ask before each change (the default), work unasked in a sandbox, or change nothing.",
    ),
    click.option("--read-only", "only_reads", is_flag=True, help="The same as --mode read-only."),
    click.option(
        "--allow",
        "allowed",
        multiple=True,
        metavar="RULE",
        help="Do not ask for this: a tool, 'shell(git diff *)' or 'edit(docs/**)'.",
    ),
    click.option(
        "--deny", "denied", multiple=True, metavar="RULE", help="Never run this: 'read(.env)'."
    ),
    store_option,
    click.option("--no-store", is_flag=True, help="Keep nothing."),
)
