"""FILE.py of `turnkeep api` and `turnkeep worker`, and the options that the two share."""

from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import click

from turnkeep.cli.flags import Flags
from turnkeep.cli.options import endpoint_options, together
from turnkeep.core.errors import ConfigError

if TYPE_CHECKING:
    from turnkeep import Agent

worker_options = together(
    click.argument("file", metavar="FILE.py", type=click.Path(path_type=Path)),
    endpoint_options,
    click.option("--store", metavar="PATH|URL", help="In place of the agent's own store."),
    click.option(
        "-n",
        "--concurrency",
        type=click.IntRange(1),
        metavar="N",
        help="Turns at once. By default 64 for worker, and 2,048 for api.",
    ),
    click.option(
        "--per-owner", type=click.IntRange(1), metavar="N", help="Turns of one owner at once."
    ),
    click.option(
        "--grace",
        type=click.FloatRange(0),
        metavar="SECONDS",
        help="Time to hand turns over after SIGTERM.  [default: 25]",
    ),
)


def load(file: Path, store: str | None, **given: Any) -> tuple[ModuleType, "Agent", dict[str, Any]]:
    """The module, its agent under the flags, and the options for `work`."""
    from turnkeep import Agent
    from turnkeep.cli.tool_files import blamed_on, run_file

    if not file.is_file():
        raise ConfigError(f"There is no file {file}.")
    with blamed_on(file):
        module = run_file(file)
    if not isinstance(agent := getattr(module, "agent", None), Agent):
        raise ConfigError(f"{file} has no agent. Write in it: agent = Agent(...)")
    options = {name: given.pop(name) for name in ("concurrency", "per_owner", "grace")}
    options["prepare"] = getattr(module, "prepare", None)
    changes = Flags(**given).values() | {"name": agent.name or file.stem}
    try:
        store or agent.sessions.list(limit=0)
    except ConfigError:  # It has none.
        store = "default"
    click.get_current_context().with_resource(agent)
    # Also in the module, so that what its `prepare` derives has the flags too.
    agent = vars(module)["agent"] = agent.derive(**changes, **({"store": store} if store else {}))
    agent.sessions.list(limit=1)  # A bad store fails now.
    return module, agent, {name: value for name, value in options.items() if value is not None}
