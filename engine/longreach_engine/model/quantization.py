"""Weight-only quantization to 8 bits at load time, with a scale for each output channel."""

import torch

from longreach_engine.config import Quantization
from longreach_engine.kernels.interface import MIN_AMAX, LinearWeights

_TYPES = {"int8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}  # each with its largest magnitude
_BLOCK_ELEMENTS = 1 << 20  # quantized at a time, so that no large tensor is held in float32


def quantize(linear: LinearWeights, quantization: Quantization) -> LinearWeights:
    if quantization == "none":
        return linear
    dtype, largest = _TYPES[quantization]
    source = linear.weight
    weight = source.new_empty(source.shape, dtype=dtype)
    scales = source.new_empty(len(source), dtype=torch.float32)
    block_rows = max(_BLOCK_ELEMENTS // source.shape[1], 1)
    for start in range(0, len(source), block_rows):
        rows = slice(start, start + block_rows)
        exact = source[rows].float()
        scales[rows] = exact.abs().amax(1).clamp_min(MIN_AMAX) / largest
        scaled = exact / scales[rows, None]
        weight[rows] = scaled if dtype.is_floating_point else scaled.round_()
    return LinearWeights(weight, linear.bias, scales)
