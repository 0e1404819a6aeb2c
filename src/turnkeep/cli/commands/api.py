"""`turnkeep api`: an agent over HTTP."""

import hmac
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from turnkeep.cli.agent_file import load, worker_options
from turnkeep.core.errors import ConfigError
from turnkeep.core.listening import allow_sockets, listen, url_of

if TYPE_CHECKING:
    from starlette.requests import Request

    from turnkeep.server.app import Authenticate

KEY_OWNER = "api"
_SOCKETS = 8192


@click.command("api")
@worker_options
@click.option(
    "--host", default="127.0.0.1", show_default=True, metavar="ADDRESS", help="Where to listen."
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    metavar="N",
    help="0 takes a free one.",
)
@click.option(
    "--key",
    envvar="TURNKEEP_API_KEY",
    metavar="KEY",
    help="The Bearer key, if the file has no `authenticate`. Or set TURNKEEP_API_KEY.",
)
@click.option("--no-work", is_flag=True, help="Leave the turns to `turnkeep worker`.")
@click.option("--origin", "origins", multiple=True, metavar="URL", help="Allow this site's pages.")
@click.option(
    "--client-may-set",
    multiple=True,
    metavar="NAME",
    help="A setting, or tools, urls or instructions.",
)
@click.option(
    "--static",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Also serve this folder's files, to anyone.",
)
def command(
    host: str,
    port: int,
    key: str | None,
    no_work: bool,
    origins: tuple[str, ...],
    client_may_set: tuple[str, ...],
    static: Path | None,
    **flags: Any,
) -> None:
    """Serve the `agent` of FILE.py, with its `authenticate` and `prepare` if it has them."""
    if not all(map(find_spec, ("starlette", "uvicorn", "prometheus_client", "ag_ui"))):
        raise ConfigError(
            'The server needs its extra. In turnkeep\'s folder, run: pip install ".[server]"'
        )
    from starlette.staticfiles import StaticFiles

    from turnkeep.server import create_app
    from turnkeep.server.serving import serve

    module, agent, options = load(**flags)
    if (authenticate := getattr(module, "authenticate", None)) and key:
        click.echo("The key is not used, since the file has an authenticate.", err=True)
    app = create_app(
        agent,
        authenticate=authenticate or _bearer(key),
        work=not no_work,
        origins=origins,
        client_may_set=client_may_set,
        **options,
    )
    if static:
        app.mount("/", StaticFiles(directory=static, html=True))
    allow_sockets(_SOCKETS)
    with listen(host, port) as listener:
        click.echo(f"Serving {agent.name} at {url_of(listener)}")
        if not ip_address(listener.getsockname()[0]).is_loopback:
            click.echo("Other machines can connect, over plain HTTP. Put TLS in front.", err=True)
        serve(app, listener)


def _bearer(key: str | None) -> "Authenticate":
    if not (key and key.strip()):
        raise ConfigError(
            "The server has no way to authenticate. Give --key, set TURNKEEP_API_KEY, or define "
            "authenticate(request) in the file."
        )
    wanted = key.strip().encode()

    async def authenticate(request: "Request") -> str | None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode("latin-1"), wanted)
        return KEY_OWNER if is_right and scheme.lower() == "bearer" else None

    return authenticate
