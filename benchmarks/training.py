"""A training step with shifted attention against one with full attention.

python benchmarks/training.py [TOKENS]
"""

import sys
import time

import torch

from harness import SMALL, prompt_of
from longreach_engine import host
from longreach_engine.model.description import describe
from longreach_engine.model.files import fetch_description, fetch_weights
from longreach_engine.positions.stretch import Stretch
from longreach_engine.tuning.network import Network

if __name__ == "__main__":
    host.keep_freed_memory()
    folder, tokens = (
        fetch_description(SMALL),
        torch.tensor(prompt_of(int(sys.argv[1]) if sys.argv[1:] else 4096)),
    )
    fetch_weights(SMALL, folder)
    network = Network(folder, describe(folder), Stretch("linear", 2, 16384), 8, "cpu", torch.bfloat16)
    for attention in ("longreach_shifted", "sdpa", "longreach_shifted"):  # the first also warms up
        network.adapted.set_attn_implementation(attention)
        started = time.perf_counter()
        network.loss(tokens, learn=True)
        print(f"{attention}: {time.perf_counter() - started:.1f} s")
