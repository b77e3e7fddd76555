"""`longreach eval`"""

import json
import re
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from longreach_cli.commands.options import URL, Key, Model, Url, failing_plainly
from longreach_cli.evaluation import charts
from longreach_cli.evaluation.runs import Run
from longreach_cli.evaluation.tasks import THINGS
from longreach_cli.files import name_of, read_text
from longreach_cli.http_client import Api, CommandError, Json, Remote

app = typer.Typer(no_args_is_help=True, help="Measure what a served model finds in long prompts.")

_SHORTEST, _LONGEST = 64, 1 << 24  # tokens

Endpoint = Annotated[Api, typer.Option(help="completions begins each answer for the model.")]
Lengths = Annotated[
    str | None,
    typer.Option(help="Tokens, such as 4096,8k.", show_default="the limit, its half and its quarter"),
]
Text = Annotated[Path | None, typer.Option(help="A UTF-8 file for the haystack.", show_default="generated")]
Passages = Annotated[int, typer.Option(min=1, max=1000, help="Haystacks at each length.")]
Seed = Annotated[int, typer.Option(help="Chooses passages and facts.")]
Plot = Annotated[Path | None, typer.Option(help="Also draw to this .png, .svg or .pdf file.")]


@app.command()
def needle(
    url: Url = URL, api_key: Key = None, model: Model = None, api: Endpoint = "completions",
    lengths: Lengths = None, text: Text = None, passages: Passages = 3, seed: Seed = 0, plot: Plot = None,
    codes: Annotated[int, typer.Option(min=1, max=len(THINGS), help="Codes in each haystack.")] = 8,
) -> None:  # fmt: skip
    """Plant codes at even depths, and ask for each."""
    connect = partial(Remote, url, api_key, model, api)
    _report("needle", partial(Run.needle, codes=codes), connect, lengths, text, passages, seed, plot)


@app.command()
def ruler(
    url: Url = URL, api_key: Key = None, model: Model = None, api: Endpoint = "completions",
    lengths: Lengths = None, text: Text = None, passages: Passages = 3, seed: Seed = 0, plot: Plot = None,
    threshold: Annotated[float, typer.Option(min=0, max=1, help="The score that a length must keep.")] = 0.85,
) -> None:  # fmt: skip
    """Score four kinds of task, and report the effective length."""
    connect = partial(Remote, url, api_key, model, api)
    _report("ruler", partial(Run.ruler, threshold=threshold), connect, lengths, text, passages, seed, plot)


@app.command()
def perplexity(
    url: Url = URL, api_key: Key = None, model: Model = None, lengths: Lengths = None, text: Text = None,
    passages: Passages = 1, seed: Seed = 0, plot: Plot = None,
) -> None:  # fmt: skip
    """Measure the loss at each position of a text."""
    connect = partial(Remote, url, api_key, model, "completions")
    _report("perplexity", Run.perplexity, connect, lengths, text, passages, seed, plot)


def _report(
    name: str, measure: Callable[[Run], Json], connect: Callable[[], Remote], lengths: str | None,
    path: Path | None, passages: int, seed: int, plot: Path | None,
) -> None:  # fmt: skip
    """JSON goes to stdout, and all that is for the eye to stderr."""
    console = Console(stderr=True)
    with failing_plainly():
        _check_plot(plot)
        text = read_text(path) if path else None
        if path and not (text or "").strip():
            raise CommandError(f"{name_of(path)} is empty.")
        remote = connect()
        progress = partial(track, description=name, console=console)
        run = Run(remote, text, _lengths(lengths, remote.limit), passages, seed, progress)
        report: Json = {
            "eval": name,
            "model": remote.model,
            "api": remote.api,
            "passages": passages,
            "seed": seed,
        }
        report |= measure(run)
        print(json.dumps(report, indent=1), flush=True)
        console.print(charts.table(report))
        if name == "ruler":
            effective = report["effective_length"]
            console.print(
                f"Effective length: {f'{effective:,}' if effective else f'under {run.lengths[0]:,}'}"
            )
        if plot:
            charts.draw(report, plot)


def _check_plot(plot: Path | None) -> None:
    if plot and not find_spec("matplotlib"):
        raise CommandError('--plot needs matplotlib. In a clone, run pip install ".[plot]".')
    if plot and not (plot.suffix.lower() in (".png", ".svg", ".pdf") and plot.parent.is_dir()):
        raise CommandError(f"--plot is {plot}; name a .png, .svg or .pdf file in a folder that exists.")


def _lengths(given: str | None, limit: int | None) -> list[int]:
    if given is None:
        if limit is None:
            raise CommandError("The server does not state its limit. Choose lengths with --lengths.")
        given = f"{limit // 4},{limit // 2},{limit}"
    parts = [re.fullmatch(r"\s*([1-9]\d{0,8})([kK]?)\s*", part) for part in given.split(",")]
    if not all(parts):
        raise CommandError(f"--lengths is {given!r}; give numbers of tokens, such as 4096,8k.")
    lengths = sorted({int(part[1]) * (1024 if part[2] else 1) for part in parts if part})
    if lengths[0] < _SHORTEST:
        raise CommandError(f"--lengths has {lengths[0]}, but the least is {_SHORTEST}.")
    if lengths[-1] > (most := min(limit or _LONGEST, _LONGEST)):
        raise CommandError(f"--lengths has {lengths[-1]:,}, but the limit is {most:,}.")
    return lengths
