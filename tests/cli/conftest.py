import pytest
from click.testing import CliRunner

from turnkeep.cli.main import main


@pytest.fixture
def cli():
    """The command line in this process, which spares each test the SDK's import."""

    def run(*arguments, stdin=""):
        return CliRunner().invoke(main, [*map(str, arguments)], input=stdin, catch_exceptions=False)

    return run


@pytest.fixture
def ask(cli, endpoint):
    flags = "--base-url", endpoint.url, "--model", endpoint.model, "--profile", "anthropic"
    return lambda *arguments, **options: cli("ask", *flags, *arguments, **options)
