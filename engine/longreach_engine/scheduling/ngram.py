"""N-gram speculation (prompt lookup): draft what followed the sequence's last few tokens earlier in it."""

from array import array
from bisect import bisect_right

_NGRAM_SIZES = 2, 3, 5, 8
_INITIAL_ACCEPTANCE = 0.15, 0.35, 0.55, 0.8  # after a match of at least each of those sizes
_SMOOTHING = 0.1


def _size_class(match_length: int) -> int:
    return bisect_right(_NGRAM_SIZES, match_length) - 1


class NgramProposer:
    """It learns its acceptance rates from every sampled token, whether or not a draft was run for it."""

    def __init__(self) -> None:
        self._text = ""  # one character for each token, because `str.rfind` is a fast search
        self._match_end = 0  # the position after the earlier occurrence, where the drafts are copied from
        self._match_length = 0  # how many tokens before it equal the sequence's last ones; 0 for no match
        self._acceptance = list(_INITIAL_ACCEPTANCE)

    def propose(self, tokens: "array[int]", min_acceptance: float, max_tokens: int) -> list[int]:
        """The longest draft that is accepted in full with a probability of at least `min_acceptance`."""
        self._extend("".join(map(chr, tokens[len(self._text) :])))
        if not self._match_length:
            return []
        draft, probability = [], 1.0
        for ahead, token in enumerate(tokens[self._match_end : self._match_end + max_tokens]):
            probability *= self._acceptance[_size_class(self._match_length + ahead)]
            if probability < min_acceptance:
                break
            draft.append(token)
        return draft

    def _extend(self, new_text: str) -> None:
        self._text += new_text
        for token in new_text:
            if not self._match_length:
                break
            predicted, size_class = token == self._text[self._match_end], _size_class(self._match_length)
            self._acceptance[size_class] += _SMOOTHING * (predicted - self._acceptance[size_class])
            self._match_end += 1
            self._match_length = self._match_length + 1 if predicted else 0
        self._find_longer_match()

    def _find_longer_match(self) -> None:
        for size in _NGRAM_SIZES:
            if size <= self._match_length:
                continue
            found = self._text.rfind(self._text[-size:], 0, -1)
            if found < 0 or size > len(self._text):
                return
            self._match_end, self._match_length = found + size, size
