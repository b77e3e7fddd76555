"""An MLP's activation, such as SwiGLU or GeGLU (vLLM's `silu_and_mul` and `gelu_tanh_and_mul`).

gate_up  [tokens, 2, width] the gate projection, then the up projection; or [tokens, width] if not gated
out      [tokens, width]
"""

import triton
import triton.language as tl
from torch import Tensor

from longreach_engine.kernels.interface import SIGMOID_TERMS, Activation, ClampedSwiGLU

_TILE_COLUMNS = 1024


@triton.jit
def _activate_and_multiply(
    gate_up: tl.tensor, out: tl.tensor, GATED: tl.constexpr, NAME: tl.constexpr, LINEAR_TERM: tl.constexpr,
    CUBIC_TERM: tl.constexpr, LIMIT: tl.constexpr, WIDTH: tl.constexpr, TILE_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    token, mask = tl.program_id(0).to(tl.int64), columns < WIDTH
    source = gate_up + token * (2 * WIDTH if GATED else WIDTH) + columns
    gate = tl.load(source, mask, 0.0).to(tl.float32)
    # These are `where`s, because a GPU's minimum and maximum would hide a NaN.
    if LIMIT is not None:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
    if NAME == "relu2":
        activated = tl.where(gate < 0, 0.0, gate * gate)
    elif NAME == "sigmoid":
        activated = tl.sigmoid(gate)
    else:
        activated = gate * tl.sigmoid(gate * (CUBIC_TERM * gate * gate + LINEAR_TERM))
    if GATED:
        up = tl.load(source + WIDTH, mask, 0.0).to(tl.float32)
        if LIMIT is not None:
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
        activated *= up
    tl.store(out + token * WIDTH + columns, activated, mask)


def activate_and_multiply(gate_up: Tensor, activation: Activation, gated: bool) -> Tensor:
    """activation(gate) * up, or the activation alone if there is one projection."""
    width = gate_up.shape[1] // 2 if gated else gate_up.shape[1]
    out = gate_up.new_empty(len(gate_up), width)
    if isinstance(activation, ClampedSwiGLU):
        name, terms, limit = "swiglu", (activation.alpha, 0.0), float(activation.limit)
    else:
        name, terms, limit = activation, SIGMOID_TERMS.get(activation, (0.0, 0.0)), None
    _activate_and_multiply[len(gate_up), triton.cdiv(width, _TILE_COLUMNS)](
        gate_up, out, gated, name, *terms, limit, width, _TILE_COLUMNS
    )
    return out
