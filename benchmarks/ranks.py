"""Measure context parallelism: two ranks against one, with one thread for each. It starts its own servers.

python benchmarks/ranks.py [FLAGS for both servers]
"""

import sys
from statistics import median

from harness import SMALL_MODEL, complete_greedily, random_tokens, serving

PROMPT_TOKENS = 16_000
ROUNDS = 3


def main(*extra_flags: str) -> None:
    flags = "--threads", "1", "--keep-alive", "0", *extra_flags
    with (
        serving(SMALL_MODEL, *flags) as one_rank,
        serving(SMALL_MODEL, *flags, "--context-parallel", "2") as two_ranks,
    ):
        prompts = [random_tokens(PROMPT_TOKENS) for _ in range(ROUNDS)]
        rounds = [
            (complete_greedily(one_rank, prompt, 32), complete_greedily(two_ranks, prompt, 32))
            for prompt in prompts
        ]
    print(
        f"TTFT: {median(two.ttft for _, two in rounds):.1f} s on two ranks "
        f"against {median(one.ttft for one, _ in rounds):.1f}, "
        f"{median(one.ttft / two.ttft for one, two in rounds):.2f}x"
    )
    print(
        f"Decode: {median(two.decode_rate for _, two in rounds):.1f} tok/s on two ranks "
        f"against {median(one.decode_rate for one, _ in rounds):.1f}, "
        f"{median(two.decode_rate / one.decode_rate for one, two in rounds):.2f}x"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
