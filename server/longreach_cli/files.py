"""Reading a user's text files."""

import io
import sys
from pathlib import Path

import typer

from longreach_cli.errors import CommandError

STANDARD_INPUT = Path("-")


def display_name(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else typer.format_filename(path)


def read_text(path: Path) -> str:
    """Decode UTF-8, drop a byte-order mark, and turn every line ending into a line feed."""
    not_text = CommandError(f"{display_name(path)} is not UTF-8 text: it is binary, or in another encoding.")
    try:
        data = sys.stdin.buffer.read() if path == STANDARD_INPUT else path.read_bytes()
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except OSError as error:
        raise CommandError(f"Cannot read {display_name(path)}: {error.strerror}.") from None
    except UnicodeError:
        raise not_text from None
    if "\0" in text:
        raise not_text
    return text
