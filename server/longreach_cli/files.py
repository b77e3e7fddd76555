"""Reading a user's text files."""

import io
import sys
from pathlib import Path

import typer

from longreach_cli.http_client import CommandError

STANDARD_INPUT = Path("-")


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else typer.format_filename(path)


def read_text(path: Path) -> str:
    """Without a byte-order mark, and with every line ending in a bare line feed."""
    try:
        data = sys.stdin.buffer.read() if path == STANDARD_INPUT else path.read_bytes()
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except OSError as error:
        raise CommandError(f"Cannot read {name_of(path)}: {error.strerror}.") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise CommandError(f"{name_of(path)} is not UTF-8 text: it is binary, or in another encoding.")
    return text
