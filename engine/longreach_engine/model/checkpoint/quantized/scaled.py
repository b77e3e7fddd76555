"""Formats that store [outputs, inputs] of codes, and a grid of scales over them.

weight or packed   FP8; int8; two FP4 values a byte; or integers of any width, packed into int32 words
blocks             gpt-oss's name for its FP4 values, as [outputs, groups, 16]
scale              one for the tensor, or [outputs or blocks of them, groups]. Bytes are powers of two.
scale_2            NVFP4's second scale, for the tensor. compressed-tensors has its inverse: global_scale.
zero_point         as the scales, or packed along the outputs
shape, g_idx       the size of a packed matrix; each input's group
"""

import torch
from torch import Tensor

from longreach_engine.kernels.quantized_weight import FP4, FP8, INT8, CodeType, QuantizedWeight
from longreach_engine.model.checkpoint.quantized.parts import (
    Parts,
    assemble,
    centered,
    integer_type,
    unpack_bits,
    words_for,
)


def scaled_shape(parts: Parts) -> tuple[int, int]:
    role = _codes_role(parts)
    if role == "blocks":
        outputs, groups, group_bytes = parts.shape(role, 3)
        return outputs, 2 * groups * group_bytes
    outputs, columns = parts.shape(role)
    if parts[role].dtype == torch.int32:
        return outputs, int(parts.read("shape", 2)[1])
    return outputs, 2 * columns if parts[role].dtype == torch.uint8 else columns


def read_scaled(parts: Parts) -> QuantizedWeight:
    outputs, inputs = scaled_shape(parts)
    codes, code_type = _read_codes(parts, inputs)
    grid = _read_scales(parts)
    rows = torch.arange(outputs) // parts.group_size("scale", outputs, len(grid))
    scales = [grid[rows]]
    for role in parts.tensors.keys() & {"scale_2", "global_scale"}:
        if (factor := parts.read(role).float()).numel() != 1:
            raise parts.mismatch(role)
        scales.append((factor if role == "scale_2" else 1 / factor).reshape(1, 1).repeat(outputs, 1))
    if code_type == FP4 and grid.dtype == torch.float8_e4m3fn and len(scales) == 1:
        raise parts.lacks("global_scale")
    has_zero_points = "zero_point" in parts or parts.scheme.asymmetric
    zero_points = _read_zero_points(parts, code_type, grid)[rows] if has_zero_points else None
    return assemble(codes, code_type, parts.group_ids("scale", inputs, grid.shape[1]), scales, zero_points)


def _codes_role(parts: Parts) -> str:
    return next((role for role in ("packed", "blocks") if role in parts), "weight")


def _read_codes(parts: Parts, inputs: int) -> tuple[Tensor, CodeType]:
    stored = parts.read(role := _codes_role(parts)).flatten(1)
    if stored.dtype == torch.float8_e4m3fn:
        return stored.view(torch.uint8), FP8
    if stored.dtype == torch.int8:
        return stored.view(torch.uint8) ^ 0x80, INT8
    if stored.dtype == torch.uint8 and 4 in parts.scheme.bits:
        return unpack_bits(stored, 4, inputs), FP4
    if stored.dtype == torch.int32:
        for bits in map(int, parts.scheme.bits):
            if words_for(inputs, bits) == stored.shape[1]:
                return unpack_bits(stored, bits, inputs), integer_type(bits)
    raise parts.mismatch(role)


def _read_scales(parts: Parts) -> Tensor:
    scales = parts.read("scale")
    if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
        scales = scales.view(torch.float8_e8m0fnu).to(torch.bfloat16)  # they have the same exponents
    if not scales.is_floating_point() or scales.ndim > 2 or not scales.numel():
        raise parts.mismatch("scale")
    return scales if scales.ndim == 2 else scales.reshape(-1, 1)


def _read_zero_points(parts: Parts, code_type: CodeType, grid: Tensor) -> Tensor:
    """In int8, and the shape of `grid`."""
    stored, bits = parts.read("zero_point"), code_type.bits
    if stored.dtype == torch.int32 and stored.shape == (words_for(len(grid), bits), grid.shape[1]):
        return centered(unpack_bits(stored.T, bits, len(grid)).T, bits)
    if stored.dtype == torch.int8 and stored.numel() == grid.numel():
        return stored.reshape(grid.shape)
    if stored.float().any():  # some writers save zeros for a symmetric format, in any type
        raise parts.mismatch("zero_point")
    return torch.zeros(grid.shape, dtype=torch.int8)
