"""A gated MLP's activation, SwiGLU or GeGLU (vLLM's `silu_and_mul` and `gelu_tanh_and_mul`).

gate_up  [tokens, 2, width] the gate projection, then the up projection
out      [tokens, width]
"""

import triton
import triton.language as tl
from torch import Tensor

from longreach_engine.kernels.interface import SIGMOID_TERMS, Activation

_TILE_COLUMNS = 1024


@triton.jit
def _activate_and_multiply(
    gate_up: tl.tensor, out: tl.tensor, LINEAR_TERM: tl.constexpr, CUBIC_TERM: tl.constexpr,
    WIDTH: tl.constexpr, TILE_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    token, mask = tl.program_id(0).to(tl.int64), columns < WIDTH
    source = gate_up + token * 2 * WIDTH + columns
    gate, up = tl.load(source, mask, 0.0).to(tl.float32), tl.load(source + WIDTH, mask, 0.0).to(tl.float32)
    activated = gate * tl.sigmoid(gate * (CUBIC_TERM * gate * gate + LINEAR_TERM))
    tl.store(out + token * WIDTH + columns, activated * up, mask)


def activate_and_multiply(gate_up: Tensor, activation: Activation) -> Tensor:
    """activation(gate) * up"""
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(len(gate_up), width)
    _activate_and_multiply[len(gate_up), triton.cdiv(width, _TILE_COLUMNS)](
        gate_up, out, *SIGMOID_TERMS[activation], width, _TILE_COLUMNS
    )
    return out
