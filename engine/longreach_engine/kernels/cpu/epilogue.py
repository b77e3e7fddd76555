"""What a linear layer does with its outputs before it stores them: add a residual, or apply an activation."""

import math
from typing import NamedTuple

from longreach_engine.kernels.cpu.compiler import routine
from longreach_engine.kernels.cpu.vectors import Vector, exp2, maximum, splat
from longreach_engine.kernels.interface import SIGMOID_TERMS, Activation, ClampedSwiGLU

# The kinds are plain integers because Numba dispatches slowly on an enum.
IDENTITY, ADD, _RELU2, _SIGMOID, _SWISH, _CLAMPED_SWISH = range(6)

# sigmoid(y) = 1 / (1 + 2**(-y * log2(e))), and that factor is folded into the terms.
_TO_BASE_2 = -math.log2(math.e)


class Epilogue(NamedTuple):
    kind: int
    gated: bool = False  # whether the activation is multiplied by an up projection
    linear_term: float = 0.0  # these two are as in `SIGMOID_TERMS`
    cubic_term: float = 0.0
    limit: float = 0.0


STORE, ADD_RESIDUAL = Epilogue(IDENTITY), Epilogue(ADD)


def activation_epilogue(activation: Activation, gated: bool) -> Epilogue:
    if isinstance(activation, ClampedSwiGLU):
        return Epilogue(_CLAMPED_SWISH, gated, _TO_BASE_2 * activation.alpha, limit=float(activation.limit))
    if activation == "relu2":
        return Epilogue(_RELU2, gated)
    if activation == "sigmoid":
        return Epilogue(_SIGMOID, gated, _TO_BASE_2)
    linear_term, cubic_term = SIGMOID_TERMS[activation]
    return Epilogue(_SWISH, gated, _TO_BASE_2 * linear_term, _TO_BASE_2 * cubic_term)


@routine
def _at_most(x: Vector, limit: float) -> Vector:
    return maximum(splat(-limit), x * -1.0) * -1.0


@routine
def activate(epilogue: Epilogue, gate: Vector, up: Vector) -> Vector:
    """activation(gate) * up. A NaN stays one, since `maximum` then returns its second operand."""
    if epilogue.kind == _RELU2:
        positive = maximum(splat(0.0), gate)
        return positive * positive * up
    if epilogue.kind == _CLAMPED_SWISH:
        gate = _at_most(gate, epilogue.limit)
        if epilogue.gated:
            up = _at_most(maximum(splat(-epilogue.limit), up), epilogue.limit) + 1.0
    inverse_sigmoid = exp2(gate * (gate * epilogue.cubic_term * gate + epilogue.linear_term)) + 1.0
    return (up if epilogue.kind == _SIGMOID else gate * up) / inverse_sigmoid
