"""The retrieval tasks: which facts go in a haystack, what is asked, and how a reply is scored."""

import random
import re
import string
from dataclasses import dataclass
from itertools import pairwise

from longreach_cli.evaluation.haystack import MAX_CHARACTERS_PER_TOKEN, Fact

KEYS = (
    *("anchor", "banana", "candle", "castle", "comet", "copper", "desert", "dolphin", "falcon", "forest"),
    *("glacier", "hammer", "harbor", "island", "jacket", "kettle", "lantern", "marble", "meadow", "orchid"),
    *("pepper", "pillow", "rabbit", "rocket", "saddle", "temple", "tiger", "tunnel", "velvet", "violin"),
    *("walnut", "zebra"),
)
_TOKENS_PER_ANSWER = 8
_CHAT_PREAMBLE_TOKENS = 32  # a chat model gets no answer prefix, so it writes its own


@dataclass(frozen=True)
class Question:
    label: str  # its task's name, or its needle's depth
    text: str
    answer_prefix: str
    answers: tuple[str, ...]
    answer_pattern: str = r"\d+"  # matches anything in a reply that could be an answer

    def max_tokens(self, chat: bool) -> int:
        return _TOKENS_PER_ANSWER * len(self.answers) + (_CHAT_PREAMBLE_TOKENS if chat else 0)

    def score(self, reply: str) -> float:
        """Recall among the reply's first candidates, so that listing everything gains nothing."""
        candidates = list(dict.fromkeys(re.findall(self.answer_pattern, reply)))[: len(self.answers)]
        return len(set(candidates) & set(self.answers)) / len(self.answers)


@dataclass(frozen=True)
class Task:
    """Questions that share one haystack, so that a server with a prefix cache prefills it once."""

    facts: list[Fact]
    questions: list[Question]
    haystack: str | None = None  # if the task needs its own in place of the usual filler


def needle_task(rng: random.Random, count: int) -> Task:
    """Needle in a haystack, with `count` needles at evenly spaced depths."""
    depths = [(index + 0.5) / count for index in range(count)]
    keys, codes = rng.sample(KEYS, count), _random_codes(rng, count)
    needles = zip(depths, keys, codes, strict=True)
    return _merge([_needle(f"{depth:.0%}", depth, key, code) for depth, key, code in needles])


def ruler_retrieval_task(rng: random.Random) -> Task:
    """RULER's multi-key, multi-value and variable-tracking tasks, in one haystack."""
    keys, codes = rng.sample(KEYS, 6), _random_codes(rng, 14)
    return _merge(
        [
            *(_needle("multi-key", rng.random(), keys[index], codes[index]) for index in range(4)),
            _multi_value(rng, keys[4], codes[4:8]),
            _multi_value(rng, keys[5], codes[8:12]),
            _variable_tracking(rng, codes[12]),
            _variable_tracking(rng, codes[13]),
        ]
    )


def frequent_words_task(rng: random.Random, tokens: int) -> Task:
    """RULER's frequent words extraction: invented words in a Zipf distribution, whose first rank is dots."""
    words = [_invented_word(rng) for _ in range(60)]
    weights = [rank**-2 for rank in range(1, len(words) + 2)]
    haystack = " ".join(rng.choices(["...", *words], weights, k=tokens * MAX_CHARACTERS_PER_TOKEN // 4))
    question = Question(
        "frequent-words",
        "Leaving out the dots, which three words occur most often above?",
        "The three most frequent words are",
        tuple(words[:3]),
        answer_pattern="|".join(words),
    )
    return Task([], [question], haystack)


def _needle(label: str, depth: float, key: str, code: str) -> Task:
    answer_prefix = f"The secret code for the {key} is"
    question = Question(label, f"What is the secret code for the {key}?", answer_prefix, (code,))
    return Task([Fact(depth, f"{answer_prefix} {code}.")], [question])


def _multi_value(rng: random.Random, key: str, codes: list[str]) -> Task:
    facts = [Fact(rng.random(), f"One of the lucky numbers of the {key} is {code}.") for code in codes]
    question = Question(
        "multi-value",
        f"What are all four lucky numbers of the {key}?",
        f"The four lucky numbers of the {key} are",
        tuple(codes),
    )
    return Task(facts, [question])


def _variable_tracking(rng: random.Random, code: str) -> Task:
    """A chain of four assignments, in the order in which they take effect."""
    names = ["".join(rng.choices(string.ascii_uppercase, k=5)) for _ in range(4)]
    assignments = [f"Let {name} = {source}." for source, name in pairwise([code, *names])]
    depths = sorted(rng.random() for _ in assignments)
    question = Question(
        "variable-tracking",
        f"Which four variables hold {code}, directly or through others?",
        f"The four variables that hold {code} are",
        tuple(names),
        answer_pattern=r"\b[A-Z]{5}\b",
    )
    return Task(list(map(Fact, depths, assignments)), [question])


def _merge(tasks: list[Task]) -> Task:
    facts = [fact for task in tasks for fact in task.facts]
    return Task(facts, [question for task in tasks for question in task.questions])


def _random_codes(rng: random.Random, count: int) -> list[str]:
    return [str(code) for code in rng.sample(range(10_000, 100_000), count)]


def _invented_word(rng: random.Random) -> str:
    return "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(3))
