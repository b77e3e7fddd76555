"""One layer of experts on the CPU, beside the memory's bandwidth and a dense MLP that does the same FLOPs.

    python benchmarks/experts.py --hidden 2048 --size 512 --threads 2

Each figure is the best of several runs. The rows of each run are new, so they choose other experts.
"""

import argparse
import time
from collections.abc import Callable
from itertools import repeat

import numpy as np
import torch

from cpu_floor import measure_bandwidth
from longreach_engine.config import ModelShape
from longreach_engine.kernels.cpu.backend import NumbaKernels
from longreach_engine.kernels.cpu.memory import Floats
from longreach_engine.kernels.cpu.packing import WEIGHT_SIZE
from longreach_engine.kernels.interface import LinearWeights, MLPWeights, NormWeights, RouterWeights
from longreach_engine.model.quantization import quantize
from longreach_engine.moe_config import MoEConfig

_STREAMED_BYTES = 1 << 29  # by each timed run, which is far more than a CPU's cache holds


def _seconds(op: Callable[[Floats], object], inputs: np.ndarray) -> float:
    """For each of the inputs."""
    start = time.perf_counter()
    for x in inputs:
        op(x)
    return (time.perf_counter() - start) / len(inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {
        "hidden": 2048,
        "size": 512,
        "experts": 256,
        "top-k": 8,
        "threads": 2,
        "runs": 9,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 128, 512, 1024, 2048])
    parser.add_argument("--quantize", choices=["none", "int8"], default="none")
    args = parser.parse_args()
    hidden, size, chosen = args.hidden, args.size, args.top_k + 1
    moe = MoEConfig(args.experts, args.top_k, size, frozenset([0]), True, shared_size=size, shared_gate=True)
    kernels = NumbaKernels(ModelShape(1, hidden, size, 1, 1, 64, 1, True, moe=moe), args.threads)

    def random_layer(outputs: int, inputs: int) -> LinearWeights:
        return LinearWeights((torch.randn(outputs, inputs) / inputs**0.5).bfloat16())

    def random_mlp(units: int) -> MLPWeights:
        shapes = (units, hidden), (units, hidden), (hidden, units)
        return MLPWeights(*(quantize(random_layer(*shape), args.quantize) for shape in shapes))

    norm, mlp, expert = NormWeights(torch.ones(hidden), 1e-6), random_mlp(chosen * size), random_mlp(size)
    gate_up, down = kernels.gated_linear(mlp.gate, mlp.up, norm, "silu"), kernels.linear(mlp.down, None)
    router = RouterWeights(random_layer(args.experts + 1, hidden))
    start = time.perf_counter()
    layer = kernels.moe(router, repeat(expert, moe.total_experts), norm, moe, "silu")
    print(f"Packed {moe.total_experts} experts in {time.perf_counter() - start:.2f} s.")

    expert_bytes = 3 * hidden * size * (WEIGHT_SIZE if args.quantize == "none" else 1)
    print("rows      ms  GB/s  of bandwidth  GFLOP/s  of dense")
    for rows in args.rows:
        # The shared expert is left out, because this loop, unlike a model, finds it in the cache.
        read = args.experts * (1 - (1 - args.top_k / args.experts) ** rows) * expert_bytes
        runs = []
        for _ in range(args.runs):
            inputs = torch.randn(int(_STREAMED_BYTES / read) + 1, rows, hidden).numpy()
            dense_seconds = _seconds(lambda x: down(gate_up(x)), inputs)
            runs.append((_seconds(layer, inputs), dense_seconds, 1 / measure_bandwidth(repeats=1)))
        seconds, dense_seconds, seconds_per_byte = np.min(runs, axis=0)
        rate, flops = read / seconds, 6 * rows * chosen * hidden * size / seconds
        print(
            f"{rows:4} {seconds * 1e3:7.2f} {rate / 1e9:5.1f} {rate * seconds_per_byte:13.0%} "
            f"{flops / 1e9:8.0f} {dense_seconds / seconds:9.0%}"
        )


if __name__ == "__main__":
    main()
