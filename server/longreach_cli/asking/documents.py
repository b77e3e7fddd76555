"""Several files as one text, in which any stretch knows its file and lines."""

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import accumulate

Span = tuple[int, int]  # of characters

_BETWEEN = "\n\n"


@dataclass(frozen=True)
class Excerpt:
    file: str
    lines: tuple[int, int]  # the first and the last, counted from 1
    text: str

    @property
    def place(self) -> str:
        first, last = self.lines
        return f"{self.file}, line {first}" if first == last else f"{self.file}, lines {first}-{last}"


class Shelf:
    def __init__(self, files: dict[str, str]) -> None:
        self.text, self._names = _BETWEEN.join(files.values()), list(files)
        self._starts = [0, *accumulate(len(text) + len(_BETWEEN) for text in files.values())]
        self._line_ends = [match.start() for match in re.finditer("\n", self.text)]

    def excerpts(self, span: Span) -> list[Excerpt]:
        """One for each file that has more than white space in the span."""
        found = []
        for index in range(bisect_right(self._starts, span[0]) - 1, bisect_left(self._starts, span[1])):
            start, stop = max(span[0], self._starts[index]), min(span[1], self._starts[index + 1])
            if text := self.text[start:stop].rstrip():
                first = self._line(index, start + len(text) - len(text.lstrip()))
                lines = first, self._line(index, start + len(text) - 1)
                found.append(Excerpt(self._names[index], lines, text.lstrip("\n")))
        return found

    def _line(self, file: int, position: int) -> int:
        return 1 + bisect_left(self._line_ends, position) - bisect_left(self._line_ends, self._starts[file])
