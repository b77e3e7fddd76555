"""A linear layer as plain tensors: floats, or 8-bit values with a scale for each output channel."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from longreach_engine.kernels.interface import LinearWeights
from longreach_engine.kernels.quantized_weight import FP8, INT8, CodeType, QuantizedWeight, as_floats


class ChannelScaled(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    scales: Tensor | None = None  # [outputs] in float32, if the weight is int8 or FP8

    @staticmethod
    def of(linear: LinearWeights, code_types: Collection[CodeType] = (INT8, FP8)) -> "ChannelScaled":
        """A weight in any other format is dequantized."""
        weight = linear.weight
        if not (
            isinstance(weight, QuantizedWeight) and weight.is_by_channel and weight.code_type in code_types
        ):
            return ChannelScaled(as_floats(weight), linear.bias)
        codes = weight.codes
        values = (
            (codes ^ 0x80).view(torch.int8) if weight.code_type == INT8 else codes.view(torch.float8_e4m3fn)
        )
        return ChannelScaled(values, linear.bias, weight.scales.values()[:, 0].contiguous())
