"""Weight-only quantized GEMM (W8A16) for small batches. Weights are dequantized as they are loaded.

x             [M, K]
weight        [N, K] in int8 or FP8
scales, bias  [N]
out           [M, N]
"""

import triton
import triton.language as tl
from torch import Tensor

MAX_ROWS = 64  # with more, arithmetic is the limit, and `w8a8.py` is faster
_TILE_M, _TILE_N = 16, 32  # small, so that a layer with few outputs still occupies every SM
_TILE_K_BYTES = 512


@triton.jit
def gemm_tile(
    x_rows: tl.tensor, weight: tl.tensor, scales: tl.tensor, weight_rows: tl.tensor, weight_mask: tl.tensor,
    K: tl.constexpr, TILE_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One tile of x @ weight.T, in float32. `x_rows` are pointers, and `weight_rows` are indices."""
    total = tl.zeros((x_rows.shape[0], weight_rows.shape[0]), tl.float32)
    columns = weight + (weight_rows.to(tl.int64) * K)[None, :]
    for first in range(0, K, TILE_K):
        k = first + tl.arange(0, TILE_K)
        x_tile = tl.load(x_rows[:, None] + k[None, :], k[None, :] < K, 0.0)
        weight_tile = tl.load(columns + k[:, None], (k[:, None] < K) & weight_mask[None, :], 0.0)
        total = tl.dot(x_tile, weight_tile.to(x_tile.dtype), total, input_precision="ieee")
    if scales is not None:
        total *= tl.load(scales + weight_rows, weight_mask, 0.0)[None, :]
    return total


@triton.jit(do_not_specialize=["m"])
def _quantized_gemm(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, bias: tl.tensor, out: tl.tensor, m: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)
    columns = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    column_mask = columns < N
    x_rows = x + tl.minimum(rows, m - 1) * K  # rows past the end repeat the last, and are not stored
    total = gemm_tile(x_rows, weight, scales, columns, column_mask, K, TILE_K)
    if bias is not None:
        total += tl.load(bias + columns, column_mask, 0.0)[None, :]
    tl.store(out + rows[:, None] * N + columns[None, :], total, (rows[:, None] < m) & column_mask[None, :])


def quantized_gemm(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    m, (n, k) = len(x), weight.shape
    out = x.new_empty(m, n)
    _quantized_gemm[triton.cdiv(m, _TILE_M), triton.cdiv(n, _TILE_N)](
        x, weight, scales, bias, out, m, n, k, _TILE_M, _TILE_N, _TILE_K_BYTES // x.itemsize, num_stages=4
    )
    return out
