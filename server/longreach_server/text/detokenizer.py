"""A reply's text, token by token."""

import codecs

from longreach_server.text.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the bytes of an unfinished character."""

    def __init__(self, tokenizer: Tokenizer, continues_text: bool, skipped: frozenset[int]) -> None:
        self.length = 0  # characters so far
        self._tokenizer, self._opening = tokenizer, not continues_text
        self._skipped = skipped
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, token: int) -> str:
        if token in self._skipped:
            return ""
        spell = self._tokenizer.opening_bytes if self._opening else self._tokenizer.token_bytes
        self._opening = False
        text = self._utf8.decode(spell(token))
        self.length += len(text)
        return text

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


class StopScanner:
    """Ends a text before the first stop string to be completed, however the text is split."""

    def __init__(self, stops: list[str]) -> None:
        self.stopped = False
        self._stops, self._held = stops, ""

    def feed(self, text: str, final: bool) -> str:
        """Return the text that can no longer be part of a stop string."""
        text = self._held + text
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            self.stopped = True
            return text[: min(matches)[1]]
        safe = (
            len(text) if final else min((open_match(text, stop) for stop in self._stops), default=len(text))
        )
        self._held = text[safe:]
        return text[:safe]


def open_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` begins."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
