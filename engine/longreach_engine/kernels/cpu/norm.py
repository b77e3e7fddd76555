"""RMSNorm on its own, for QK-norm and for a norm after a sublayer. `linear.py` fuses the norm before one."""

import math

from longreach_engine.kernels.cpu.compiler import kernel, routine
from longreach_engine.kernels.cpu.instructions import LANES
from longreach_engine.kernels.cpu.memory import Floats
from longreach_engine.kernels.cpu.parallel import for_each_row
from longreach_engine.kernels.cpu.vectors import Pointer, address, load, reduce_sum, splat, store


@routine
def inverse_rms(x: Pointer, width: int, epsilon: float) -> float:
    squares = splat(0.0)
    for i in range(0, width, LANES):
        squares = squares + load(x + i) * load(x + i)
    return 1 / math.sqrt(reduce_sum(squares) / width + epsilon)


@routine
def _norm_row(weight: Floats, epsilon: float, accumulate: bool, x: Floats, out: Floats, row: int) -> None:
    heads, width = weight.shape
    for head in range(heads):
        source, target = address(x[row]) + head * width, address(out[row]) + head * width
        scale = inverse_rms(source, width, epsilon)
        for i in range(0, width, LANES):
            normed = load(source + i) * scale * load(address(weight) + (head * width + i))
            store(target + i, normed + load(target + i) if accumulate else normed)


@kernel
def rms_norm(weight: Floats, epsilon: float, accumulate: bool, x: Floats, out: Floats) -> None:
    """Normalize the first heads of each row of `x`, and store them in `out` or add them to it.

    weight: [heads, width]. A norm over the whole row is one head. `out` may be `x`.
    """
    for_each_row(len(x), _norm_row, (weight, epsilon, accumulate, x, out))
