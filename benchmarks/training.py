"""A training step with shifted attention against one with full attention.

python benchmarks/training.py [TOKENS]
"""

import sys
import time

import torch

from harness import SMALL, prompt_of
from longreach_engine.model.checkpoint.config import read_model_config
from longreach_engine.model.checkpoint.download import download_config_files, download_weights
from longreach_engine.positions.extension import ContextExtension
from longreach_engine.system import host
from longreach_engine.tuning.network import Network

if __name__ == "__main__":
    host.keep_freed_memory()
    folder, tokens = (
        download_config_files(SMALL),
        torch.tensor(prompt_of(int(sys.argv[1]) if sys.argv[1:] else 4096)),
    )
    download_weights(SMALL, folder)
    network = Network(
        folder, read_model_config(folder), ContextExtension("linear", 2, 16384), 8, "cpu", torch.bfloat16
    )
    for attention in ("longreach_shifted", "sdpa", "longreach_shifted"):  # the first also warms up
        network.adapted.set_attn_implementation(attention)
        started = time.perf_counter()
        network.loss(tokens, learn=True)
        print(f"{attention}: {time.perf_counter() - started:.1f} s")
