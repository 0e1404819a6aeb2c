"""`turnkeep serve`: the gateway."""

from importlib.util import find_spec
from ipaddress import ip_address
from typing import Any

import click

from turnkeep.core.errors import ConfigError
from turnkeep.core.listening import listen, url_of


@click.command("serve")
@click.option("--upstream", metavar="URL", help="A chat-completions server. The URL ends in /v1.")
@click.option("--upstream-key", metavar="KEY", help="Its key. Or set TURNKEEP_UPSTREAM_KEY.")
@click.option(
    "--key",
    metavar="KEY",
    help="The key that clients send. Or set TURNKEEP_GATEWAY_KEY. Otherwise one is generated.",
)
@click.option("--host", metavar="ADDRESS", help="Where to listen.  [default: 127.0.0.1]")
@click.option("--port", type=int, metavar="N", help="0 takes a free one.  [default: 8787]")
@click.option("--workers", type=int, metavar="N", help="Processes.  [default: 1]")
@click.option("--vendor", metavar="NAME", help="The middle word of x-turnkeep-… headers.")
@click.option(
    "--tolerate/--no-tolerate",
    default=None,
    help="Translate or drop what the strict contract refuses. Coding agents need this.",
)
@click.option("--max-requests", type=int, metavar="N", help="Requests per worker.  [default: 1024]")
@click.option("--max-body-mib", type=int, metavar="N", help="Largest request.  [default: 32]")
@click.option(
    "--timeout",
    type=float,
    metavar="SECONDS",
    help="Longest silence of an upstream.  [default: 600]",
)
@click.option(
    "--drain-seconds", type=int, metavar="N", help="Time to finish after SIGTERM.  [default: 25]"
)
def command(**flags: Any) -> None:
    """Serve Anthropic Messages over OpenAI-style chat-completions servers.

    Models, upstreams and named keys go under [gateway] in config.toml.
    """
    if not all(map(find_spec, ("uvicorn", "prometheus_client", "pypdf"))):
        raise ConfigError(
            'The gateway needs its extra. In turnkeep\'s folder, run: pip install ".[gateway]"'
        )
    from turnkeep.gateway import server, settings

    loaded = settings.load(flags)
    with listen(loaded.options.host, loaded.options.port) as listener:
        click.echo(f"Serving Messages at {url_of(listener)}")
        if loaded.is_key_generated:
            click.echo(f"Client key, for this run only: {loaded.keys[settings.DEFAULT].reveal()}")
        if not ip_address(listener.getsockname()[0]).is_loopback:
            click.echo("Other machines can connect, over plain HTTP. Put TLS in front.", err=True)
        server.serve(loaded, listener)
