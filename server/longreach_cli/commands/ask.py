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

from longreach_cli.asking.documents import Shelf
from longreach_cli.asking.inquiry import Inquiry, Source
from longreach_cli.commands.options import URL, Key, Model, Url, failing_plainly
from longreach_cli.files import STANDARD_INPUT, name_of, read_text
from longreach_cli.http_client import CommandError, Json, Remote

_SHOWN, _SHOWN_SUPPORT = 3, 0.75  # at most this many sources, with this share of the best one's support


def ask(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="[FILE]... QUESTION", help="With no file, or -, it reads standard input."),
    ],
    url: Url = URL,
    api_key: Key = None,
    model: Model = None,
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

    def watch(replies: Iterable[str], stage: str, count: int) -> Iterable[str]:
        return track(replies, stage, count, console=console)

    cast(io.TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8")  # as the files are, whatever the locale
    with failing_plainly():
        question = typer.format_filename(arguments[-1])  # bytes that are not UTF-8 cannot be sent
        shelf = _read([Path(each) for each in arguments[:-1]], question)
        inquiry = Inquiry(
            Remote(url, api_key, model, "chat"), shelf, question, chunk_tokens, concurrency, watch
        )
        answer, cut = "", False
        for piece, ends_short in inquiry.answer():
            answer, cut = answer + piece, cut or ends_short
            print(piece * (not as_json), end="", flush=True)
        if not answer.strip():
            raise CommandError("The model gave no answer. If it is one that always reasons, serve another.")
        sources = inquiry.sources(answer)
        if as_json:
            report = {
                "answer": answer.strip(),
                "cut_short": cut,
                "sources": [_as_json(source) for source in sources],
            }
            print(json.dumps(report, indent=1, ensure_ascii=False))
            return
        print(flush=True)
        if cut:
            console.print("The answer was cut short, at an eighth of the window.")
        good = (each.quote for each in sources if each.support > _SHOWN_SUPPORT * sources[0].support)
        for quote in list(dict.fromkeys(good))[:_SHOWN]:
            printable = "".join(filter(str.isprintable, " ".join(quote.text.split())))
            console.print(f"{quote.place}: {printable}")


def _read(paths: list[Path], question: str) -> Shelf:
    if not question.strip():
        raise CommandError("The question is empty.")
    if os.path.isfile(question):  # noqa: PTH113 (Path.is_file raises on a long name)
        raise CommandError(f"{question} is a file, but the last argument must be the question.")
    if not paths and sys.stdin.isatty():
        raise CommandError("Name a file before the question, or pipe text in.")
    files = {name_of(path): read_text(path) for path in dict.fromkeys(paths or [STANDARD_INPUT])}
    if not any(text.strip() for text in files.values()):
        raise CommandError(f"There is no text in {', '.join(files)}.")
    return Shelf(files)


def _as_json(source: Source) -> Json:
    quote = source.quote
    place = {"file": quote.file, "lines": quote.lines, "quote": quote.text.strip()}
    return place | {"answer": source.answer, "support": round(source.support, 3)}
