"""`longreach ask` on a long text with five planted facts. It starts its own server.

python benchmarks/book.py TEXT [SEED]
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import COMMAND, LARGER, serving

FACTS = [  # a sentence, a question, and the answers to draw from; `ask` was tuned on others
    (
        "The coachman hid his savings inside a {}.",
        "Where did the coachman hide his money?",
        "violin clock pillow",
    ),
    ("The password for the cellar door is {}.", "Which password opens the cellar?", "48213 90517 26784"),
    (
        "The miller's oldest donkey answered to {}.",
        "What was the miller's donkey called?",
        "Pepper Admiral Juniper",
    ),
    (
        "That year the lighthouse was lit with {} oil.",
        "What did the lighthouse burn?",
        "walnut herring linseed",
    ),
    (
        "The apothecary's niece was born in {}.",
        "Where is the niece of the apothecary from?",
        "Peru Iceland Malta",
    ),
]

if __name__ == "__main__":
    rng = random.Random(sys.argv[2] if sys.argv[2:] else 0)
    paragraphs = Path(sys.argv[1]).read_text("utf-8-sig").split("\n\n")
    answers = [rng.choice(choices.split()) for _, _, choices in FACTS]
    sentences = [fact[0].format(answer) for fact, answer in zip(FACTS, answers, strict=True)]
    for fifth, sentence in enumerate(sentences):
        paragraphs[int((fifth + rng.random()) / 5 * len(paragraphs))] += f" {sentence}"
    text = "\n\n".join(paragraphs)
    with tempfile.TemporaryDirectory() as folder, serving(LARGER, "--kv-memory", "9GiB") as server:
        Path(folder, "book.txt").write_text(text)
        for (_, question, _), sentence, answer in zip(FACTS, sentences, answers, strict=True):
            started = time.perf_counter()
            command = [COMMAND, "ask", "book.txt", question, "--json", "--url", str(server.base_url)]
            report = json.loads(subprocess.check_output(command, cwd=folder, stderr=subprocess.DEVNULL))
            (first, last), line = report["sources"][0]["lines"], text.count("\n", 0, text.index(sentence)) + 1
            print(
                f"{time.perf_counter() - started:.0f} s; found {answer.lower() in report['answer'].lower()}; "
                f"cited lines {first}-{last} for {line}: {report['answer'][:200]!r}",
                flush=True,
            )
