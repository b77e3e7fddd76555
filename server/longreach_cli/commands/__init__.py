"""The `longreach` command."""

import typer

from longreach_cli.commands import evaluate
from longreach_cli.commands.ask import ask
from longreach_cli.commands.finetune import finetune
from longreach_cli.commands.serve import serve

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(serve)
app.command()(ask)
app.command()(finetune)
app.add_typer(evaluate.app, name="eval")


@app.callback()
def main() -> None:
    """A long-context LLM inference server."""
