"""Linear layers for a few rows, where reading the weights is the whole cost. They are widened as they load.

    x       [M, K]
    matrix  [N, K], or [2, N, K] if gated: the gate projection, then the up projection
    bias    one for each row of the matrix, or None
    out     [M, N]

One row is a GEMV with the RMSNorm before it fused in, and more rows use the tensor cores. Both apply the
activation or add to the residual stream as they store.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longreach_engine.kernels.gpu.activation import ActivationConstants, activate, activation_constants
from longreach_engine.kernels.gpu.dependent_launch import wait_for_inputs
from longreach_engine.kernels.gpu.device_matrix import DeviceMatrix, load_columns, load_tile, widen_tile
from longreach_engine.kernels.interface import Activation, NormWeights

ROW_TILES = (16, 32, 64)  # each is a variant of the kernel
MAX_ROWS = ROW_TILES[-1]  # with more, arithmetic is the limit
_GEMV_ROW_BYTES = 2048  # 16 for each thread of four warps


class _Layer(NamedTuple):
    """A linear layer as the kernels take it."""

    outputs: tl.constexpr  # N
    parts: tl.constexpr  # 2 if gated, else 1
    matrix: DeviceMatrix
    bias: Tensor | None


class _Tile(NamedTuple):
    weight_rows: int
    inputs: int
    num_warps: int
    num_stages: int = 1


@triton.jit
def _weight_rows(layer: _Layer, TILE_N: tl.constexpr) -> tl.tensor:
    """This program's rows. Each gate's row is followed by its up projection's. The last output repeats."""
    rows = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)
    return tl.minimum(rows // layer.parts, layer.outputs - 1) + rows % layer.parts * layer.outputs


@triton.jit
def _store_outputs(
    total: tl.tensor, rows: tl.tensor, m: tl.tensor, layer: _Layer, activation: ActivationConstants,
    out: tl.tensor, ADD: tl.constexpr,
) -> None:  # fmt: skip
    """`total` is [tokens, weight rows]."""
    TILE_M: tl.constexpr = total.shape[0]
    COLUMNS: tl.constexpr = total.shape[1] // layer.parts
    if layer.matrix.channel_scales is not None:
        total *= tl.load(layer.matrix.channel_scales + rows)[None, :]
    if layer.bias is not None:
        total += tl.load(layer.bias + rows)[None, :]
    if layer.parts == 2:
        gate, up = tl.split(tl.reshape(total, (TILE_M, COLUMNS, 2)))
        result = activate(gate, up, activation)
    elif activation is not None:
        result = activate(total, None, activation)
    else:
        result = total
    tokens = tl.arange(0, TILE_M)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    target, mask = out + tokens * layer.outputs + columns, (tokens < m) & (columns < layer.outputs)
    if ADD:
        result += tl.load(target, mask, 0.0)
        tl.debug_barrier()  # several threads may hold one element, and all must read it before any writes it
    tl.store(target, result, mask)


@triton.jit
def _gemv(
    x: tl.tensor, norm_weight: tl.tensor, layer: _Layer, activation: ActivationConstants, out: tl.tensor,
    EPSILON: tl.constexpr, ADD: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    K: tl.constexpr = layer.matrix.inputs
    rows = _weight_rows(layer, TILE_N)
    next_tile = load_tile(layer.matrix, rows, 0, TILE_K)
    wait_for_inputs()
    products, squares = tl.zeros((TILE_N, TILE_K), tl.float32), tl.zeros((1, TILE_K), tl.float32)
    for first in tl.static_range(0, K, TILE_K):
        tile = next_tile
        if first + TILE_K < K:
            next_tile = load_tile(layer.matrix, rows, first + TILE_K, TILE_K)
        inputs = load_columns(x, first, K, TILE_K).to(tl.float32)
        if norm_weight is not None:
            squares += inputs * inputs
            inputs *= load_columns(norm_weight, first, K, TILE_K)
        products += widen_tile(tile, layer.matrix, rows, first, tl.float32) * inputs
    total = tl.sum(products, 1)[None, :]
    if norm_weight is not None:
        total *= tl.rsqrt(tl.sum(squares) / K + EPSILON)
    _store_outputs(total, rows, 1, layer, activation, out, ADD)


@triton.jit(do_not_specialize=["m"])
def _skinny_gemm(
    x: tl.tensor, m: tl.tensor, layer: _Layer, activation: ActivationConstants, out: tl.tensor,
    ADD: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    """It computes matrix @ x.T, since the tensor cores' left operand is the one that must be tall."""
    K: tl.constexpr = layer.matrix.inputs
    rows, tokens = _weight_rows(layer, TILE_N), tl.arange(0, TILE_M)[:, None]
    wait_for_inputs()
    total = tl.zeros((TILE_N, TILE_M), tl.float32)
    for first in range(0, K, TILE_K):
        k = first + tl.arange(0, TILE_K)[None, :]
        inputs = tl.load(x + tokens * K + k, (tokens < m) & (k < K), 0.0)
        tile = load_tile(layer.matrix, rows, first, TILE_K)
        weights = widen_tile(tile, layer.matrix, rows, first, x.dtype.element_ty)
        total = tl.dot(weights, tl.trans(inputs), total, input_precision="ieee")
    _store_outputs(tl.trans(total), rows, m, layer, activation, out, ADD)


class SkinnyGEMM:
    """With a residual, `gemv` and `gemm` add their result to it in place."""

    def __init__(
        self, matrix: DeviceMatrix, bias: Tensor | None, activation: Activation | None, gated: bool, pdl: bool
    ) -> None:
        self._weight_rows, parts = len(matrix.data), 2 if gated else 1
        self._outputs = self._weight_rows // parts
        self._layer = _Layer(tl.constexpr(self._outputs), tl.constexpr(parts), matrix, bias)
        self._pdl = pdl
        self._activation = activation and activation_constants(activation)

    def gemv(self, x: Tensor, norm: NormWeights | None, residual: Tensor | None) -> Tensor:
        out, tile = self._out(x, residual), _gemv_tile(self._layer.matrix)
        _gemv[(triton.cdiv(self._weight_rows, tile.weight_rows),)](
            x, norm and norm.weight, self._layer, self._activation, out, norm and norm.epsilon,
            residual is not None, tile.weight_rows, tile.inputs,
            num_warps=tile.num_warps, launch_pdl=self._pdl,
        )  # fmt: skip
        return out

    def gemm(self, x: Tensor, residual: Tensor | None) -> Tensor:
        tile_m = next(size for size in ROW_TILES if size >= len(x))
        out, tile = self._out(x, residual), _gemm_tile(tile_m, x.itemsize)
        _skinny_gemm[(triton.cdiv(self._weight_rows, tile.weight_rows),)](
            x, len(x), self._layer, self._activation, out, residual is not None,
            tile_m, tile.weight_rows, tile.inputs,
            num_warps=tile.num_warps, num_stages=tile.num_stages, launch_pdl=self._pdl,
        )  # fmt: skip
        return out

    def _out(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return x.new_empty(len(x), self._outputs) if residual is None else residual


def _gemv_tile(matrix: DeviceMatrix) -> _Tile:
    """A few rows, so that thousands of programs have loads in flight. The interpreter runs them in turn."""
    weight_rows = 32 if triton.knobs.runtime.interpret else 4
    inputs = min(triton.next_power_of_2(matrix.inputs.value), _GEMV_ROW_BYTES // matrix.data.itemsize)
    return _Tile(weight_rows, inputs, num_warps=4)


def _gemm_tile(tile_m: int, dtype_size: int) -> _Tile:
    """Small enough that a layer with few outputs occupies every SM, and fits Ampere's shared memory."""
    row_bytes = 512 if tile_m == ROW_TILES[0] else 256
    return _Tile(32, row_bytes // dtype_size, num_warps=4, num_stages=4)
