"""Measure decode speed with n-gram speculation, and with int8 weights. It starts its own servers.

python benchmarks/decoding.py TEXT [MODEL]

Replies are sampled, since greedy ones fall into loops that would flatter speculation. Each reply must be
the same with and without speculation.
"""

import random
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

from harness import SMALL_MODEL, Server, complete, complete_greedily, random_tokens, serving

ROUNDS = 5
REPLY_TOKENS = 200
CODE_FILE = Path(__file__).parents[1] / "engine/longreach_engine/cache/allocator.py"
TOPICS = "a storm at sea", "how vaccines work", "a day in a bakery", "the fall of Rome", "learning the piano"


class Workload(NamedTuple):
    name: str
    temperature: float
    prompts: list[str]  # one for each round


def make_workloads(text: str) -> list[Workload]:
    def passages(characters: int) -> list[str]:
        starts = (random.Random(seed).randrange(len(text) - characters) for seed in range(ROUNDS))
        return [" ".join(text[start : start + characters].split()) for start in starts]

    quoting = [
        f"Text: {passage}\n\nThe same text, word for word: {passage[:30]}" for passage in passages(1500)
    ]
    code = CODE_FILE.read_text()
    editing = (
        f"{code}\n\n# The same, with `page` renamed to `block`:\n\n{code[:260].replace('page', 'block')}"
    )
    return [
        Workload("Quoting", 0.5, quoting),
        Workload("Editing code", 0.5, [editing] * ROUNDS),
        Workload("Writing", 1, [f"An essay on {topic}.\n\n" for topic in TOPICS[:ROUNDS]]),
        Workload("Continuing a long text", 1, passages(16_000)),
    ]


def compare_speculation(baseline: Server, speculating: Server, workload: Workload) -> None:
    rates = []
    for seed, prompt in enumerate(workload.prompts):
        without, with_drafts = (
            complete(server, prompt, REPLY_TOKENS, temperature=workload.temperature, seed=seed)
            for server in (baseline, speculating)
        )
        assert without.text == with_drafts.text
        rates.append((without.decode_rate, with_drafts.decode_rate))
    print_speedup(workload.name, rates)


def compare_quantization(baseline: Server, quantized: Server) -> None:
    def decode_rate(server: Server) -> float:
        return complete_greedily(server, random_tokens(128), 128).decode_rate

    print_speedup("int8 weights", [(decode_rate(baseline), decode_rate(quantized)) for _ in range(ROUNDS)])


def print_speedup(name: str, rates: list[tuple[float, float]]) -> None:
    """Each pair is one round's decode rate without the feature, and with it."""
    baseline_rate, feature_rate = map(median, zip(*rates, strict=True))
    speedup = median(after / before for before, after in rates)
    print(f"{name}: {feature_rate:.0f} tok/s against {baseline_rate:.0f}, {speedup:.2f}x", flush=True)


def main(path: str, model: str = SMALL_MODEL) -> None:
    workloads = make_workloads(Path(path).read_text("utf-8-sig"))
    with serving(model, "--speculation", "none") as baseline:
        with serving(model) as speculating:
            for workload in workloads:
                compare_speculation(baseline, speculating, workload)
        with serving(model, "--speculation", "none", "--quantize", "int8") as quantized:
            compare_quantization(baseline, quantized)


if __name__ == "__main__":
    main(*sys.argv[1:])
