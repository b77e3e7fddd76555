"""`longreach eval needle`, `ruler` and `perplexity`"""

import json
import re
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from longreach_cli.commands.connection import Connection
from longreach_cli.errors import CommandError
from longreach_cli.evaluation import charts
from longreach_cli.evaluation.evaluator import Evaluator
from longreach_cli.evaluation.tasks import KEYS
from longreach_cli.files import display_name, read_text
from longreach_cli.http_client import Api, Json

_MIN_LENGTH, _MAX_LENGTH = 64, 1 << 24  # tokens

ApiFlag = Annotated[Api, typer.Option(help="completions begins each answer for the model.")]
PassagesFlag = Annotated[int, typer.Option(min=1, max=1000, help="Haystacks at each length.")]


@dataclass(frozen=True)
class EvalOptions:
    lengths: Annotated[
        str | None,
        typer.Option(help="Tokens, such as 4096,8k.", show_default="the limit, its half and its quarter"),
    ] = None
    text: Annotated[
        Path | None, typer.Option(help="A UTF-8 file for the haystack.", show_default="generated")
    ] = None
    passages: PassagesFlag = 3
    seed: Annotated[int, typer.Option(help="Chooses passages and facts.")] = 0
    plot: Annotated[Path | None, typer.Option(help="Also draw to this .png, .svg or .pdf file.")] = None

    def __post_init__(self) -> None:
        if not self.plot:
            return
        if not find_spec("matplotlib"):
            raise CommandError('--plot needs matplotlib. In a clone, run pip install ".[plot]".')
        if self.plot.suffix.lower() not in (".png", ".svg", ".pdf") or not self.plot.parent.is_dir():
            raise CommandError(
                f"--plot is {self.plot}; name a .png, .svg or .pdf file in a folder that exists."
            )


@dataclass(frozen=True)
class PerplexityOptions(EvalOptions):
    passages: PassagesFlag = 1


def needle(
    *,
    connection: Connection,
    api: ApiFlag = "completions",
    options: EvalOptions,
    codes: Annotated[int, typer.Option(min=1, max=len(KEYS), help="Codes in each haystack.")] = 8,
) -> None:
    """Plant codes at even depths, and ask for each."""
    _report(_evaluator("needle", connection, api, options).needle(codes), options.plot)


def ruler(
    *,
    connection: Connection,
    api: ApiFlag = "completions",
    options: EvalOptions,
    threshold: Annotated[float, typer.Option(min=0, max=1, help="The score that a length must keep.")] = 0.85,
) -> None:
    """Score four kinds of task, and report the effective length."""
    _report(_evaluator("ruler", connection, api, options).ruler(threshold), options.plot)


def perplexity(connection: Connection, options: PerplexityOptions) -> None:
    """Measure the loss at each position of a text."""
    _report(_evaluator("perplexity", connection, "completions", options).perplexity(), options.plot)


def _evaluator(name: str, connection: Connection, api: Api, options: EvalOptions) -> Evaluator:
    text = _read_haystack(options.text) if options.text else None
    client = connection.connect(api)
    lengths = _parse_lengths(options.lengths, client.limit)
    show_progress = partial(track, description=name, console=Console(stderr=True))
    return Evaluator(client, text, lengths, options.passages, options.seed, show_progress)


def _report(report: Json, plot: Path | None) -> None:
    """Print JSON to stdout, and a table to stderr."""
    print(json.dumps(report, indent=1), flush=True)
    console = Console(stderr=True)
    console.print(charts.table(report))
    if report["eval"] == "ruler":
        effective, shortest = report["effective_length"], report["results"][0]["length"]
        console.print("Effective length:", f"{effective:,}" if effective else f"under {shortest:,}")
    if plot:
        charts.plot(report, plot)


def _read_haystack(path: Path) -> str:
    text = read_text(path)
    if not text.strip():
        raise CommandError(f"{display_name(path)} is empty.")
    return text


def _parse_lengths(given: str | None, limit: int | None) -> list[int]:
    """The value of `--lengths` as numbers of tokens, in ascending order."""
    if given is None:
        if limit is None:
            raise CommandError("The server does not state its limit. Choose lengths with --lengths.")
        given = f"{limit // 4},{limit // 2},{limit}"
    matches = [re.fullmatch(r"\s*([1-9]\d{0,8})([kK]?)\s*", part) for part in given.split(",")]
    if not all(matches):
        raise CommandError(f"--lengths is {given!r}; give numbers of tokens, such as 4096,8k.")
    lengths = sorted({int(match[1]) * (1024 if match[2] else 1) for match in matches if match})
    if lengths[0] < _MIN_LENGTH:
        raise CommandError(f"--lengths has {lengths[0]}, but the least is {_MIN_LENGTH}.")
    max_length = min(limit or _MAX_LENGTH, _MAX_LENGTH)
    if lengths[-1] > max_length:
        raise CommandError(f"--lengths has {lengths[-1]:,}, but the limit is {max_length:,}.")
    return lengths
