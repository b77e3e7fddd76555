"""A weight matrix on the GPU, in floats or quantized, and how a kernel reads a tile of it.

data            [N, K] floats, int8, FP8 or codes; or [N, K / 2] if codes take 4 bits, the low ones first
channel_scales  [N] if each row has just one scale. A GEMM applies it to its result.
scales, offsets [N, groups] otherwise, each with any coarser level, as `GroupValues` has them
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach_engine.kernels.quantized_weight import FP4, FP8, INT8, CodeType, Matrix, QuantizedWeight

_FP8 = torch.float8_e4m3fn
_NONE = tl.constexpr(0)
_WIDEN_TILE = 1024


class DeviceMatrix(NamedTuple):
    """It is a kernel's argument. Triton 3.6 loses the constants of a tuple that is nested any deeper."""

    inputs: tl.constexpr  # K
    data: Tensor
    per_element: tl.constexpr = tl.constexpr(1)  # weights in each element of `data`
    coding: tl.constexpr = tl.constexpr("plain")  # or "integer", "fp4" or "table"
    zero_point: tl.constexpr = _NONE
    table: Tensor | None = None
    channel_scales: Tensor | None = None
    min_group: tl.constexpr = _NONE  # a power of two that divides the size of every level's groups
    scales: Tensor | None = None
    scales_group: tl.constexpr = _NONE
    coarse_scales: Tensor | None = None
    coarse_scales_group: tl.constexpr = _NONE
    offsets: Tensor | None = None
    offsets_group: tl.constexpr = _NONE
    coarse_offsets: Tensor | None = None
    coarse_offsets_group: tl.constexpr = _NONE


