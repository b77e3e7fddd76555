"""Truncating text to the prompt budget, in a way that lets the next prompt hit the prefix cache.

Cuts lie on a fixed grid of positions. So a prompt that grows a little is usually cut where it was before.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from longreach_server.text.tokenizer import Tokenizer

MARKER = "\n[...]\n"  # stands where a text has lost its middle
_MARKER_TOKENS = len(MARKER) + 1  # at most
_SHORT_REPLY = 256  # tokens; a text that leaves this many keeps its middle


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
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

    def may_stay_whole(self, length: int, budget: int) -> bool:
        """Losing a text's middle is worse than a reply with less room than the budget would leave it."""
        return length <= max(budget, self.limit - _SHORT_REPLY)

    def fit(
        self, text: str, add_special_tokens: bool, budget: int | None, namespace: tuple[str, ...] = ()
    ) -> Prompt:
        """Tokenize a text, and cut out its middle to the budget if it must be cut. None is no budget."""

        def encode(texts: list[str]) -> Sequence[int]:
            return self.tokenizer.encode_array(texts[0], add_special_tokens, namespace)

        whole = encode([text])
        if budget is None or self.may_stay_whole(len(whole), budget):
            return Prompt(whole)
        tokens = self.cut_middles([text], encode, len(whole), budget, False, namespace) or whole
        return Prompt(tokens, len(whole) - len(tokens))

    def cut_middles(
        self,
        texts: list[str],
        encode: Callable[[list[str]], Sequence[int]],
        length: int,
        budget: int,
        escaped: bool,
        namespace: tuple[str, ...],
    ) -> Sequence[int] | None:
        """Cap every text at the largest size at which the prompt fits. None if there is no such size.

        `encode` builds the prompt from the texts, and gives `length` tokens while they are whole.
        `escaped` says whether it escapes the control tokens in them.
        """
        located = [self.tokenizer.locate(text, escaped, namespace) for text in texts]
        sizes = [size for size, _ in located]
        room = sum(sizes) - (length - budget)
        cap = bisect_right(range(1, budget + 1), room, key=lambda cap: sum(min(size, cap) for size in sizes))
        while cap > 2 * _MARKER_TOKENS:  # the cap is an estimate, since a cut changes the tokens beside it
            pairs = zip(texts, located, strict=True)
            tokens = encode([self._cut_middle(text, size, start_of, cap) for text, (size, start_of) in pairs])
            if len(tokens) <= budget:
                return tokens
            cap = min(cap * budget // len(tokens), cap * 31 // 32)
        return None

    def _cut_middle(self, text: str, size: int, start_of: Callable[[int], int], cap: int) -> str:
        """Both ends of the gap lie on the grid, so another question after the same text moves neither."""
        if size <= cap:
            return text
        grid = max(1, min(self.limit // 32, cap // 8))
        excess = size + _MARKER_TOKENS - cap
        gap = -(-excess // grid) * grid
        head = (size - gap) // 2 // grid * grid
        return text[: start_of(head)] + MARKER + text[start_of(head + gap) :]
