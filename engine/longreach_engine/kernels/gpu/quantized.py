"""Multiplying a few rows by 8-bit weights, which are widened on their way to the tensor cores."""

import triton
import triton.language as tl
from torch import Tensor

MOST_ROWS = 64  # with more, cuBLAS on a widened copy is quicker
_ROWS, _COLUMNS = 16, 32  # narrow, so that a layer's few outputs still occupy every processor


@triton.jit
def multiply_tile(
    left: tl.tensor, weights: tl.tensor, scales: tl.tensor, outputs: tl.tensor, real: tl.tensor,
    INPUTS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`left` points to each row, and `outputs` are rows of `weights`, of which the `real` ones exist."""
    total = tl.zeros((left.shape[0], outputs.shape[0]), tl.float32)
    right = weights + (outputs.to(tl.int64) * INPUTS)[None, :]
    for first in range(0, INPUTS, DEPTH):
        depth = first + tl.arange(0, DEPTH)
        rows = tl.load(left[:, None] + depth[None, :], depth[None, :] < INPUTS, 0.0)
        block = tl.load(right + depth[:, None], (depth[:, None] < INPUTS) & real[None, :], 0.0)
        total = tl.dot(rows, block.to(rows.dtype), total, input_precision="ieee")
    if scales is not None:
        total *= tl.load(scales + outputs, real, 0.0)[None, :]
    return total


@triton.jit(do_not_specialize=["count"])
def _multiply_quantized(
    x: tl.tensor, weights: tl.tensor, scales: tl.tensor, bias: tl.tensor, out: tl.tensor, count: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real = columns < OUTPUTS
    total = multiply_tile(
        x + tl.minimum(rows, count - 1) * INPUTS, weights, scales, columns, real, INPUTS, DEPTH
    )
    if bias is not None:
        total += tl.load(bias + columns, real, 0.0)[None, :]
    tl.store(out + rows[:, None] * OUTPUTS + columns[None, :], total, (rows[:, None] < count) & real[None, :])


def multiply(x: Tensor, weights: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """x: [rows, inputs]; weights: [outputs, inputs]; scales, bias: [outputs]."""
    out = x.new_empty(len(x), len(weights))
    _multiply_quantized[triton.cdiv(len(x), _ROWS), triton.cdiv(len(weights), _COLUMNS)](
        x,
        weights,
        scales,
        bias,
        out,
        len(x),
        *weights.shape,
        _ROWS,
        _COLUMNS,
        512 // x.itemsize,
        num_stages=4,
    )
    return out
