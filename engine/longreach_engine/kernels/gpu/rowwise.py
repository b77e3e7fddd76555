"""The norm and the activation, each in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_GATE_BLOCK = 1024


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * WIDTH + columns, columns < WIDTH
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / WIDTH + EPSILON)
    tl.store(out + at, row * scale * tl.load(weight + columns, inside).to(tl.float32), inside)


@triton.jit
def _gate(both: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row, inside = tl.program_id(0).to(tl.int64), columns < WIDTH
    gate = tl.load(both + row * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(both + row * 2 * WIDTH + WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """x: [rows, width]."""
    out, width = torch.empty_like(x), x.shape[1]
    _rms_norm[(len(x),)](x, weight, out, epsilon, width, triton.next_power_of_2(width), num_warps=8)
    return out


def gate(both: Tensor) -> Tensor:
    """both: [rows, gate and then up]. Returns silu(gate) * up."""
    width = both.shape[1] // 2
    out = both.new_empty(len(both), width)
    _gate[len(both), triton.cdiv(width, _GATE_BLOCK)](both, out, width, _GATE_BLOCK)
    return out
