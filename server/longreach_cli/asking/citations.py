"""Finding the sentence that an answer came from, by IDF-weighted word overlap.

A model that is asked for line numbers or exact quotations invents them, so they are looked up instead.
"""

import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter

from longreach_cli.asking.chunking import SENTENCE_END
from longreach_cli.asking.documents import Span

_ARITHMETIC_WEIGHT = 0.25  # see `SentenceIndex.support`

_UNSPACED_SCRIPTS = r"\u0e00-\u0eff\u3040-\u9fff"  # Thai, Lao and CJK, where each character counts as a word
_WORD = re.compile(rf"[{_UNSPACED_SCRIPTS}]|[^\W_{_UNSPACED_SCRIPTS}]+")

_NOT_ABBREVIATION = r"(?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\bMrs)"  # such as "J.", "Mr." and "Mrs."
_PROSE = rf".{{0,300}}?(?:{_NOT_ABBREVIATION}(?:{SENTENCE_END})|\n[ \t]*\n|\Z)"
_LINE = r"[^\n]{0,300}(?:\s|\Z)"  # for code and logs; a longer line is split at a space
_UNBROKEN_TEXT = r".{0,300}"
_SENTENCE = re.compile(rf"\S(?:{_PROSE}|{_LINE}|{_UNBROKEN_TEXT})", re.DOTALL)


class SentenceIndex:
    """The sentences of a text, scored against one question and any answer to it."""

    def __init__(self, text: str, question: str) -> None:
        self._text = text
        self._question_words = _words(question)
        self._sentences = [match.span() for match in _SENTENCE.finditer(text)]
        self._sentences_with_word = Counter(
            word for start, stop in self._sentences for word in _words(text[start:stop])
        )

    def sentences_in(self, chunk: Span) -> list[Span]:
        """The sentences that overlap the chunk, and always at least one."""
        first = max(bisect_right(self._sentences, chunk[0], key=lambda sentence: sentence[0]) - 1, 0)
        stop = max(bisect_left(self._sentences, (chunk[1],)), first + 1)
        return self._sentences[first:stop]

    def best(self, sentences: list[Span], answer: str) -> Span:
        support = self.support(sentences, answer)
        return max(support, key=support.__getitem__)

    def support(self, sentences: list[Span], answer: str) -> dict[Span, float]:
        """Score each sentence from 0 to 1, by how much of the question and of the answer it contains.

        The score is mostly the geometric mean of the two overlaps, so a high one needs both. A little of
        their arithmetic mean ranks the sentences that have only one.
        """
        question_weights = self._idf_weights(self._question_words)
        answer_weights = self._idf_weights(_words(answer) - self._question_words)
        scores = {}
        for start, stop in sentences:
            words = _words(self._text[start:stop])
            question_overlap = _overlap(words, question_weights)
            answer_overlap = _overlap(words, answer_weights)
            geometric = math.sqrt(question_overlap * answer_overlap)
            arithmetic = (question_overlap + answer_overlap) / 2
            scores[start, stop] = (1 - _ARITHMETIC_WEIGHT) * geometric + _ARITHMETIC_WEIGHT * arithmetic
        return scores

    def _idf_weights(self, words: set[str]) -> dict[str, float]:
        """Each word's squared inverse document frequency, normalized to add up to 1."""
        weights = {
            word: math.log(1 + len(self._sentences) / (1 + self._sentences_with_word[word])) ** 2
            for word in words
        }
        total = math.fsum(weights.values())
        return {word: weight / total for word, weight in weights.items()}


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.casefold()))


def _overlap(words: set[str], weights: dict[str, float]) -> float:
    return math.fsum(weights[word] for word in words & weights.keys())
