"""What is hidden in a haystack, what is asked, and what counts as right."""

import random
import re
import string
from dataclasses import dataclass

from longreach_cli.evaluation.haystack import CHARACTERS_PER_TOKEN

THINGS = (
    *("anchor", "banana", "candle", "castle", "comet", "copper", "desert", "dolphin", "falcon", "forest"),
    *("glacier", "hammer", "harbor", "island", "jacket", "kettle", "lantern", "marble", "meadow", "orchid"),
    *("pepper", "pillow", "rabbit", "rocket", "saddle", "temple", "tiger", "tunnel", "velvet", "violin"),
    *("walnut", "zebra"),
)
_CODE = r"\d+"


@dataclass(frozen=True)
class Question:
    label: str  # its task, or its fact's depth
    text: str
    opening: str  # of the answer
    answers: tuple[str, ...]
    pattern: str = _CODE  # matches whatever in a reply could be an answer

    def max_tokens(self, chat: bool) -> int:
        return 8 * len(self.answers) + 32 * chat

    def score(self, reply: str) -> float:
        """The share of answers among the reply's first guesses: listing everything gains nothing."""
        guesses = list(dict.fromkeys(re.findall(self.pattern, reply)))[: len(self.answers)]
        return len(set(guesses) & set(self.answers)) / len(self.answers)


@dataclass(frozen=True)
class Puzzle:
    """Its questions share one haystack, so a server's cache reads that once."""

    facts: list[tuple[float, str]]  # each with its depth
    questions: list[Question]
    own_text: str | None = None  # in place of the haystack


def _codes(rng: random.Random, count: int) -> list[str]:
    return [str(code) for code in rng.sample(range(10_000, 100_000), count)]


def _secret(label: str, thing: str, code: str) -> tuple[str, Question]:
    opening = f"The secret code for the {thing} is"
    return f"{opening} {code}.", Question(
        label, f"What is the secret code for the {thing}?", opening, (code,)
    )


def needles(rng: random.Random, count: int) -> Puzzle:
    depths = [(index + 0.5) / count for index in range(count)]
    labels = (f"{depth:.0%}" for depth in depths)
    facts, questions = zip(*map(_secret, labels, rng.sample(THINGS, count), _codes(rng, count)), strict=True)
    return Puzzle(list(zip(depths, facts, strict=True)), list(questions))


def planted_tasks(rng: random.Random) -> Puzzle:
    """RULER's multi-key, multi-value and variable-tracking tasks, in one haystack."""
    things, codes = rng.sample(THINGS, 6), iter(_codes(rng, 14))
    secrets = [_secret("multi-key", thing, next(codes)) for thing in things[:4]]
    facts, questions = [(rng.random(), fact) for fact, _ in secrets], [question for _, question in secrets]
    for thing in things[4:]:
        values = tuple(next(codes) for _ in range(4))
        facts += [(rng.random(), f"One of the lucky numbers of the {thing} is {value}.") for value in values]
        asked = (
            f"What are all four lucky numbers of the {thing}?",
            f"The four lucky numbers of the {thing} are",
        )
        questions.append(Question("multi-value", *asked, values))
    for value in codes:
        names = ["".join(rng.choices(string.ascii_uppercase, k=5)) for _ in range(4)]
        steps = [f"Let {name} = {source}." for name, source in zip(names, [value, *names], strict=False)]
        facts += zip(sorted(rng.random() for _ in steps), steps, strict=True)
        asked = (
            f"Which four variables hold {value}, directly or through others?",
            f"The four variables that hold {value} are",
        )
        questions.append(Question("variable-tracking", *asked, tuple(names), r"\b[A-Z]{5}\b"))
    return Puzzle(facts, questions)


def frequent_words(rng: random.Random, tokens: int) -> Puzzle:
    """Invented words, whose frequencies fall with the square of their rank. Dots take the first rank."""
    words = ["".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(3)) for _ in range(60)]
    weights = [rank**-2 for rank in range(1, len(words) + 2)]
    text = " ".join(rng.choices(["...", *words], weights, k=tokens * CHARACTERS_PER_TOKEN // 4))
    asked = (
        "Leaving out the dots, which three words occur most often above?",
        "The three most frequent words are",
    )
    return Puzzle([], [Question("frequent-words", *asked, tuple(words[:3]), "|".join(words))], text)
