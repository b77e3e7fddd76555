"""`longreach finetune`"""

import math
import signal
import sys
import threading
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from longreach_cli.commands.options import failing_plainly
from longreach_cli.http_client import CommandError
from longreach_engine.config import Device
from longreach_engine.positions.extension import ExtensionRule
from longreach_engine.tuning.recipe import Precision, Recipe, Report


def finetune(
    model: Annotated[str, typer.Argument(help="A Hugging Face name, or a folder.")],
    data: Annotated[Path, typer.Argument(help='UTF-8 text, or a .jsonl file of {"text": ...} lines.')],
    context: Annotated[int, typer.Option(min=16, help="The window to teach, in tokens.")],
    out: Annotated[Path, typer.Option(help="A new folder for the adapter, or that of a run to resume.")],
    rope: Annotated[ExtensionRule, typer.Option(help="linear is position interpolation.")] = Recipe.rope,
    steps: Annotated[int | None, typer.Option(min=1, show_default="one pass over the data")] = None,
    batch: Annotated[int, typer.Option(min=1, help="Sequences in a step.")] = Recipe.batch,
    learning_rate: Annotated[float, typer.Option(min=0, max=1, help="At its peak.")] = Recipe.learning_rate,
    rank: Annotated[int, typer.Option(min=1, max=1024, help="Of LoRA.")] = Recipe.rank,
    seed: Annotated[int, typer.Option(min=0, max=2**32)] = Recipe.seed,
    dtype: Annotated[
        Precision, typer.Option(help="Of the frozen weights and the arithmetic.")
    ] = Recipe.dtype,
    device: Annotated[Device, typer.Option(help="Where to train.")] = "auto",
    eval_every: Annotated[int, typer.Option(min=1, help="Steps between held-out losses.")] = 100,
) -> None:
    """Teach a model a longer window, and write a PEFT adapter."""
    with failing_plainly(), ExitStack() as stack:
        if not find_spec("peft"):
            raise CommandError('finetune needs peft. In a clone, run pip install ".[finetune]".')
        # These are slow to import, and no other command needs them.
        from longreach_cli.corpus import read_corpus
        from longreach_engine.model.checkpoint.download import download_config_files
        from longreach_engine.tuning.run import STATE, Run, plain_failures
        from longreach_server.text.tokenizer import Tokenizer

        stack.enter_context(plain_failures())
        out.mkdir(parents=True, exist_ok=True)
        if not (out / STATE).exists() and any(path.name != f"{STATE}.part" for path in out.iterdir()):
            raise CommandError(f"{out} is not empty, and holds no run to resume. Choose another --out.")
        recipe = Recipe(model, context, rope, steps, batch, learning_rate, rank, seed, dtype)
        folder = download_config_files(model)
        run = Run(recipe, folder, read_corpus(data, Tokenizer(folder)), out, device)
        console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        if run.extension.rope_factor == 1:
            console.print(
                f"The window is {run.extension.window:,} already, so it and the positions stay as they are."
            )
        if run.step:
            console.print(f"Resuming after step {run.step}.")
        stopping = _stop_on_signal()
        bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True)
        with bar, closing(run.train(eval_every)) as reports:
            task = bar.add_task("Training", total=None)
            for report in reports:
                console.print(_line(report))
                bar.update(task, completed=report.step, total=report.steps)
                if stopping.is_set() and not report.held_out and report.step < report.steps:
                    raise CommandError(f"Stopped after step {report.step}. The same command resumes.")
        console.print(f"Wrote {out}. Serve it with: longreach serve {model} --adapter {out}")


def _stop_on_signal() -> threading.Event:
    stopping = threading.Event()

    def stop(number: int, _: object) -> None:
        print("Stopping after this step. Interrupt again to stop at once.", file=sys.stderr)
        stopping.set()
        signal.signal(number, signal.SIG_DFL)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    return stopping


def _line(report: Report) -> str:
    line = f"step {report.step}/{report.steps}: {'held-out ' * report.held_out}loss {report.loss:.4f}"
    return line + f", perplexity {math.exp(min(report.loss, 700)):.2f}" * report.held_out
