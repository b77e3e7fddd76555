"""`--quantize`: rounding weights as they load, to 8 bits by output channel or to 4 bits by group."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from longreach_engine.config import INT4_GROUP, Quantization
from longreach_engine.kernels.interface import MIN_AMAX, LinearWeights
from longreach_engine.kernels.quantized_weight import FP8, INT4, INT8, CodeType, GroupValues, QuantizedWeight

_BLOCK_ELEMENTS = 1 << 17  # rounded at a time, so that their float32 copies stay in the CPU's cache
_GPU_BLOCK_ELEMENTS = 1 << 24  # there, launches cost more
_MIN_GROUP = 16  # at 4 bits and a scale, smaller groups would save too little
_EXTREME_CODES = (-7.0, -8.0)  # the places that are tried for a group's largest value; more gain little
_OUTLIER_RATIO = 1.3  # of a group's largest value to that of the median group near it

type Rounding = Callable[[Tensor], tuple[Tensor, Tensor]]  # [groups, size] -> codes, and [groups, 1] scales


def quantize(linear: LinearWeights, quantization: Quantization) -> LinearWeights:
    """A weight that is quantized already stays as it is."""
    source = linear.weight
    if quantization == "none" or isinstance(source, QuantizedWeight):
        return linear
    inputs = source.shape[1]
    if quantization == "int4" and (group := math.gcd(inputs, INT4_GROUP)) >= _MIN_GROUP:
        weight = _round_in_blocks(source, INT4, group, _round_to_int4)
    elif quantization == "fp8":
        weight = _round_in_blocks(source, FP8, inputs, _round_to_fp8)
    else:
        weight = _round_in_blocks(source, INT8, inputs, _round_to_int8)
    return LinearWeights(weight, linear.bias)


def quantize_head(head: LinearWeights, quantization: Quantization) -> LinearWeights:
    """Its error goes straight into the logits, so under int4 it has 8 bits, in the same groups."""
    source = head.weight
    if quantization != "int4" or isinstance(source, QuantizedWeight) or source.shape[1] % INT4_GROUP:
        return quantize(head, "int8" if quantization == "int4" else quantization)
    return LinearWeights(_round_in_blocks(source, INT8, INT4_GROUP, _round_to_int8), head.bias)


def _round_in_blocks(source: Tensor, code_type: CodeType, group: int, rounding: Rounding) -> QuantizedWeight:
    codes, scales = source.new_empty(source.shape, dtype=torch.uint8), []
    block_rows = max((_GPU_BLOCK_ELEMENTS if source.is_cuda else _BLOCK_ELEMENTS) // source.shape[1], 1)
    for exact, target in zip(source.split(block_rows), codes.split(block_rows), strict=True):
        block_codes, block_scales = rounding(exact.float().reshape(-1, group))
        target.view(-1, group).copy_(block_codes)
        scales.append(block_scales)
    return QuantizedWeight(codes, code_type, GroupValues((torch.cat(scales).view(len(source), -1),)))


def _scales_for(groups: Tensor, largest_code: int) -> Tensor:
    return groups.abs().amax(1, keepdim=True).clamp_min(MIN_AMAX) / largest_code


def _round_to_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = _scales_for(groups, 127)
    return (groups / scales).round_().add_(128), scales


def _round_to_fp8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = _scales_for(groups, 448)
    return (groups / scales).to(torch.float8_e4m3fn).view(torch.uint8), scales


def _round_to_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Try two grids, fit each one's scale by least squares, and keep the one with the smaller error.

    A scale's sign puts the group's largest value on the side that has eight codes. An unusually large
    value stays exact instead: a fit would move it by a few percent, which costs more than the fit gains.
    """
    values = groups.T.contiguous()  # sums down the columns are several times faster than along short rows
    lowest, highest = values.amin(0), values.amax(0)
    extreme = torch.where(highest > -lowest, highest, lowest)
    extreme = extreme.masked_fill(extreme.abs() < MIN_AMAX, MIN_AMAX)
    units = values / extreme
    is_outlier = extreme.abs() > _OUTLIER_RATIO * extreme.abs().median()
    best_gain, best_scale = torch.full_like(extreme, -torch.inf), torch.zeros_like(extreme)
    for extreme_code in _EXTREME_CODES:
        codes = (units * extreme_code).round_().clamp_(-8, 7)
        correlation, energy = (codes * units).sum(0), codes.square_().sum(0)
        scale = torch.where(is_outlier, 1 / extreme_code, correlation / energy)
        gain = scale * (2 * correlation - scale * energy)  # the sum of squares, less the squared error
        is_better = gain > best_gain
        best_gain, best_scale = gain.where(is_better, best_gain), scale.where(is_better, best_scale)
    scales = (best_scale * extreme).half()[:, None]
    codes = (groups / scales.float()).nan_to_num_(0).round_().clamp_(-8, 7)
    return codes.add_(8), scales
