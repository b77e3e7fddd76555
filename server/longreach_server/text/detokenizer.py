"""Incremental detokenization, and stop strings."""

import codecs

from longreach_server.text.tokenizer import Tokenizer


class Detokenizer:
    """Turns tokens into text one at a time. It holds back the bytes of an unfinished UTF-8 character."""

    def __init__(self, tokenizer: Tokenizer, continues_text: bool, skipped: frozenset[int]) -> None:
        self.length = 0  # characters so far
        self._tokenizer, self._at_start = tokenizer, not continues_text
        self._skipped = skipped
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, token: int) -> str:
        if token in self._skipped:
            return ""
        to_bytes = self._tokenizer.first_token_bytes if self._at_start else self._tokenizer.token_bytes
        self._at_start = False
        text = self._utf8.decode(to_bytes(token))
        self.length += len(text)
        return text

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


class StopChecker:
    """Cuts a text before the first stop string to be completed, however the text is split."""

    def __init__(self, stops: list[str]) -> None:
        self.matched: str | None = None  # the stop string that ended the text
        self._stops, self._held = stops, ""

    def feed(self, text: str, final: bool) -> str:
        """Return the text that can no longer be part of a stop string."""
        text = self._held + text
        matches = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            _, start, self.matched = min(matches)
            return text[:start]
        partial_matches = () if final else (partial_match_start(text, stop) for stop in self._stops)
        safe = min(partial_matches, default=len(text))
        self._held = text[safe:]
        return text[:safe]


def partial_match_start(text: str, stop: str) -> int:
    """Where the longest suffix of `text` that is a prefix of `stop` begins, or the text's length."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
