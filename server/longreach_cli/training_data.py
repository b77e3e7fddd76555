"""Tokenizing the data of `longreach finetune` into one stream of tokens."""

import json
import re
from array import array
from collections.abc import Iterator
from pathlib import Path

from longreach_cli.errors import CommandError
from longreach_cli.files import display_name, read_text
from longreach_server.text.tokenizer import Tokenizer

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")

# Tokenizing takes a hundred times a text's size in memory, so a long document is split into pieces of
# at most a million characters, which end at a line break where there is one.
_PIECE = re.compile(r".{1,1000000}\Z|.{1,1000000}\n(?=\S)|.{1,1000000}", re.DOTALL)


def read_training_tokens(path: Path, tokenizer: Tokenizer) -> "array[int]":
    """The file's documents, separated by the EOS token."""
    tokens = array("i")
    for document in _read_documents(path):
        if tokens and tokenizer.eos is not None:
            tokens.append(tokenizer.eos)
        for piece in _PIECE.finditer(document):
            add_special_tokens = piece.start() == 0
            tokens.extend(tokenizer.encode(tokenizer.escape(piece[0]), add_special_tokens))
    return tokens


def _read_documents(path: Path) -> Iterator[str]:
    text = read_text(path)
    if path.suffix.lower() not in _JSON_LINES_SUFFIXES:
        yield text
        return
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            document = json.loads(line)["text"]
            document.encode()  # raises unless it is a string with no lone surrogate
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise CommandError(
                f'Line {number} of {display_name(path)} is not a JSON object with a string under "text".'
            ) from None
        yield document
