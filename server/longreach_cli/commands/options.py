"""What the commands share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from longreach_cli.http_client import CommandError
from longreach_engine import EngineError, StartupError

URL = "http://127.0.0.1:8000/v1"

Url = Annotated[str, typer.Option(envvar="LONGREACH_URL", help="Any OpenAI-style server.")]
Key = Annotated[str | None, typer.Option("--api-key", envvar="LONGREACH_API_KEY", help="If it needs one.")]
Model = Annotated[str | None, typer.Option(help="The model's name there.", show_default="its only one")]


@contextmanager
def failing_plainly() -> Iterator[None]:
    """End with one line that names the cause."""
    try:
        yield
    except BrokenPipeError:
        raise  # the reader has seen enough, and typer ends quietly
    except (CommandError, StartupError, EngineError, OSError) as error:
        print(f"longreach: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
