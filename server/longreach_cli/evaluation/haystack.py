"""The text that facts are hidden in, cut to a length in tokens."""

import random
import re
from collections.abc import Callable

from longreach_cli.http_client import CommandError, Remote

CHARACTERS_PER_TOKEN = 8  # ample for any text: how much to set aside for a passage

_ENDS = re.compile(r"[.!?](?=\s)|。"), re.compile(r"(?=\s)|$")  # of a sentence, and of a word
_SEARCH = 400  # characters in which to look for one
_SAMPLE = 2000  # characters whose tokens give the first estimate
_CLAUSES = (
    ("The baker", "A neighbour", "The old ferryman", "Her cousin", "The teacher", "A stranger", "The miller"),
    ("carried", "mended", "forgot", "painted", "sold", "looked for", "borrowed", "talked about"),
    ("a wooden chair", "the blue door", "two baskets", "an empty cart", "the long ladder", "a heavy coat"),
    ("near the bridge", "in the yard", "behind the school", "on the hill", "at the market", "by the well"),
    ("before noon", "after the rain", "that winter", "the next morning", "as the bells rang", "once again"),
)


def passage(text: str | None, tokens: int, rng: random.Random) -> str:
    """More than enough text for `tokens`: generated, or the user's from a random place."""
    size = tokens * CHARACTERS_PER_TOKEN
    if text is None:
        return " ".join(" ".join(map(rng.choice, _CLAUSES)) + "." for _ in range(size // 50 + 1))
    start = rng.randrange(max(len(text) - size, 1))
    return text[start : start + size]


def plant(text: str, facts: list[tuple[float, str]]) -> str:
    """Put each fact at its depth, from 0 to 1, after a sentence if one ends near, or else a word."""
    parts, done = [], 0
    for depth, fact in sorted(facts):
        at = max(int(depth * len(text)), done)
        ends = (pattern.search(text, at, at + _SEARCH) for pattern in _ENDS)
        at = next((end.end() for end in ends if end), at)
        parts += [text[done:at], f" {fact}"]
        done = at
    return "".join([*parts, text[done:]])


def fit(remote: Remote, text: str, tokens: int, build: Callable[[str], str]) -> str:
    """The start of `text` for which `build` gives at most `tokens` tokens, and within 1% of that."""
    bare = remote.count(build(text[:1]))
    if bare >= tokens:
        raise CommandError("A length is too short to hold the facts and a question. Choose longer ones.")
    size, aim, before = min(_SAMPLE, tokens - bare), 0.9, (0, 0)  # from below: a longer prompt may be refused
    for _ in range(12):
        count = remote.count(build(text[:size]))
        if min(0.99 * tokens, tokens - 8) <= count <= tokens:
            return text[:size]
        if size > before[0] + _SAMPLE and count <= before[1]:
            raise CommandError(f"The server reads no more than {count:,} tokens. Choose shorter lengths.")
        if count < tokens and size >= len(text):
            raise CommandError(
                f"The text gives {count:,} tokens, and a prompt needs {tokens:,}. Use a longer one."
            )
        goal, before = min(aim * tokens, tokens - 4), (size, count)
        size, aim = min(max(int(size * (goal - bare) / max(count - bare, 1)), 1), len(text)), 0.995
    raise CommandError(f"No part of the text came to {tokens:,} tokens. Try another --seed.")
