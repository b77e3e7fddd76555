"""A roofline for this CPU: measure its FLOP/s and bandwidth, and print the best TTFT and decode rate.

python benchmarks/cpu_floor.py [MODEL]
"""

import sys
import timeit
from functools import cache

import numba
import numpy as np
import torch

from longreach_engine.kernels.cpu.memory import reserve
from longreach_engine.kernels.cpu.packing import WEIGHT_SIZE
from longreach_engine.model.checkpoint.config import read_model_config
from longreach_engine.model.checkpoint.download import download_config_files


@numba.njit(parallel=True)
def sum_words(words: np.ndarray) -> int:
    total = 0
    for index in numba.prange(len(words)):
        total += words[index]
    return total


def measure_flops() -> float:
    """The best FLOP/s of torch's bfloat16 GEMM."""
    size, calls = 2048, 5
    square = torch.randn(size, size).bfloat16()
    seconds = min(timeit.repeat(lambda: square @ square.T, number=calls, repeat=40)) / calls
    return 2 * size**3 / seconds


@cache
def _gibibyte() -> np.ndarray:
    words = reserve(2**29).view(np.int64)
    words[:] = 1
    sum_words(words)  # compiles it
    return words


def measure_bandwidth(repeats: int = 200) -> float:
    """The median bytes per second of reading 1 GiB with all threads."""
    words = _gibibyte()
    return words.nbytes / float(np.median(timeit.repeat(lambda: sum_words(words), number=1, repeat=repeats)))


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    flops, bandwidth = measure_flops(), measure_bandwidth()
    print(f"bfloat16 matmul: {flops / 1e9:.0f} GFLOP/s at best; memory: {bandwidth / 1e9:.0f} GB/s (median)")

    shape = read_model_config(download_config_files(model)).shape

    def read_seconds(depth: int) -> float:
        """To read the weights and `depth` tokens of KV once, as a decode step does."""
        return (WEIGHT_SIZE * shape.num_params + 2 * shape.kv_per_token * depth) / bandwidth

    def prefill_seconds(cached: int, new: int) -> float:
        mean_context = cached + new / 2
        attention_flops = 4 * shape.layers * shape.heads * shape.head_size * mean_context
        return max(new * (2 * shape.active_params + attention_flops) / flops, read_seconds(cached))

    for depth in (512, 7680, 30000):
        cold, cached, decode = prefill_seconds(0, depth), prefill_seconds(depth, 32), 1 / read_seconds(depth)
        print(f"{depth:>6}: cold {cold:.3g} s, cached and 32 new {cached:.3g} s, decode {decode:.3g} tok/s")


if __name__ == "__main__":
    main(*sys.argv[1:])
