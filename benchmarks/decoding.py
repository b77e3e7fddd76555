"""What speculation and 8-bit weights do for decoding, over HTTP. It starts its own servers.

python benchmarks/decoding.py TEXT [MODEL]

Replies are sampled, so that none loops. Each is the same with and without speculation.
"""

import json
import random
import sys
import time
from pathlib import Path
from statistics import median

import httpx

from harness import SMALL, ask, prompt_of, serving

TEXT = Path(sys.argv[1]).read_text("utf-8-sig")
MODEL = sys.argv[2] if sys.argv[2:] else SMALL
CODE = (Path(__file__).parents[1] / "engine/longreach_engine/cache/allocator.py").read_text()
TOPICS = "a storm at sea", "how vaccines work", "a day in a bakery", "the fall of Rome", "learning the piano"


def passage(seed: int, characters: int) -> str:
    start = random.Random(seed).randrange(len(TEXT) - characters)
    return " ".join(TEXT[start : start + characters].split())


WORK = {
    "Quoting": lambda seed: (
        f"Text: {passage(seed, 1500)}\n\nThe same text, word for word: {passage(seed, 1500)[:30]}"
    ),
    "Editing code": lambda seed: (
        f"{CODE}\n\n# The same, with `page` renamed to `block`:\n\n{CODE[:260].replace('page', 'block')}"
    ),
    "Writing": lambda seed: f"An essay on {TOPICS[seed]}.\n\n",
    "Continuing a long text": lambda seed: passage(seed, 16_000),
}


def reply(server: httpx.Client, prompt: str, seed: int, temperature: float) -> tuple[float, str]:
    """Tokens a second after the first, and the text."""
    body = {"prompt": prompt, "max_tokens": 200, "temperature": temperature, "seed": seed, "ignore_eos": True}
    with server.stream("POST", "/v1/completions", json=body | {"stream": True}) as stream:
        chunks = [
            (time.perf_counter(), json.loads(line[6:]))
            for line in stream.iter_lines()
            if line.startswith("data: {")
        ]
    return 199 / (chunks[-1][0] - chunks[0][0]), "".join(chunk["choices"][0]["text"] for _, chunk in chunks)


def compare(work: str, rounds: list[list[float]]) -> None:
    before, after = map(median, zip(*rounds, strict=True))
    print(
        f"{work}: {after:.0f} tok/s against {before:.0f}, {median(b / a for a, b in rounds):.2f}x", flush=True
    )


if __name__ == "__main__":
    with serving(MODEL, "--speculation", "none") as plain:
        with serving(MODEL) as guessing:
            for index, (work, prompt) in enumerate(WORK.items()):
                temperature = 0.5 if index < 2 else 1
                pairs = [
                    [reply(each, prompt(seed), seed, temperature) for each in (plain, guessing)]
                    for seed in range(5)
                ]
                assert all(first[1] == second[1] for first, second in pairs)
                compare(work, [[speed for speed, _ in pair] for pair in pairs])
        with serving(MODEL, "--speculation", "none", "--quantize", "int8") as small:
            compare(
                "int8 weights",
                [[ask(each, prompt_of(128), 128)[1] for each in (plain, small)] for _ in range(5)],
            )
