"""Multiplying rows by the experts that they chose, with no word to the host, so that a graph can hold it.

A *pick* is one of a token's choices, numbered token by token. Sorted by expert, the picks are cut into
tiles that each belong to one expert. Weights are [expert][output][input].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach_engine.kernels.gpu.quantized import multiply_tile
from longreach_engine.kernels.interface import LinearWeights

_COLUMNS = 64


@triton.jit
def _multiply_picks(
    x: tl.tensor, weights: tl.tensor, scales: tl.tensor, order: tl.tensor, edges: tl.tensor, out: tl.tensor,
    PICKS_PER_ROW: tl.constexpr, EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    tile, experts = tl.program_id(0), tl.arange(0, EXPERT_BLOCK)
    starts = tl.load(edges + experts, experts < EXPERTS, 0)
    stops = tl.load(edges + experts + 1, experts < EXPERTS, 0)
    tiles = (stops - starts + ROWS - 1) // ROWS
    ends = tl.cumsum(tiles, 0)
    expert = tl.sum((ends <= tile).to(tl.int64))
    if expert >= EXPERTS:
        return
    places = tl.sum(tl.where(experts == expert, starts + (tile - ends + tiles) * ROWS, 0)) + tl.arange(
        0, ROWS
    )
    real = places < tl.load(edges + expert + 1)
    picks, columns = tl.load(order + places, real, 0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    left, outputs = x + picks // PICKS_PER_ROW * INPUTS, expert * OUTPUTS + columns
    total = multiply_tile(left, weights, scales, outputs, columns < OUTPUTS, INPUTS, DEPTH)
    tl.store(
        out + picks[:, None] * OUTPUTS + columns[None, :], total, real[:, None] & (columns[None, :] < OUTPUTS)
    )


class Picks:
    def __init__(self, chosen: Tensor, experts: int) -> None:
        """chosen: [tokens, active experts]."""
        by_expert, self._order = chosen.flatten().sort()
        self._edges = torch.searchsorted(
            by_expert, torch.arange(experts + 1, device=chosen.device), out_int32=True
        )

    def multiply(self, x: Tensor, layers: LinearWeights) -> Tensor:
        """`x` has a row for each token, or for each pick. The result has one for each pick."""
        picks, experts = len(self._order), len(self._edges) - 1
        outputs, inputs = len(layers.weight) // experts, layers.weight.shape[1]
        out, rows = x.new_empty(picks, outputs), 16 if picks <= 16 * experts else 64
        if picks:
            _multiply_picks[picks // rows + min(experts, picks), triton.cdiv(outputs, _COLUMNS)](
                x, layers.weight, layers.scales, self._order, self._edges, out, picks // len(x), experts,
                triton.next_power_of_2(experts), outputs, inputs, rows, _COLUMNS, 128 // x.itemsize,
            )  # fmt: skip
        return out
