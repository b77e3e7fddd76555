"""Fitting a prompt to the context budget, in a way that lets the next prompt hit the cache."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, chain, pairwise

from tokenizers import Encoding

from longreach_engine import ContextOverflowError
from longreach_server.chat.template import PLAIN, ChatTemplate, Message, Rendering
from longreach_server.text.tokenizer import Tokenizer

MARKER = "\n[...]\n"
_MARKER_TOKENS = len(MARKER) + 1  # at most
_TURN_MARKER_TOKENS = 4  # a guess at what a template adds to a message; it only spaces the grid


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    dropped_tokens: int = 0
    dropped_messages: int = 0


def keep_last(prompt: Prompt, count: int) -> Prompt:
    dropped = max(0, len(prompt.tokens) - count)
    return Prompt(prompt.tokens[dropped:], prompt.dropped_tokens + dropped, prompt.dropped_messages)


def prompt_budget(limit: int, max_tokens: int | None) -> int:
    """`max_tokens` is a ceiling, so a large one reserves no more than an eighth of the limit."""
    return limit - max(1, min(max_tokens or limit, limit // 8))


@dataclass(frozen=True)
class Truncator:
    """A `budget` of None cuts nothing."""

    tokenizer: Tokenizer
    template: ChatTemplate
    limit: int

    def fit_text(
        self, text: str, add_special_tokens: bool, budget: int | None, namespace: tuple[str, ...] = ()
    ) -> Prompt:
        def encode(texts: list[str]) -> list[int]:
            return self.tokenizer.encode(texts[0], add_special_tokens, namespace)

        whole = encode([text])
        if budget is None or len(whole) <= budget:
            return Prompt(whole)
        tokens = self._cut_middles([text], False, encode, len(whole), budget) or whole
        return Prompt(tokens, len(whole) - len(tokens))

    def fit_chat(self, messages: list[Message], budget: int | None, rendering: Rendering = PLAIN) -> Prompt:
        encode = partial(self.template.encode, rendering=rendering)
        whole = encode(messages)
        if budget is None or len(whole) <= budget:
            return Prompt(whole)
        groups = _droppable_groups(messages)

        def without(cut: int) -> list[Message]:
            dropped = set(chain.from_iterable(groups[:cut]))
            return [message for index, message in enumerate(messages) if index not in dropped]

        @cache
        def encode_without(cut: int) -> list[int]:
            return encode(without(cut)) if cut else whole

        def encode_with(texts: list[str]) -> list[int]:
            return encode([old | {"content": new} for old, new in zip(kept, texts, strict=True)])

        kept, tokens = without(len(groups)), encode_without(len(groups))
        if len(tokens) <= budget:
            cuts = self._grid_cuts(messages, groups, rendering)
            cut = cuts[bisect_left(cuts, True, key=lambda cut: len(encode_without(cut)) <= budget)]
            kept, tokens = without(cut), encode_without(cut)
        else:
            texts = [message["content"] for message in kept]
            tokens = self._cut_middles(texts, True, encode_with, len(tokens), budget) or tokens
        if len(tokens) >= self.limit:
            raise ContextOverflowError(len(whole), self.limit, "messages")
        return Prompt(tokens, len(whole) - len(tokens), len(messages) - len(kept))

    def _grid_cuts(self, messages: list[Message], groups: list[list[int]], rendering: Rendering) -> list[int]:
        """How many groups may be dropped: up to each one that straddles a grid line, or all.

        The lines are counted from the chat's start, so later turns and `max_tokens` move none.
        """
        system = [message["content"] for message in messages if message["role"] == "system"]
        pinned = sum(self.tokenizer.count([*system, *map(str, rendering.tools)], rendering.namespace))
        grid = max(1, self.limit // 64, (prompt_budget(self.limit, None) - pinned) // 4)
        texts = [
            "".join(
                messages[index]["content"] + str(messages[index].get("tool_calls", "")) for index in group
            )
            for group in groups
        ]
        counts = zip(self.tokenizer.count(texts, rendering.namespace), groups, strict=True)
        edges = accumulate((count + _TURN_MARKER_TOKENS * len(group) for count, group in counts), initial=0)
        cuts = {len(groups)}
        for cut, (start, end) in enumerate(pairwise(edges)):
            if start // grid != end // grid:
                cuts.add(cut)
            if end - start > grid // 2:  # a large group must not take the small ones after it along
                cuts.add(cut + 1)
        return sorted(cuts)

    def _cut_middles(
        self,
        texts: list[str],
        as_text: bool,
        encode: Callable[[list[str]], list[int]],
        length: int,
        budget: int,
    ) -> list[int] | None:
        """Cap the texts at the largest length that fits, if any does. `as_text` is as for `locate`."""
        encodings = self.tokenizer.locate(texts, as_text)
        sizes = [len(encoding) for encoding in encodings]
        room = sum(sizes) - (length - budget)
        cap = bisect_right(range(1, budget + 1), room, key=lambda cap: sum(min(size, cap) for size in sizes))
        while cap > 2 * _MARKER_TOKENS:
            pairs = zip(texts, encodings, strict=True)
            tokens = encode([self._cut_middle(text, encoding, cap) for text, encoding in pairs])
            if len(tokens) <= budget:
                return tokens
            cap = min(cap * budget // len(tokens), cap * 31 // 32)
        return None

    def _cut_middle(self, text: str, encoding: Encoding, cap: int) -> str:
        """Both ends of the gap lie on a grid, so another question after the same text moves neither."""
        if len(encoding) <= cap:
            return text
        grid = max(1, min(self.limit // 32, cap // 8))
        gap = -(-(len(encoding) + _MARKER_TOKENS - cap) // grid) * grid
        head = (len(encoding) - gap) // 2 // grid * grid
        first_cut, first_kept = encoding.token_to_chars(head), encoding.token_to_chars(head + gap)
        assert first_cut and first_kept
        return text[: first_cut[0]] + MARKER + text[first_kept[0] :]


def _droppable_groups(messages: list[Message]) -> list[list[int]]:
    """The indexes of messages that may go, oldest first, in groups that go together.

    A group is an earlier turn, or an earlier tool call of the newest turn with its results.
    """
    roles = [message["role"] for message in messages]
    newest = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    groups: list[list[int]] = []
    for index, role in enumerate(roles):
        if role == "system" or index == newest:
            continue
        opener = "user" if index < newest else "assistant"
        if not groups or role == opener or groups[-1][-1] < newest < index:
            groups.append([])
        groups[-1].append(index)
    return groups[:-1] if groups and groups[-1][0] > newest else groups
