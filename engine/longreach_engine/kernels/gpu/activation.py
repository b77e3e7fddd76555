"""An MLP's activation, such as SwiGLU or GeGLU (vLLM's `silu_and_mul` and `gelu_tanh_and_mul`).

gate_up  [tokens, 2, width] the gate projection, then the up projection; or [tokens, width] if not gated
out      [tokens, width]
"""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longreach_engine.kernels.gpu.dependent_launch import wait_for_inputs
from longreach_engine.kernels.interface import SIGMOID_TERMS, Activation, ClampedSwiGLU

_TILE_COLUMNS = 1024


class ActivationConstants(NamedTuple):
    """An activation as a kernel takes it."""

    function: tl.constexpr
    linear_term: tl.constexpr
    cubic_term: tl.constexpr
    limit: tl.constexpr  # 0 if nothing is clamped


@cache
def activation_constants(activation: Activation) -> ActivationConstants:
    if isinstance(activation, ClampedSwiGLU):
        name, terms, limit = "swiglu", (activation.alpha, 0.0), float(activation.limit)
    else:
        name, terms, limit = activation, SIGMOID_TERMS.get(activation, (0.0, 0.0)), 0.0
    return ActivationConstants(*map(tl.constexpr, (name, *terms, limit)))


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, activation: ActivationConstants) -> tl.tensor:
    """activation(gate) * up, in float32. `up` may be None."""
    LIMIT: tl.constexpr = activation.limit
    # These are `where`s, because a GPU's minimum and maximum would hide a NaN.
    if LIMIT > 0:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
    if activation.function == "relu2":
        activated = tl.where(gate < 0, 0.0, gate * gate)
    elif activation.function == "sigmoid":
        activated = tl.sigmoid(gate)
    else:
        activated = gate * tl.sigmoid(gate * (gate * gate * activation.cubic_term + activation.linear_term))
    if up is not None:
        if LIMIT > 0:
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
        activated *= up
    return activated


@triton.jit
def _activate_and_multiply(
    gate_up: tl.tensor, out: tl.tensor, activation: ActivationConstants, GATED: tl.constexpr,
    WIDTH: tl.constexpr, TILE_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    token, mask = tl.program_id(0).to(tl.int64), columns < WIDTH
    source = gate_up + token * (2 * WIDTH if GATED else WIDTH) + columns
    wait_for_inputs()
    gate = tl.load(source, mask, 0.0).to(tl.float32)
    up = tl.load(source + WIDTH, mask, 0.0).to(tl.float32) if GATED else None
    tl.store(out + token * WIDTH + columns, activate(gate, up, activation), mask)


def activate_and_multiply(gate_up: Tensor, activation: Activation, gated: bool, pdl: bool) -> Tensor:
    """activation(gate) * up, or the activation alone if there is one projection."""
    width = gate_up.shape[1] // 2 if gated else gate_up.shape[1]
    out = gate_up.new_empty(len(gate_up), width)
    _activate_and_multiply[len(gate_up), triton.cdiv(width, _TILE_COLUMNS)](
        gate_up, out, activation_constants(activation), gated, width, _TILE_COLUMNS,
        launch_pdl=pdl,
    )  # fmt: skip
    return out
