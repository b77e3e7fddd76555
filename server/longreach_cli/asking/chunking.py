"""Splitting a text into overlapping chunks that each fit a number of tokens.

The chunks do not depend on the question, so a second question about the same text hits the prefix cache.
"""

import re
from collections.abc import Callable, Iterator

from longreach_cli.asking.documents import Span
from longreach_cli.errors import CommandError

type CountTokens = Callable[[Span], int]  # the length of a prompt that holds the span

SENTENCE_END = r"[.!?][\"'”’)_]*\s+|[。！？]"  # noqa: RUF001

# Where a chunk may end, best first: a paragraph, a line that ends a statement, a sentence, a line, a word.
_BOUNDARIES = [re.compile(pattern) for pattern in (r"\n[ \t]*\n+", r"[.!?;}]\n", SENTENCE_END, r"\n", r"\s")]

# These four are fractions of a chunk.
_MIN_OVERLAP = 1 / 32  # the most is twice this
_BOUNDARY_SEARCH = 1 / 8  # how far back from its end to look for a boundary
_MIN_FILL = 3 / 4
_TARGET_FILL = 0.98

_MAX_GROWTH_ATTEMPTS = 4  # with uneven characters per token, the size could otherwise oscillate for ever
_MAX_GROWTH_FACTOR = 8


def split_into_chunks(text: str, max_tokens: int, count_tokens: CountTokens) -> Iterator[Span]:
    """Together the chunks cover every character."""
    start = 0
    characters = max_tokens  # a low first estimate, since a server may refuse to count a long prompt
    while True:
        stop, characters = _fit_chunk(text, start, characters, max_tokens, count_tokens)
        yield start, stop
        if stop == len(text):
            return
        overlap = int((stop - start) * _MIN_OVERLAP)
        start = _best_boundary(text, stop - 2 * overlap, stop - overlap)


def _fit_chunk(
    text: str, start: int, characters: int, max_tokens: int, count_tokens: CountTokens
) -> tuple[int, int]:
    """Refine an estimate of the chunk's size. Returns where the chunk stops, and the final estimate."""
    growth_attempts = 0
    while characters:
        end = start + characters
        if end >= len(text):
            stop = len(text)
        else:
            stop = _best_boundary(text, end - int(characters * _BOUNDARY_SEARCH), end)
        tokens = count_tokens((start, stop))
        if tokens <= max_tokens:
            if (
                stop == len(text)
                or tokens > _MIN_FILL * max_tokens
                or growth_attempts == _MAX_GROWTH_ATTEMPTS
            ):
                return stop, characters
            growth_attempts += 1
        estimate = int((stop - start) * _TARGET_FILL * max_tokens / tokens)
        characters = min(estimate, _MAX_GROWTH_FACTOR * characters)
    raise CommandError(f"A chunk of {max_tokens} tokens has no room for any text. Raise --chunk-tokens.")


def _best_boundary(text: str, earliest: int, latest: int) -> int:
    """The last boundary of the best kind that the range has."""
    for pattern in _BOUNDARIES:
        if ends := [match.end() for match in pattern.finditer(text, earliest, latest)]:
            return ends[-1]
    return latest
