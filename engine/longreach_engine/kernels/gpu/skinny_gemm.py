"""Linear layers for a few rows, where reading the weights is the whole cost. 8-bit ones widen as they load.

    x             [M, K]
    weight        [N, K], or [2, N, K] if gated: the gate projection, then the up projection
    scales, bias  one for each row of `weight`, or None
    out           [M, N]

One row is a GEMV with the RMSNorm before it fused in, and more rows use the tensor cores. Both apply the
activation or add to the residual stream as they store.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longreach_engine.kernels.channel_scaled import ChannelScaled
from longreach_engine.kernels.gpu.activation import ActivationConstants, activate, activation_constants
from longreach_engine.kernels.gpu.dependent_launch import supports_pdl, wait_for_inputs
from longreach_engine.kernels.interface import Activation, NormWeights

ROW_TILES = (16, 32, 64)  # each is a variant of the kernel
MAX_ROWS = ROW_TILES[-1]  # with more, arithmetic is the limit


class _Layer(NamedTuple):
    """A linear layer as the kernels take it."""

    weight: Tensor
    scales: Tensor | None
    bias: Tensor | None
    outputs: tl.constexpr  # N
    inputs: tl.constexpr  # K
    parts: tl.constexpr  # 2 if gated, else 1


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
    if layer.scales is not None:
        total *= tl.load(layer.scales + rows)[None, :]
    if layer.bias is not None:
        total += tl.load(layer.bias + rows)[None, :]
    if layer.parts == 2:
        gate, up = tl.split(tl.reshape(total, (TILE_M, COLUMNS, 2)))
        result = activate(gate, up, activation)
    elif activation is not None:
        result = activate(total, None, activation)
    else:
        result = total
    tokens, columns = (
        tl.arange(0, TILE_M)[:, None],
        tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :],
    )
    target, mask = out + tokens * layer.outputs + columns, (tokens < m) & (columns < layer.outputs)
    if ADD:
        result += tl.load(target, mask, 0.0)
        tl.debug_barrier()  # several threads may hold one element, and all must read it before any writes it
    tl.store(target, result, mask)


@triton.jit
def _load_inputs(source: tl.tensor, k: tl.tensor, K: tl.constexpr, TILE_K: tl.constexpr) -> tl.tensor:
    return tl.load(source + k) if K % TILE_K == 0 else tl.load(source + k, k < K, 0.0)


@triton.jit
def _widen(weights: tl.tensor) -> tl.tensor:
    """To float32. The GPU converts int8 too slowly, so it is added to the bits of 1.5 * 2**23."""
    if weights.dtype == tl.int8:
        return (weights.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    else:
        return weights.to(tl.float32)


@triton.jit
def _gemv(
    x: tl.tensor, norm_weight: tl.tensor, layer: _Layer, activation: ActivationConstants, out: tl.tensor,
    EPSILON: tl.constexpr, ADD: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    K: tl.constexpr = layer.inputs
    rows, k = _weight_rows(layer, TILE_N), tl.arange(0, TILE_K)[None, :]
    weight = layer.weight + rows.to(tl.int64)[:, None] * K
    next_tile = _load_inputs(weight, k, K, TILE_K)
    wait_for_inputs()
    products, squares = tl.zeros((TILE_N, TILE_K), tl.float32), tl.zeros((1, TILE_K), tl.float32)
    for first in tl.static_range(0, K, TILE_K):
        tile = next_tile
        if first + TILE_K < K:
            next_tile = _load_inputs(weight, first + TILE_K + k, K, TILE_K)
        inputs = _load_inputs(x, first + k, K, TILE_K).to(tl.float32)
        if norm_weight is not None:
            squares += inputs * inputs
            inputs *= _load_inputs(norm_weight, first + k, K, TILE_K)
        products += _widen(tile) * inputs
    total = tl.sum(products, 1)[None, :]
    if norm_weight is not None:
        total *= tl.rsqrt(tl.sum(squares) / K + EPSILON)
    _store_outputs(total, rows, 1, layer, activation, out, ADD)


@triton.jit(do_not_specialize=["m"])
def _skinny_gemm(
    x: tl.tensor, m: tl.tensor, layer: _Layer, activation: ActivationConstants, out: tl.tensor,
    ADD: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    """It computes weight @ x.T, since the tensor cores' left operand is the one that must be tall."""
    K: tl.constexpr = layer.inputs
    rows, tokens, k = (
        _weight_rows(layer, TILE_N),
        tl.arange(0, TILE_M)[:, None],
        tl.arange(0, TILE_K)[None, :],
    )
    weight = layer.weight + rows.to(tl.int64)[:, None] * K
    wait_for_inputs()
    total = tl.zeros((TILE_N, TILE_M), tl.float32)
    for first in range(0, K, TILE_K):
        inputs = tl.load(x + tokens * K + first + k, (tokens < m) & (first + k < K), 0.0)
        tile = _load_inputs(weight, first + k, K, TILE_K).to(inputs.dtype)
        total = tl.dot(tile, tl.trans(inputs), total, input_precision="ieee")
    _store_outputs(tl.trans(total), rows, m, layer, activation, out, ADD)


class SkinnyGEMM:
    """With a residual, `gemv` and `gemm` add their result to it in place."""

    def __init__(self, weights: ChannelScaled, activation: Activation | None, gated: bool) -> None:
        (self._weight_rows, inputs), parts = weights.weight.shape, 2 if gated else 1
        self._outputs, self._activation = (
            self._weight_rows // parts,
            activation and activation_constants(activation),
        )
        sizes = map(tl.constexpr, (self._outputs, inputs, parts))
        self._layer = _Layer(weights.weight, weights.scales, weights.bias, *sizes)
        self.max_rows = MAX_ROWS

    def gemv(self, x: Tensor, norm: NormWeights | None, residual: Tensor | None) -> Tensor:
        out, tile = self._out(x, residual), gemv_tile(self._layer.weight)
        _gemv[(triton.cdiv(self._weight_rows, tile.weight_rows),)](
            x, norm and norm.weight, self._layer, self._activation, out, norm and norm.epsilon,
            residual is not None, tile.weight_rows, tile.inputs,
            num_warps=tile.num_warps, launch_pdl=supports_pdl(x.device),
        )  # fmt: skip
        return out

    def gemm(self, x: Tensor, residual: Tensor | None) -> Tensor:
        tile_m = next(size for size in ROW_TILES if size >= len(x))
        out, tile = self._out(x, residual), gemm_tile(self._layer.weight, tile_m, x.itemsize)
        _skinny_gemm[(triton.cdiv(self._weight_rows, tile.weight_rows),)](
            x, len(x), self._layer, self._activation, out, residual is not None, tile_m, tile.weight_rows,
            tile.inputs,
            num_warps=tile.num_warps, num_stages=tile.num_stages, launch_pdl=supports_pdl(x.device),
        )  # fmt: skip
        return out

    def _out(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return x.new_empty(len(x), self._outputs) if residual is None else residual


def gemv_tile(weight: Tensor) -> _Tile:
    return _Tile(4, min(triton.next_power_of_2(weight.shape[1]), 2048 // weight.itemsize), 4)


def gemm_tile(weight: Tensor, tile_m: int, dtype_size: int) -> _Tile:
    return _Tile(32, 512 // dtype_size // (2 if tile_m > 16 else 1), 4, 4)
