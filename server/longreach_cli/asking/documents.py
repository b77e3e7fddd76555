"""The user's files joined into one text, with a way back from any span to its file and lines."""

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import accumulate

type Span = tuple[int, int]  # the start and stop of a slice of `Documents.text`

_SEPARATOR = "\n\n"


@dataclass(frozen=True)
class Excerpt:
    file: str
    lines: tuple[int, int]  # the first and the last, counted from 1
    text: str

    @property
    def location(self) -> str:
        first, last = self.lines
        return f"{self.file}, line {first}" if first == last else f"{self.file}, lines {first}-{last}"

    @property
    def one_line(self) -> str:
        return " ".join(self.text.split())


class Documents:
    def __init__(self, texts_by_file: dict[str, str]) -> None:
        self.text = _SEPARATOR.join(texts_by_file.values())
        self._files = list(texts_by_file)
        self._file_starts = [0, *accumulate(len(text) + len(_SEPARATOR) for text in texts_by_file.values())]
        self._newlines = [match.start() for match in re.finditer("\n", self.text)]

    def excerpts(self, span: Span) -> list[Excerpt]:
        """One excerpt for each file that has more than white space in the span."""
        first_file = bisect_right(self._file_starts, span[0]) - 1
        stop_file = bisect_left(self._file_starts, span[1])
        excerpts = []
        for file in range(first_file, stop_file):
            start, stop = max(span[0], self._file_starts[file]), min(span[1], self._file_starts[file + 1])
            if text := self.text[start:stop].rstrip():
                leading_space = len(text) - len(text.lstrip())
                lines = self._line_at(file, start + leading_space), self._line_at(file, start + len(text) - 1)
                excerpts.append(Excerpt(self._files[file], lines, text.lstrip("\n")))
        return excerpts

    def _line_at(self, file: int, position: int) -> int:
        lines_in_earlier_files = bisect_left(self._newlines, self._file_starts[file])
        return 1 + bisect_left(self._newlines, position) - lines_in_earlier_files
