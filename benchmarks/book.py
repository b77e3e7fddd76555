"""Insert five facts into a long text, and ask for each with `longreach ask`. It starts its own server.

python benchmarks/book.py TEXT [SEED]
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from harness import COMMAND, LARGER_MODEL, serving

SERVE_ARGUMENTS = LARGER_MODEL, "--kv-memory", "9GiB"


class Fact(NamedTuple):
    template: str
    question: str  # in other words than the template's
    answers: tuple[str, ...]  # the seed chooses one


FACTS = [  # held out: `ask` was tuned on other facts
    Fact(
        "The coachman hid his savings inside a {}.",
        "Where did the coachman hide his money?",
        ("violin", "clock", "pillow"),
    ),
    Fact(
        "The password for the cellar door is {}.",
        "Which password opens the cellar?",
        ("48213", "90517", "26784"),
    ),
    Fact(
        "The miller's oldest donkey answered to {}.",
        "What was the miller's donkey called?",
        ("Pepper", "Admiral", "Juniper"),
    ),
    Fact(
        "That year the lighthouse was lit with {} oil.",
        "What did the lighthouse burn?",
        ("walnut", "herring", "linseed"),
    ),
    Fact(
        "The apothecary's niece was born in {}.",
        "Where is the niece of the apothecary from?",
        ("Peru", "Iceland", "Malta"),
    ),
]


def insert_evenly(text: str, sentences: list[str], rng: random.Random) -> str:
    """Split the text into equal parts, and add one sentence to a random paragraph of each."""
    paragraphs = text.split("\n\n")
    for part, sentence in enumerate(sentences):
        depth = (part + rng.random()) / len(sentences)
        paragraphs[int(depth * len(paragraphs))] += f" {sentence}"
    return "\n\n".join(paragraphs)


def main(path: str, seed: str | int = 0) -> None:
    rng = random.Random(seed)
    answers = [rng.choice(fact.answers) for fact in FACTS]
    sentences = [fact.template.format(answer) for fact, answer in zip(FACTS, answers, strict=True)]
    text = insert_evenly(Path(path).read_text("utf-8-sig"), sentences, rng)
    with tempfile.TemporaryDirectory() as folder, serving(*SERVE_ARGUMENTS) as server:
        Path(folder, "book.txt").write_text(text)
        for fact, sentence, answer in zip(FACTS, sentences, answers, strict=True):
            command = [COMMAND, "ask", "book.txt", fact.question, "--json", "--url", server.url]
            started = time.perf_counter()
            report = json.loads(subprocess.check_output(command, cwd=folder, stderr=subprocess.DEVNULL))
            seconds = time.perf_counter() - started
            first_cited, last_cited = report["sources"][0]["lines"]
            true_line = text.count("\n", 0, text.index(sentence)) + 1
            print(
                f"{seconds:.0f} s; found {answer.lower() in report['answer'].lower()}; "
                f"cited lines {first_cited}-{last_cited} for {true_line}: {report['answer'][:200]!r}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
