"""The `longreach` command."""

import typer

from longreach_server.commands import evaluate
from longreach_server.commands.ask import ask
from longreach_server.commands.finetune import finetune
from longreach_server.commands.serve import serve

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(serve)
app.command()(ask)
app.command()(finetune)
app.add_typer(evaluate.app, name="eval")


@app.callback()
def main() -> None:
    """A long-context LLM inference server."""
