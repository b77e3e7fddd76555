"""Truncating text to the prompt budget, in a way that lets the next prompt hit the prefix cache.

Cuts lie on a fixed grid of positions. So a prompt that grows a little is usually cut where it was before.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from tokenizers import Encoding

from longreach_server.text.tokenizer import Tokenizer

MARKER = "\n[...]\n"  # stands where a text has lost its middle
_MARKER_TOKENS = len(MARKER) + 1  # at most


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    dropped_tokens: int = 0
    dropped_messages: int = 0


def keep_last(prompt: Prompt, count: int) -> Prompt:
    dropped = max(0, len(prompt.tokens) - count)
    return Prompt(prompt.tokens[dropped:], prompt.dropped_tokens + dropped, prompt.dropped_messages)


def prompt_budget(limit: int, max_tokens: int | None) -> int:
    """The most tokens that a prompt may keep. The reply is promised at most an eighth of the limit."""
    return limit - max(1, min(max_tokens or limit, limit // 8))


@dataclass(frozen=True)
class Truncator:
    tokenizer: Tokenizer
    limit: int

    def fit(
        self, text: str, add_special_tokens: bool, budget: int | None, namespace: tuple[str, ...] = ()
    ) -> Prompt:
        """Tokenize a text, and cut out its middle if it is over the budget. None is no budget."""

        def encode(texts: list[str]) -> list[int]:
            return self.tokenizer.encode(texts[0], add_special_tokens, namespace)

        whole = encode([text])
        if budget is None or len(whole) <= budget:
            return Prompt(whole)
        tokens = self.cut_middles([text], encode, len(whole), budget, escaped=False) or whole
        return Prompt(tokens, len(whole) - len(tokens))

    def cut_middles(
        self,
        texts: list[str],
        encode: Callable[[list[str]], list[int]],
        length: int,
        budget: int,
        escaped: bool,
    ) -> list[int] | None:
        """Cap every text at the largest size at which the prompt fits. None if there is no such size.

        `encode` builds the prompt from the texts, and gives `length` tokens while they are whole.
        `escaped` says whether it escapes the control tokens in them.
        """
        encodings = self.tokenizer.encode_with_offsets(texts, escaped)
        sizes = [len(encoding) for encoding in encodings]
        room = sum(sizes) - (length - budget)
        cap = bisect_right(range(1, budget + 1), room, key=lambda cap: sum(min(size, cap) for size in sizes))
        while cap > 2 * _MARKER_TOKENS:  # the cap is an estimate, since a cut changes the tokens beside it
            pairs = zip(texts, encodings, strict=True)
            tokens = encode([self._cut_middle(text, encoding, cap) for text, encoding in pairs])
            if len(tokens) <= budget:
                return tokens
            cap = min(cap * budget // len(tokens), cap * 31 // 32)
        return None

    def _cut_middle(self, text: str, encoding: Encoding, cap: int) -> str:
        """Both ends of the gap lie on the grid, so another question after the same text moves neither."""
        if len(encoding) <= cap:
            return text
        grid = max(1, min(self.limit // 32, cap // 8))
        excess = len(encoding) + _MARKER_TOKENS - cap
        gap = -(-excess // grid) * grid
        head = (len(encoding) - gap) // 2 // grid * grid
        first_cut, first_kept = encoding.token_to_chars(head), encoding.token_to_chars(head + gap)
        assert first_cut and first_kept
        return text[: first_cut[0]] + MARKER + text[first_kept[0] :]
