"""GPTQ and AWQ: weight = (code - zero) * scale, with codes packed into int32 words.

          GPTQ                             AWQ
qweight   [inputs * bits / 32, outputs]    [inputs, outputs * bits / 32]
qzeros    [groups, outputs * bits / 32]    the same
scales    [groups, outputs]                the same
g_idx     [inputs], each one's group
"""

import torch
from torch import Tensor

from longreach_engine.kernels.quantized_weight import QuantizedWeight
from longreach_engine.model.checkpoint.quantized.parts import (
    Parts,
    assemble,
    centered,
    integer_type,
    unpack_bits,
    words_for,
)

_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # a word has the even outputs, and then the odd ones


def gptq_shape(parts: Parts) -> tuple[int, int]:
    rows, outputs = parts.shape("qweight")[0], parts.shape("scales")[1]
    if parts.scheme.method == "awq":
        return outputs, rows
    return outputs, parts.shape("g_idx", 1)[0] if "g_idx" in parts else rows * 32 // _bits(parts)


def read_gptq(parts: Parts) -> QuantizedWeight:
    (outputs, inputs), bits, groups = gptq_shape(parts), _bits(parts), parts.shape("scales")[0]
    packed_zeros = parts.read("qzeros", groups, words_for(outputs, bits), dtype=torch.int32)
    if parts.scheme.method == "awq":
        codes = _unpack_awq(parts.read("qweight", inputs, outputs // 8, dtype=torch.int32))
        zeros = _unpack_awq(packed_zeros)
    else:
        packed = parts.read("qweight", words_for(inputs, bits), outputs, dtype=torch.int32)
        codes = unpack_bits(packed.T, bits, inputs)
        is_first_version = parts.scheme.method == "gptq"
        zeros = (_unpack_v1_zeros if is_first_version else unpack_bits)(packed_zeros, bits, outputs).T
    if not (scales := parts.read("scales")).is_floating_point():
        raise parts.mismatch("scales")
    zero_points = centered(zeros, bits)
    return assemble(
        codes, integer_type(bits), parts.group_ids("scales", inputs, groups), [scales.T], zero_points
    )


def _bits(parts: Parts) -> int:
    outputs, words = parts.shape("scales")[1], parts.shape("qzeros")[1]
    for bits in parts.scheme.bits:
        if bits <= 8 and outputs * bits == words * 32:
            return int(bits)
    raise parts.mismatch("qzeros")


def _unpack_awq(packed: Tensor) -> Tensor:
    """[rows, outputs / 8] -> [outputs, rows]"""
    words = packed.T.contiguous()
    return torch.stack([(words >> shift).to(torch.uint8) & 15 for shift in _AWQ_SHIFTS], 1).flatten(0, 1)


def _unpack_v1_zeros(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first version stores each less one. GPTQModel subtracts from whole words, so a 0 borrows."""
    if 32 % bits:
        return unpack_bits(packed, bits, count).add_(1).bitwise_and_(2**bits - 1)
    return unpack_bits(packed + sum(1 << shift for shift in range(0, 32, bits)), bits, count)
