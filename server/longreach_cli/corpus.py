"""Turning a file of training data into one stream of tokens."""

import json
import re
from array import array
from collections.abc import Iterator
from pathlib import Path

from longreach_cli.files import name_of, read_text
from longreach_cli.http_client import CommandError
from longreach_server.text.tokenizer import Tokenizer

# Tokenizing takes a hundred times a text's size in memory, so a long one goes in pieces that end a line.
_PIECE = re.compile(r".{1,1000000}\Z|.{1,1000000}\n(?=\S)|.{1,1000000}", re.DOTALL)


def read_corpus(path: Path, tokenizer: Tokenizer) -> "array[int]":
    """Documents are set apart by the end-of-sequence token."""
    tokens = array("i")
    for document in _documents(path):
        if tokens and tokenizer.eos is not None:
            tokens.append(tokenizer.eos)
        for piece in _PIECE.finditer(document):
            tokens.extend(tokenizer.encode(tokenizer.escape(piece[0], markers=False), piece.start() == 0))
    return tokens


def _documents(path: Path) -> Iterator[str]:
    text = read_text(path)
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        yield text
        return
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            document = json.loads(line)["text"]
            document.encode()  # only a string can, and none with half a surrogate pair
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise CommandError(
                f'Line {number} of {name_of(path)} is not a JSON object with a string under "text".'
            ) from None
        yield document
