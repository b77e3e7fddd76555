"""`longreach finetune`. The flags that decide its result are the fields of `Recipe`."""

import math
import signal
import sys
import threading
from collections.abc import Generator
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from longreach_cli.errors import CommandError
from longreach_engine.config import Device, Flag
from longreach_engine.tuning.recipe import LossReport, Recipe

_MAX_EXPONENT = 700  # math.exp overflows a little above this


def finetune(
    recipe: Recipe,
    data: Annotated[Path, Flag('UTF-8 text, or a .jsonl file of {"text": ...} lines.', positional=True)],
    out: Annotated[
        Path, Flag("A new folder for the adapter, or that of a run to resume.", listed_after="context")
    ],
    device: Annotated[Device, Flag("Where to train.")] = "auto",
    eval_every: Annotated[int, Flag("Steps between held-out losses.", min=1)] = 100,
) -> None:
    """Teach a model a longer window, and write a PEFT adapter."""
    if not find_spec("peft"):
        raise CommandError('finetune needs peft. In a clone, run pip install ".[finetune]".')
    # These are slow to import, and no other command needs them.
    from longreach_cli.training_data import read_training_tokens
    from longreach_engine.model.checkpoint.download import download_config_files
    from longreach_engine.model.checkpoint.gguf.download import is_gguf
    from longreach_engine.tuning.resume import is_empty_or_resumable
    from longreach_engine.tuning.trainer import Trainer, explain_resource_errors
    from longreach_server.text.tokenizer import Tokenizer

    if is_gguf(recipe.model):
        raise CommandError(f"{recipe.model} is GGUF, which cannot be trained. Name the original checkpoint.")
    out.mkdir(parents=True, exist_ok=True)
    if not is_empty_or_resumable(out):
        raise CommandError(f"{out} is not empty, and holds no run to resume. Choose another --out.")
    console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    with explain_resource_errors():
        model_folder = download_config_files(recipe.model)
        tokens = read_training_tokens(data, Tokenizer(model_folder))
        trainer = Trainer(recipe, model_folder, tokens, out, device)
        if trainer.extension.rope_factor == 1:
            window = trainer.extension.window
            console.print(f"The window is {window:,} already, so it and the positions stay as they are.")
        if trainer.step:
            console.print(f"Resuming after step {trainer.step}.")
        _train_with_progress(trainer.train(eval_every), console)
    console.print(f"Wrote {out}. Serve it with: longreach serve {recipe.model} --adapter {out}")


def _train_with_progress(reports: Generator[LossReport, None, None], console: Console) -> None:
    """After a signal, stop when the step ends. Closing the generator saves the state to resume from."""
    stop_requested = _catch_stop_signals()
    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True)
    with bar, closing(reports):
        task = bar.add_task("Training", total=None)
        for report in reports:
            console.print(_format_report(report))
            bar.update(task, completed=report.step, total=report.total_steps)
            if stop_requested.is_set() and not report.held_out and report.step < report.total_steps:
                raise CommandError(f"Stopped after step {report.step}. The same command resumes.")


def _catch_stop_signals() -> threading.Event:
    stop_requested = threading.Event()

    def handle(number: int, _frame: object) -> None:
        print("Stopping after this step. Interrupt again to stop at once.", file=sys.stderr)
        stop_requested.set()
        signal.signal(number, signal.SIG_DFL)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)
    return stop_requested


def _format_report(report: LossReport) -> str:
    step = f"step {report.step}/{report.total_steps}"
    if not report.held_out:
        return f"{step}: loss {report.loss:.4f}"
    perplexity = math.exp(min(report.loss, _MAX_EXPONENT))
    return f"{step}: held-out loss {report.loss:.4f}, perplexity {perplexity:.2f}"
