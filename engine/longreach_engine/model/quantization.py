"""Rounding weights to 8 bits as they are loaded, with a scale for each output."""

import torch

from longreach_engine.config import Quantization
from longreach_engine.kernels.interface import LEAST_PEAK, Dense

_TYPES = {"int8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}  # with the largest magnitude
_PIECE = 1 << 20  # numbers at a time, so that no large tensor is held in float32


def quantized(dense: Dense, how: Quantization) -> Dense:
    if how == "none":
        return dense
    (dtype, largest), source = _TYPES[how], dense.weight
    weight, scales = (
        source.new_empty(source.shape, dtype=dtype),
        source.new_empty(len(source), dtype=torch.float32),
    )
    step = max(_PIECE // source.shape[1], 1)
    for start in range(0, len(source), step):
        rows = slice(start, start + step)
        exact = source[rows].float()
        scales[rows] = exact.abs().amax(1).clamp_min(LEAST_PEAK) / largest
        scaled = exact / scales[rows, None]
        weight[rows] = scaled if dtype.is_floating_point else scaled.round_()
    return Dense(weight, dense.bias, scales)