def place_matrix(matrix: Matrix, dtype: torch.dtype, device: torch.device) -> DeviceMatrix:
    """A copy that shares no memory with a checkpoint's file."""
    inputs = matrix.shape[1]
    if isinstance(matrix, Tensor):
        data = matrix.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        return DeviceMatrix(tl.constexpr(inputs), data)
    matrix = matrix.copy_to(device)
    data, code_type, (coding, zero_point) = matrix.codes, matrix.code_type, _coding(matrix.code_type, device)
    if coding == "plain":
        data = (data ^ 0x80).view(torch.int8) if code_type == INT8 else data.view(_FP8)
    elif code_type.bits <= 4 and inputs % 2 == 0:
        data = data[:, 0::2] | data[:, 1::2] << 4
    table = torch.tensor(code_type.table, dtype=torch.float32).to(device) if coding == "table" else None
    constants = map(tl.constexpr, (inputs // data.shape[1], coding, zero_point))
    placed = DeviceMatrix(tl.constexpr(inputs), data, *constants)._replace(table=table)
    if matrix.is_by_channel:
        return placed._replace(channel_scales=matrix.scales.values()[:, 0].contiguous())
    return placed._replace(**_group_fields(matrix))


def _group_fields(matrix: QuantizedWeight) -> dict[str, Any]:
    fields, common_size = {}, 0
    for name, values in (("scales", matrix.scales), ("offsets", matrix.offsets)):
        for field, level in zip((name, f"coarse_{name}"), values.levels if values else (), strict=False):
            size = matrix.shape[1] // level.shape[1]
            fields[field] = level.half() if level.dtype == _FP8 else level  # GPUs before Ada cannot load FP8
            fields[f"{field}_group"], common_size = tl.constexpr(size), math.gcd(common_size, size)
    return fields | {"min_group": tl.constexpr(common_size & -common_size)}


def _coding(code_type: CodeType, device: torch.device) -> tuple[str, int]:
    """The quickest way to decode it, and the zero point if its values are consecutive integers."""
    loads_fp8 = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)
    if code_type == INT8 or (code_type == FP8 and loads_fp8):
        return "plain", 0
    if all(value == code_type.table[0] + code for code, value in enumerate(code_type.table)):
        return "integer", -int(code_type.table[0])
    return "fp4" if code_type == FP4 else "table", 0


@triton.jit
def load_columns(source: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """A tile of rows that are WIDTH long, with zeros past their end. `source` is [rows, 1]."""
    columns = first + tl.arange(0, TILE)[None, :]
    return tl.load(source + columns) if WIDTH % TILE == 0 else tl.load(source + columns, columns < WIDTH, 0.0)


@triton.jit
def load_tile(matrix: DeviceMatrix, rows: tl.tensor, first: tl.tensor, TILE_K: tl.constexpr) -> tl.tensor:
    """The stored form of TILE_K inputs from `first`, for `widen_tile`."""
    WIDTH: tl.constexpr = matrix.inputs // matrix.per_element
    source = matrix.data + rows.to(tl.int64)[:, None] * WIDTH
    return load_columns(source, first // matrix.per_element, WIDTH, TILE_K // matrix.per_element)


@triton.jit
def _integer_to_float(integers: tl.tensor, ZERO_POINT: tl.constexpr) -> tl.tensor:
    """The GPU's own conversion is slow, so they are added to the bits of 1.5 * 2**23."""
    return (integers.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - (12582912.0 + ZERO_POINT)


@triton.jit
def _decode(tile: tl.tensor, matrix: DeviceMatrix) -> tl.tensor:
    """What the codes stand for, in float32."""
    if matrix.per_element == 2:
        tile = tl.interleave(tile.to(tl.int32) & 15, tile.to(tl.int32) >> 4)
    if matrix.coding == "integer" or tile.dtype == tl.int8:
        return _integer_to_float(tile, matrix.zero_point)
    elif matrix.coding == "fp4":  # its bits go to their places in a float16, whose exponent has more bias
        bits = (tile.to(tl.uint16) & 7) << 9 | (tile.to(tl.uint16) & 8) << 12
        return bits.to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14
    elif matrix.coding == "table":
        return tl.load(matrix.table + tile.to(tl.int32))
    else:
        return tile.to(tl.float32)


@triton.jit
def _group_values(
    fine: tl.tensor, FINE_GROUP: tl.constexpr, coarse: tl.tensor, COARSE_GROUP: tl.constexpr, rows: tl.tensor,
    starts: tl.tensor, K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, groups, 1], for the groups that begin at the inputs `starts`."""
    rows, starts = rows.to(tl.int64)[:, None], starts[None, :]
    result = tl.load(fine + rows * (K // FINE_GROUP) + starts // FINE_GROUP).to(tl.float32)
    if coarse is not None:
        result *= tl.load(coarse + rows * (K // COARSE_GROUP) + starts // COARSE_GROUP).to(tl.float32)
    return result[:, :, None]


@triton.jit
def widen_tile(
    tile: tl.tensor, matrix: DeviceMatrix, rows: tl.tensor, first: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """[rows, TILE_K], without `channel_scales`. Past the last input it is finite, but need not be zero."""
    if matrix.min_group > 0:
        weights = _decode(tile, matrix)
        K: tl.constexpr = matrix.inputs
        TILE_N: tl.constexpr = weights.shape[0]
        TILE_K: tl.constexpr = weights.shape[1]
        GROUP: tl.constexpr = min(matrix.min_group, TILE_K)
        starts = first + tl.arange(0, TILE_K // GROUP) * GROUP
        groups = tl.reshape(weights, (TILE_N, TILE_K // GROUP, GROUP))
        if K % TILE_K != 0:
            starts = tl.minimum(starts, K - 1)
        groups *= _group_values(
            matrix.scales, matrix.scales_group, matrix.coarse_scales, matrix.coarse_scales_group, rows,
            starts, K,
        )  # fmt: skip
        if matrix.offsets is not None:
            groups += _group_values(
                matrix.offsets, matrix.offsets_group, matrix.coarse_offsets, matrix.coarse_offsets_group,
                rows, starts, K,
            )  # fmt: skip
        return tl.reshape(groups, (TILE_N, TILE_K)).to(dtype)
    elif tile.dtype == dtype or (tile.dtype == tl.int8 and dtype != tl.float32):
        return tile.to(dtype)
    else:
        return _decode(tile, matrix).to(dtype)


@triton.jit(do_not_specialize_on_alignment=["row_ids"])
def _widen_rows(matrix: DeviceMatrix, row_ids: tl.tensor, out: tl.tensor, TILE_K: tl.constexpr) -> None:
    index, first = tl.program_id(0) + tl.arange(0, 1), tl.program_id(1) * TILE_K
    row, columns = tl.load(row_ids + index), first + tl.arange(0, TILE_K)[None, :]
    weights = widen_tile(load_tile(matrix, row, first, TILE_K), matrix, row, first, tl.float32)
    if matrix.channel_scales is not None:
        weights *= tl.load(matrix.channel_scales + row)[:, None]
    tl.store(out + index.to(tl.int64)[:, None] * matrix.inputs + columns, weights, columns < matrix.inputs)


def widen_rows(matrix: DeviceMatrix, dtype: torch.dtype, row_ids: Tensor) -> Tensor:
    """Those rows' weights. `row_ids` are int32."""
    if matrix.data.dtype == dtype:
        return matrix.data[row_ids]
    inputs = matrix.inputs.value
    out = matrix.data.new_empty(len(row_ids), inputs, dtype=dtype)
    _widen_rows[len(out), triton.cdiv(inputs, _WIDEN_TILE)](matrix, row_ids.contiguous(), out, _WIDEN_TILE)
    return out
