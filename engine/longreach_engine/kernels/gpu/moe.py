"""Fused MoE: a grouped GEMM over all experts. It never syncs with the host, so a CUDA graph can capture it.

An *assignment* is one of a token's top-k experts, numbered token by token. The assignments are sorted by
expert, and cut into tiles that each belong to one expert.

    x              [tokens or assignments, K]
    matrix         [experts, N, K]
    bias           [experts, N], or None
    sorted_ids     [assignments] in the order of their experts
    expert_starts  [experts + 1] where each expert's assignments begin in `sorted_ids`
    out            [assignments, N]
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach_engine.kernels.gpu.device_matrix import DeviceMatrix, load_tile, widen_tile

_SMALL_TILE_M, _LARGE_TILE_M = 16, 64
_TILE_N = 64
_TILE_K_BYTES = 128


@triton.jit
def _locate_tile(
    tile: tl.tensor, expert_starts: tl.tensor, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr,
    TILE_M: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The tile's expert, and where it begins in `sorted_ids`. A spare tile's expert is EXPERTS or more."""
    experts = tl.arange(0, PADDED_EXPERTS)
    starts = tl.load(expert_starts + experts, experts < EXPERTS, 0)
    stops = tl.load(expert_starts + experts + 1, experts < EXPERTS, 0)
    tile_counts = (stops - starts + TILE_M - 1) // TILE_M
    tile_stops = tl.cumsum(tile_counts, 0)
    expert = tl.sum((tile_stops <= tile).to(tl.int64))
    index_in_expert = tile - tile_stops + tile_counts
    return expert, tl.sum(tl.where(experts == expert, starts + index_in_expert * TILE_M, 0))


@triton.jit
def _grouped_gemm(
    x: tl.tensor, matrix: DeviceMatrix, bias: tl.tensor, sorted_ids: tl.tensor,
    expert_starts: tl.tensor, out: tl.tensor, ASSIGNMENTS_PER_ROW: tl.constexpr, EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr, N: tl.constexpr, TILE_M: tl.constexpr,
    TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    K: tl.constexpr = matrix.inputs
    expert, first = _locate_tile(tl.program_id(0), expert_starts, EXPERTS, PADDED_EXPERTS, TILE_M)
    if expert >= EXPERTS:
        return
    indices, columns = first + tl.arange(0, TILE_M), tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    row_mask = indices < tl.load(expert_starts + expert + 1)
    assignments = tl.load(sorted_ids + indices, row_mask, 0)
    x_rows = x + assignments // ASSIGNMENTS_PER_ROW * K
    weight_rows = expert * N + tl.minimum(columns, N - 1)
    total = tl.zeros((TILE_N, TILE_M), tl.float32)
    for first_input in range(0, K, TILE_K):
        k = first_input + tl.arange(0, TILE_K)[None, :]
        inputs = tl.load(x_rows[:, None] + k, k < K, 0.0)
        tile = load_tile(matrix, weight_rows, first_input, TILE_K)
        weights = widen_tile(tile, matrix, weight_rows, first_input, x.dtype.element_ty)
        total = tl.dot(weights, tl.trans(inputs), total, input_precision="ieee")
    total = tl.trans(total)
    if matrix.channel_scales is not None:
        total *= tl.load(matrix.channel_scales + weight_rows)[None, :]
    if bias is not None:
        total += tl.load(bias + weight_rows)[None, :]
    mask = row_mask[:, None] & (columns[None, :] < N)
    tl.store(out + assignments[:, None] * N + columns[None, :], total, mask)


class ExpertAssignments:
    def __init__(self, expert_ids: Tensor, num_experts: int) -> None:
        """expert_ids: [tokens, top k]."""
        sorted_experts, self._sorted_ids = expert_ids.flatten().sort()
        boundaries = torch.arange(num_experts + 1, device=expert_ids.device)
        self._expert_starts = torch.searchsorted(sorted_experts, boundaries, out_int32=True)

    def grouped_gemm(self, x: Tensor, matrix: DeviceMatrix, bias: Tensor | None) -> Tensor:
        """Multiply each assignment's row of `x` by its expert's weight."""
        assignments, num_experts = len(self._sorted_ids), len(self._expert_starts) - 1
        n = len(matrix.data) // num_experts
        out = x.new_empty(assignments, n)
        if not assignments:
            return out
        tile_m = _SMALL_TILE_M if assignments <= _SMALL_TILE_M * num_experts else _LARGE_TILE_M
        max_tiles = assignments // tile_m + min(num_experts, assignments)  # each may end in a partial tile
        _grouped_gemm[max_tiles, triton.cdiv(n, _TILE_N)](
            x, matrix, bias, self._sorted_ids, self._expert_starts, out,
            assignments // len(x), num_experts, triton.next_power_of_2(num_experts),
            n, tile_m, _TILE_N, _TILE_K_BYTES // x.itemsize,
        )  # fmt: skip
        return out
