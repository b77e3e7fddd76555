"""Finding the sentence that an answer came from, by the rare words that they share.

A model asked for line numbers or exact quotations invents them, so they are looked up.
"""

import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter

from longreach_cli.asking.chunks import SENTENCE_END
from longreach_cli.asking.documents import Span

_EITHER = 0.25  # of the support is for having the words of one side alone
_UNSPACED = r"\u0e00-\u0eff\u3040-\u9fff"  # scripts in which each character has to stand for a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
# Prose ends its own sentences. Code and logs are cut at a line's end, and what has none at a space.
_TITLE = r"(?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\bMrs)"
_SENTENCE = re.compile(
    rf"\S(?:.{{0,300}}?(?:{_TITLE}(?:{SENTENCE_END})|\n[ \t]*\n|\Z)|[^\n]{{0,300}}(?:\s|\Z)|.{{0,300}})",
    re.DOTALL,
)


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.casefold()))


class Evidence:
    def __init__(self, text: str, question: str) -> None:
        self._text, self._asked = text, _words(question)
        self._sentences = [match.span() for match in _SENTENCE.finditer(text)]
        self._counts = Counter(word for start, stop in self._sentences for word in _words(text[start:stop]))

    def best(self, chunk: Span, answer: str) -> Span:
        first = max(bisect_right(self._sentences, chunk[0], key=lambda each: each[0]) - 1, 0)
        stop = max(bisect_left(self._sentences, (chunk[1],)), first + 1)
        return max(self.supports(self._sentences[first:stop], answer).items(), key=lambda pair: pair[1])[0]

    def supports(self, sentences: list[Span], answer: str) -> dict[Span, float]:
        """From 0 to 1: high where a sentence has both the question's words and the answer's own."""
        sides, found = (self._weights(self._asked), self._weights(_words(answer) - self._asked)), {}
        for start, stop in sentences:
            words = _words(self._text[start:stop])
            asked, said = (math.fsum(side[word] for word in words & side.keys()) for side in sides)
            found[start, stop] = (1 - _EITHER) * math.sqrt(asked * said) + _EITHER * (asked + said) / 2
        return found

    def _weights(self, words: set[str]) -> dict[str, float]:
        rarities = {
            word: math.log(1 + len(self._sentences) / (1 + self._counts[word])) ** 2 for word in words
        }
        total = math.fsum(rarities.values())
        return {word: rarity / total for word, rarity in rarities.items()}
