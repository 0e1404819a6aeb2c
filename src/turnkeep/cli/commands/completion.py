"""`turnkeep completion`: the script that makes Tab work in a shell."""

import click
from click.shell_completion import get_completion_class


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print a shell's completion script.

    \b
    bash: eval "$(turnkeep completion bash)"   in ~/.bashrc
    zsh:  eval "$(turnkeep completion zsh)"    in ~/.zshrc, after compinit
    fish: turnkeep completion fish > ~/.config/fish/completions/turnkeep.fish
    """
    kind = get_completion_class(shell)
    assert kind
    click.echo(kind(context.find_root().command, {}, "turnkeep", "_TURNKEEP_COMPLETE").source())
