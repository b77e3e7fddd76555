"""Two ranks of one thread each against one rank of one thread, on a prompt of 16,000 tokens.

python benchmarks/ranks.py [FLAGS for both servers]
"""

import sys
from statistics import median

from harness import SMALL, ask, prompt_of, serving

FLAGS = "--threads", "1", "--keep-alive", "0", *sys.argv[1:]

if __name__ == "__main__":
    with serving(SMALL, *FLAGS) as one, serving(SMALL, *FLAGS, "--context-parallel", "2") as two:
        prompts = [prompt_of(16_000) for _ in range(3)]
        rounds = [[ask(server, prompt, 32)[:2] for server in (one, two)] for prompt in prompts]
    for index, (work, unit) in enumerate([("First token", "s"), ("Decode", "tok/s")]):
        alone, shared = (median(each[side][index] for each in rounds) for side in range(2))
        ratio = median(each[index][index] / each[1 - index][index] for each in rounds)
        print(f"{work}: {shared:.1f} {unit} on two ranks against {alone:.1f}, {ratio:.2f}x")
