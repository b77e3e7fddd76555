"""Guessing a reply's next tokens from what followed the same words earlier in its sequence."""

from array import array
from bisect import bisect_right

_SEARCHES = 2, 3, 5, 8  # lengths of the ending to look for; each has its own rate of right guesses
_FIRST_RATES = 0.15, 0.35, 0.55, 0.8
_SMOOTHING = 0.1


def _kind(matched: int) -> int:
    return bisect_right(_SEARCHES, matched) - 1


class Lookup:
    """It learns its rates from every token, whether or not the guess for that was run."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, since Python searches text fast
        self._source = self._matched = 0  # where the guesses begin, and how many tokens before that match
        self._rates = list(_FIRST_RATES)

    def guesses(self, tokens: "array[int]", least_chance: float, most: int) -> list[int]:
        """As many as are all right with at least that chance."""
        self._catch_up("".join(map(chr, tokens[len(self._text) :])))
        guesses, chance = [], 1.0
        for ahead, guess in enumerate(tokens[self._source : self._source + most] if self._matched else ()):
            chance *= self._rates[_kind(self._matched + ahead)]
            if chance < least_chance:
                break
            guesses.append(guess)
        return guesses

    def _catch_up(self, news: str) -> None:
        self._text += news
        for token in news:
            if not self._matched:
                break
            right, kind = token == self._text[self._source], _kind(self._matched)
            self._rates[kind] += _SMOOTHING * (right - self._rates[kind])
            self._source, self._matched = self._source + 1, (self._matched + 1) * right
        for length in _SEARCHES:
            if length > self._matched:
                if (found := self._text.rfind(self._text[-length:], 0, -1)) < 0 or length > len(self._text):
                    return
                self._source, self._matched = found + length, length
