"""Cutting a text into overlapping chunks of a size in tokens. The question plays no part in it."""

import re
from collections.abc import Callable, Iterator

from longreach_cli.asking.documents import Span
from longreach_cli.http_client import CommandError

SENTENCE_END = r"[.!?][\"'”’)_]*\s+|[。！？]"  # noqa: RUF001

_BOUNDARIES = [re.compile(each) for each in (r"\n[ \t]*\n+", r"[.!?;}]\n", SENTENCE_END, r"\n", r"\s")]
_OVERLAP = 1 / 32  # of a chunk at least, and twice that at most
_SLACK = 1 / 8  # of a chunk: how far back a boundary is looked for
_AIM = 0.98


def split(text: str, tokens: int, count: Callable[[Span], int]) -> Iterator[Span]:
    """`count` gives the tokens of the prompt that holds a span. The spans leave out no character."""
    start, size = 0, tokens  # in characters. A first guess errs low, since a long prompt may be refused
    while True:
        stop, size = _fit(text, start, size, tokens, count)
        yield start, stop
        if stop == len(text):
            return
        overlap = int((stop - start) * _OVERLAP)
        start = _boundary(text, stop - 2 * overlap, stop - overlap)


def _fit(text: str, start: int, size: int, tokens: int, count: Callable[[Span], int]) -> tuple[int, int]:
    """Where a chunk from `start` ends, and the size that found it."""
    growths = 4  # text of uneven density could otherwise swing for ever
    while size:
        end = start + size
        stop = len(text) if end >= len(text) else _boundary(text, end - int(size * _SLACK), end)
        used = count((start, stop))
        if used <= tokens and (stop == len(text) or used > (1 - 2 * _SLACK) * tokens or not growths):
            return stop, size
        growths -= used <= tokens
        size = min(int((stop - start) * _AIM * tokens / used), 8 * size)
    raise CommandError(f"A chunk of {tokens} tokens has no room for any text. Raise --chunk-tokens.")


def _boundary(text: str, earliest: int, latest: int) -> int:
    """The last boundary of the best kind in a range."""
    for pattern in _BOUNDARIES:
        if ends := [match.end() for match in pattern.finditer(text, earliest, latest)]:
            return ends[-1]
    return latest
