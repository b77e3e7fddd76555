"""`longreach ask`"""

import io
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, cast

import typer
from rich.console import Console
from rich.progress import track

from longreach_cli.asking.documents import Documents
from longreach_cli.asking.map_reduce import MapReduce, Source
from longreach_cli.commands.connection import Connection
from longreach_cli.errors import CommandError
from longreach_cli.files import STANDARD_INPUT, display_name, read_text
from longreach_cli.http_client import Json

_MAX_SOURCES_SHOWN = 3
_MIN_SUPPORT_SHOWN = 0.75  # as a fraction of the best source's support


def ask(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="[FILE]... QUESTION", help="With no file, or -, it reads standard input."),
    ],
    connection: Connection,
    chunk_tokens: Annotated[
        int | None, typer.Option(min=64, help="Tokens in a chunk.", show_default="half the model's window")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=256, help="Chunks asked at once.")] = 32,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the answer and its sources as JSON.")
    ] = False,
) -> None:
    """Ask a served model about files of any length."""
    console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)

    def show_progress(replies: Iterable[str], stage: str, total: int) -> Iterable[str]:
        return track(replies, stage, total, console=console)

    cast(io.TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8")  # like the files, in any locale
    question = typer.format_filename(arguments[-1])  # replaces bytes that are not UTF-8
    _check_question(question)
    documents = _read_documents([Path(name) for name in arguments[:-1]])
    job = MapReduce(connection.connect("chat"), documents, question, chunk_tokens, concurrency, show_progress)

    answer, cut_short = "", False
    for delta in job.stream_answer():
        answer += delta.text
        cut_short |= delta.hit_max_tokens
        if not as_json:
            print(delta.text, end="", flush=True)
    if not answer.strip():
        raise CommandError("The model gave no answer. If it is one that always reasons, serve another.")

    sources = job.sources(answer)
    if as_json:
        report = {"answer": answer.strip(), "cut_short": cut_short, "sources": list(map(_as_json, sources))}
        print(json.dumps(report, indent=1, ensure_ascii=False))
        return
    print(flush=True)
    if cut_short:
        console.print("The answer was cut short, at an eighth of the window.")
    _print_best_sources(sources, console)


def _check_question(question: str) -> None:
    if not question.strip():
        raise CommandError("The question is empty.")
    if os.path.isfile(question):  # noqa: PTH113 (Path.is_file raises on a long name)
        raise CommandError(f"{question} is a file, but the last argument must be the question.")


def _read_documents(paths: list[Path]) -> Documents:
    if not paths and sys.stdin.isatty():
        raise CommandError("Name a file before the question, or pipe text in.")
    texts = {display_name(path): read_text(path) for path in dict.fromkeys(paths or [STANDARD_INPUT])}
    if not any(text.strip() for text in texts.values()):
        raise CommandError(f"There is no text in {', '.join(texts)}.")
    return Documents(texts)


def _print_best_sources(sources: list[Source], console: Console) -> None:
    min_support = _MIN_SUPPORT_SHOWN * sources[0].support
    quotes = dict.fromkeys(source.quote for source in sources if source.support > min_support)
    for quote in list(quotes)[:_MAX_SOURCES_SHOWN]:
        printable = "".join(filter(str.isprintable, quote.one_line))
        console.print(f"{quote.location}: {printable}")


def _as_json(source: Source) -> Json:
    return {
        "file": source.quote.file,
        "lines": source.quote.lines,
        "quote": source.quote.text.strip(),
        "answer": source.chunk_answer,
        "support": round(source.support, 3),
    }
