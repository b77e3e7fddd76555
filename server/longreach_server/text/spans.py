"""Tokenizing a long text in overlapping spans, with the same tokens as tokenizing it whole.

The library takes over a hundred times a text's size in memory, and cannot be interrupted. A span's edges
change the tokens near them, so each seam lies inside an overlap, where the spans on both sides agree. That
is exact for BPE, even inside a word: a sequence of tokens is the encoding if each adjacent pair is.
"""

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from longreach_engine import RequestError

SPAN = 1 << 15  # characters; a span doubles until it has a seam
MAX_SPAN = 1 << 18
_OVERLAP = 1 << 10
_MAX_PERIOD = 256  # the longest token that a run of one character may repeat

type Encode = Callable[[str], "array[int]"]


@dataclass(frozen=True)
class Span:
    start: int  # characters
    end: int
    skipped: int  # how many of its first tokens the span before it stands for
    ids: "array[int]"  # the others, up to the seam


@dataclass(frozen=True)
class _Seam:
    """The start of a span, and the tokens that it must begin with."""

    start: int
    skipped: int
    opening: "array[int]"  # the skipped tokens, and some more

    def fits(self, ids: "array[int]") -> bool:
        return ids[: len(self.opening)] == self.opening


def split(text: str, start: int, end: int, encode: Encode) -> Iterator[Span]:
    """The spans of `text[start:end]`. Their `ids` add up to its tokens."""
    seam, size = _Seam(start, 0, array("i")), SPAN
    ids = encode(text[start : min(start + size, end)])
    while (stop := seam.start + size) < end:
        if found := _find_seam(text[seam.start : stop], stop, ids, encode):
            following, left_over = found
            following_ids = encode(text[following.start : min(following.start + SPAN, end)])
            if following.fits(following_ids):
                yield Span(seam.start, stop, seam.skipped, ids[seam.skipped : -left_over])
                seam, size, ids = following, SPAN, following_ids
                continue
        size *= 2
        if size > MAX_SPAN or not seam.fits(ids := encode(text[seam.start : min(seam.start + size, end)])):
            raise RequestError(
                "The text has a run of blanks or of like characters that can only be tokenized whole, and is "
                f"too long for the limit of {MAX_SPAN:,} characters at once. Shorten the run.",
                "prompt",
            )
    yield Span(seam.start, end, seam.skipped, ids[seam.skipped :])


def _find_seam(span: str, stop: int, ids: "array[int]", encode: Encode) -> tuple[_Seam, int] | None:
    """A seam near the end of a span that ends at `stop`, and how many of its `ids` lie after the seam."""
    if _ends_in_long_indent(span):
        return None
    for overlap in range(_OVERLAP, _OVERLAP + _MAX_PERIOD):  # in a run, it must start in phase
        tail = encode(span[-overlap:])
        quarter = len(tail) // 4
        if not quarter:
            return None
        if ids[-3 * quarter :] == tail[-3 * quarter :]:
            return _Seam(stop - overlap, len(tail) - 2 * quarter, tail[:-quarter]), 2 * quarter
    return None


def _ends_in_long_indent(span: str) -> bool:
    """Pre-tokenizers join blanks to the line break before them only if another break ends them."""
    blanks = span[len(span.rstrip()) :]
    line_break = max(blanks.rfind("\n"), blanks.rfind("\r"))
    return 0 <= line_break < len(blanks) - _OVERLAP // 8
