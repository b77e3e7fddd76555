"""The `longreach` command, with one module for each subcommand."""

import sys
from functools import wraps

import typer

from longreach_cli.commands.ask import ask
from longreach_cli.commands.evaluate import needle, perplexity, ruler
from longreach_cli.commands.finetune import finetune
from longreach_cli.commands.flags import Command, expand_dataclasses
from longreach_cli.commands.serve import serve
from longreach_cli.errors import CommandError
from longreach_engine import EngineError, StartupError


def _add_command(group: typer.Typer, command: Command, env_prefix: str | None = None) -> None:
    """An expected error ends the command with one line on stderr, and no traceback."""
    expanded = expand_dataclasses(command, env_prefix)

    @group.command()
    @wraps(expanded)
    def run(**values: object) -> None:
        try:
            expanded(**values)
        except BrokenPipeError:
            raise  # as after `| head`; typer exits quietly
        except (CommandError, StartupError, EngineError, OSError) as error:
            print(f"longreach: {error}", file=sys.stderr)
            raise typer.Exit(1) from None


app = typer.Typer(
    help="A long-context LLM inference server.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
_add_command(app, serve, env_prefix="LONGREACH_")
_add_command(app, ask)
_add_command(app, finetune)

_eval = typer.Typer(help="Measure what a served model finds in long prompts.", no_args_is_help=True)
_add_command(_eval, needle)
_add_command(_eval, ruler)
_add_command(_eval, perplexity)
app.add_typer(_eval, name="eval")
