"""The haystack: filler text, cut to a length in tokens, with facts inserted into it."""

import random
import re
from collections.abc import Callable
from typing import NamedTuple

from longreach_cli.errors import CommandError

MAX_CHARACTERS_PER_TOKEN = 8  # an upper bound for any ordinary text

_SENTENCE_END, _WORD_END = re.compile(r"[.!?](?=\s)|。"), re.compile(r"(?=\s)|$")
_BOUNDARY_SEARCH_CHARACTERS = 400
_PROBE_CHARACTERS = 2000  # the first prefix whose tokens are counted
_MAX_FIT_ATTEMPTS = 12

# A generated sentence has one phrase from each row.
_PHRASES = (
    ("The baker", "A neighbour", "The old ferryman", "Her cousin", "The teacher", "A stranger", "The miller"),
    ("carried", "mended", "forgot", "painted", "sold", "looked for", "borrowed", "talked about"),
    ("a wooden chair", "the blue door", "two baskets", "an empty cart", "the long ladder", "a heavy coat"),
    ("near the bridge", "in the yard", "behind the school", "on the hill", "at the market", "by the well"),
    ("before noon", "after the rain", "that winter", "the next morning", "as the bells rang", "once again"),
)
_SENTENCE_CHARACTERS = 50  # a little under a generated sentence's mean


class Fact(NamedTuple):
    depth: float  # where it goes in the haystack, from 0 to 1
    text: str


def sample_passage(text: str | None, tokens: int, rng: random.Random) -> str:
    """More than `tokens` tokens from a random place in the text, or of generated sentences."""
    characters = tokens * MAX_CHARACTERS_PER_TOKEN
    if text is None:
        sentences = characters // _SENTENCE_CHARACTERS + 1
        return " ".join(" ".join(map(rng.choice, _PHRASES)) + "." for _ in range(sentences))
    start = rng.randrange(max(len(text) - characters, 1))
    return text[start : start + characters]


def insert_facts(text: str, facts: list[Fact]) -> str:
    parts, copied = [], 0
    for depth, fact in sorted(facts):
        position = _next_boundary(text, max(int(depth * len(text)), copied))
        parts += [text[copied:position], f" {fact}"]
        copied = position
    return "".join([*parts, text[copied:]])


def _next_boundary(text: str, position: int) -> int:
    """The end of a sentence if one is near, or else the end of a word."""
    for pattern in (_SENTENCE_END, _WORD_END):
        if match := pattern.search(text, position, position + _BOUNDARY_SEARCH_CHARACTERS):
            return match.end()
    return position


def cut_to_tokens(text: str, max_tokens: int, count_tokens: Callable[[str], int]) -> str:
    """A prefix of the text whose prompt has at most `max_tokens` tokens, and is within 1% of that.

    `count_tokens` gives the length of the prompt that holds a prefix. The search approaches from below,
    since a server may refuse a longer prompt.
    """
    overhead = count_tokens(text[:1])
    if overhead >= max_tokens:
        raise CommandError("A length is too short to hold the facts and a question. Choose longer ones.")
    min_tokens = min(0.99 * max_tokens, max_tokens - 8)
    characters = min(_PROBE_CHARACTERS, max_tokens - overhead)
    previous_characters = previous_tokens = 0
    for attempt in range(_MAX_FIT_ATTEMPTS):
        tokens = count_tokens(text[:characters])
        if min_tokens <= tokens <= max_tokens:
            return text[:characters]
        server_truncates = characters > previous_characters + _PROBE_CHARACTERS and tokens <= previous_tokens
        if server_truncates:
            raise CommandError(f"The server reads no more than {tokens:,} tokens. Choose shorter lengths.")
        if tokens < max_tokens and characters >= len(text):
            raise CommandError(
                f"The text gives {tokens:,} tokens, and a prompt needs {max_tokens:,}. Use a longer one."
            )
        previous_characters, previous_tokens = characters, tokens
        target_fill = 0.9 if attempt == 0 else 0.995  # the first estimate rests on a short probe
        target = min(target_fill * max_tokens, max_tokens - 4)
        estimate = int(characters * (target - overhead) / max(tokens - overhead, 1))
        characters = min(max(estimate, 1), len(text))
    raise CommandError(f"No part of the text came to {max_tokens:,} tokens. Try another --seed.")
