"""Measure this CPU's ceilings, and print the best that exact bfloat16 arithmetic could do on it.

python benchmarks/cpu_floor.py [MODEL]
"""

import sys
import timeit

import numba
import numpy as np
import torch

from longreach_engine.kernels.cpu.memory import reserve
from longreach_engine.kernels.cpu.packing import WEIGHT_SIZE
from longreach_engine.model.checkpoint.config import read_model_config
from longreach_engine.model.checkpoint.download import download_config_files


@numba.njit(parallel=True)
def read_through(words: np.ndarray) -> int:
    total = 0
    for index in numba.prange(len(words)):
        total += words[index]
    return total


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    square, words = torch.randn(2048, 2048).bfloat16(), reserve(2**29).view(np.int64)
    words[:] = 1
    read_through(words)
    flops = 2 * 2048**3 / min(timeit.repeat(lambda: square @ square.T, number=5, repeat=40)) * 5
    bandwidth = words.nbytes / np.median(timeit.repeat(lambda: read_through(words), number=1, repeat=200))
    print(f"bfloat16 matmul: {flops / 1e9:.0f} GFLOP/s at best; memory: {bandwidth / 1e9:.0f} GB/s (median)")

    shape = read_model_config(download_config_files(model)).shape

    def read_seconds(depth: int) -> float:
        return (WEIGHT_SIZE * shape.num_params + 2 * shape.kv_per_token * depth) / bandwidth

    def prompt_seconds(start: int, count: int) -> float:
        attention = 4 * shape.layers * shape.heads * shape.head_size * (start + count / 2)
        return max(count * (2 * shape.active_params + attention) / flops, read_seconds(start))

    for depth in (512, 7680, 30000):
        cold, cached, decode = prompt_seconds(0, depth), prompt_seconds(depth, 32), 1 / read_seconds(depth)
        print(f"{depth:>6}: cold {cold:.3g} s, cached and 32 new {cached:.3g} s, decode {decode:.3g} tok/s")


if __name__ == "__main__":
    main(*sys.argv[1:])
