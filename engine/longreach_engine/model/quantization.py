"""Weight-only quantization to 8 bits at load time, with a scale for each output channel."""

import torch

from longreach_engine.config import Quantization
from longreach_engine.kernels.interface import MIN_AMAX, LinearWeights
from longreach_engine.kernels.quantized_weight import FP8, INT8, GroupValues, QuantizedWeight

_CODE_TYPES = {"int8": (INT8, 127), "fp8": (FP8, 448)}  # each with its largest magnitude
_BLOCK_ELEMENTS = 1 << 20  # quantized at a time, so that no large tensor is held in float32


def quantize(linear: LinearWeights, quantization: Quantization) -> LinearWeights:
    """A weight that is quantized already stays as it is."""
    source = linear.weight
    if quantization == "none" or isinstance(source, QuantizedWeight):
        return linear
    code_type, largest = _CODE_TYPES[quantization]
    codes = source.new_empty(source.shape, dtype=torch.uint8)
    scales = source.new_empty(len(source), dtype=torch.float32)
    block_rows = max(_BLOCK_ELEMENTS // source.shape[1], 1)
    for start in range(0, len(source), block_rows):
        rows = slice(start, start + block_rows)
        exact = source[rows].float()
        scales[rows] = exact.abs().amax(1).clamp_min(MIN_AMAX) / largest
        scaled = exact / scales[rows, None]
        codes[rows] = (
            scaled.round_() + 128 if code_type == INT8 else scaled.to(torch.float8_e4m3fn).view(torch.uint8)
        )
    return LinearWeights(QuantizedWeight(codes, code_type, GroupValues((scales[:, None],))), linear.bias)
