"""A text that arrives in pieces, for parsers that are written as generators.

A parser reads from left to right, as if it had the whole text, and yields whenever it needs more. It never
goes back, so parsing is linear in the reply's length.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache

from longreach_server.chat.formats import PLACEHOLDERS, pieces
from longreach_server.text.detokenizer import partial_match_start

type Parser[Result] = Generator[None, None, Result]
type Sink = Callable[[str], object]

SPACE, WORD = re.compile(r"\s*"), re.compile(r"[\w.-]*")


@lru_cache(maxsize=256)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")


class TextStream:
    def __init__(self) -> None:
        self.ended = False
        self.cut = False  # whether it ended at a limit on length, and not because the model ended it
        self.ran_out = False  # whether a parser has looked past its end
        self.consumed = 0  # characters
        self._text, self._position = "", 0
        self._recording: list[str] | None = None

    def feed(self, text: str) -> None:
        self._text, self._position = self._text[self._position :] + text, 0

    def start_recording(self) -> None:
        """Keep what is taken from now on, in case it turns out to be ordinary text."""
        self._recording = []

    def stop_recording(self) -> str:
        recorded, self._recording = self._recording or [], None
        return "".join(recorded)

    def take(self, count: int) -> str:
        taken = self._text[self._position : self._position + count]
        self._position += len(taken)
        self.consumed += len(taken)
        if self._recording is not None:
            self._recording.append(taken)
        return taken

    def peek(self, offset: int = 0) -> Parser[str]:
        """The character that far ahead, or an empty string at the end."""
        while self._position + offset >= len(self._text):
            if self.ended:
                self.ran_out = True
                return ""
            yield
        return self._text[self._position + offset]

    def span(self, characters: re.Pattern[str], offset: int = 0) -> Parser[int]:
        """The offset at which a run of some characters ends. Nothing is taken."""
        while (yield from self.peek(offset)):
            run = characters.match(self._text, self._position + offset)
            assert run
            offset = run.end() - self._position
            if run.end() < len(self._text):
                break
        return offset

    def take_while(self, characters: re.Pattern[str]) -> Parser[str]:
        return self.take((yield from self.span(characters)))

    def next_visible(self) -> Parser[str]:
        """Take any whitespace, and return the character after it without taking that."""
        yield from self.take_while(SPACE)
        return (yield from self.peek())

    def match(self, literal: str, offset: int = 0) -> Parser[int | None]:
        """The offset at which a format's text ends, if it comes next. Its whitespace may differ."""
        for piece in pieces(literal):
            if piece.isspace():
                continue
            offset = yield from self.span(SPACE, offset)
            if piece in PLACEHOLDERS:
                offset = yield from self.span(WORD, offset)
                continue
            for character in piece:
                if (yield from self.peek(offset)) != character:
                    return None
                offset += 1
        return offset

    def accept(self, literal: str) -> Parser[bool]:
        """Take a format's text, if it comes next."""
        length = yield from self.match(literal)
        self.take(length or 0)
        return length is not None

    def pass_until(self, markers: Sequence[str], sink: Sink) -> Parser[str | None]:
        """Pass text to `sink` up to the first marker. Returns that marker without taking it, or None."""
        pattern = _any_of(tuple(markers))
        while True:
            found, stop = pattern.search(self._text, self._position), len(self._text)
            if found:
                stop = found.start()
            elif not self.ended:
                stop = min((partial_match_start(self._text, marker) for marker in markers), default=stop)
            if stop > self._position:
                sink(self.take(stop - self._position))
            if found:
                return found[0]
            if self.ended:
                self.ran_out = True
                return None
            yield

    def take_until(self, markers: Sequence[str]) -> Parser[tuple[str, str | None]]:
        """The text up to the first marker, and that marker, which is not taken."""
        parts: list[str] = []
        marker = yield from self.pass_until(markers, parts.append)
        return "".join(parts), marker
