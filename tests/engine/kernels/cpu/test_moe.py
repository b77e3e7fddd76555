"""The fused Numba kernel for mixtures of experts against the reference backend in float32."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest
import torch

from longreach_engine.config import ModelShape
from longreach_engine.kernels.cpu.backend import NumbaKernels
from longreach_engine.kernels.interface import (
    Activation,
    ClampedSwiGLU,
    MLPWeights,
    NormWeights,
    RouterWeights,
)
from longreach_engine.kernels.reference import ReferenceKernels
from longreach_engine.moe_config import MoEConfig
from support.kernels import dense
from support.quantized_formats import random_weight

pytestmark = pytest.mark.slow

SHAPE = ModelShape(1, 64, 64, 2, 2, 32, 100, True)


@dataclass(frozen=True)
class Layer:
    hidden_size: int
    moe: MoEConfig
    activation: Activation
    gated: bool = True
    biased: bool = False
    router_norm: bool = False
    weight_format: str | None = None


def experts(count, top_k, size, renormalize=True, **options):
    return MoEConfig(count, top_k, size, frozenset([0]), renormalize, **options)


# The sizes end inside a panel, and 1,104 gives a thread several jobs in the down projection.
LAYERS = {
    "qwen3.5": Layer(80, experts(256, 8, 48, shared_size=48, shared_gate=True), "silu"),
    "qwen3": Layer(1104, experts(3, 3, 16, renormalize=False), "silu"),
    "gpt-oss": Layer(208, experts(32, 4, 208), ClampedSwiGLU(1.702, 1.5), biased=True),
    "nemotron": Layer(64, experts(19, 6, 80, scoring="sigmoid", shared_size=160), "relu2", gated=False),
    "gemma4": Layer(96, experts(7, 1, 32), "gelu", router_norm=True),
}
LAYERS |= {
    f"{name}-{weight_format}": replace(LAYERS[name], weight_format=weight_format)
    for name, weight_format in (
        ("qwen3", "int8"),
        ("gpt-oss", "NVFP4"),
        ("nemotron", "fp8"),
        ("gemma4", "Q4_0"),
    )
}


@cache
def weights_of(layer):
    """The arguments of `Kernels.moe`, but for a list of the experts."""
    torch.manual_seed(0)
    moe, hidden_size, size = layer.moe, layer.hidden_size, layer.moe.intermediate_size

    def projection(outputs, inputs):
        linear = dense(outputs, inputs, layer.biased)
        if layer.weight_format:
            return replace(linear, weight=random_weight(layer.weight_format, outputs, inputs))
        return linear

    def norm():
        return NormWeights((torch.rand(hidden_size) + 0.5).bfloat16().float(), 1e-9)

    def expert():
        gate = projection(size, hidden_size) if layer.gated else None
        return MLPWeights(gate, projection(size, hidden_size), projection(hidden_size, size))

    router = RouterWeights(
        dense(moe.num_experts + moe.shared_gate, hidden_size, layer.biased),
        norm() if layer.router_norm else None,
        selection_bias=torch.randn(moe.num_experts) / 4 if moe.scoring == "sigmoid" else None,
        expert_scales=torch.rand(moe.num_experts) + 1 if layer.activation in ("gelu", "relu2") else None,
    )
    return router, [expert() for _ in range(moe.total_experts)], norm(), moe, layer.activation


@cache
def build(layer, threads=None):
    """Without threads, the reference."""
    router, experts, *others = weights_of(layer)
    kernels = NumbaKernels(SHAPE, threads) if threads else ReferenceKernels(SHAPE, torch.float32)
    return kernels.moe(router, iter(experts), *others)


def random_rows(layer, rows):
    """After the norm they are exact in bfloat16, so that rounding cannot change the choice of experts."""
    return torch.randn(rows, layer.hidden_size, generator=torch.manual_seed(rows)).sign() * 4


@pytest.mark.parametrize("name", LAYERS)
def test_the_layer_matches_at_every_batch_size(name):
    layer = LAYERS[name]
    # Rounding to int8 costs about 0.6% at each of three products, and bfloat16 a quarter of that.
    tolerance = 0.005 if layer.weight_format in (None, "fp8") else 0.025
    for rows in (1, 5, 17, 211):
        x = random_rows(layer, rows)
        ours, exact = torch.from_numpy(build(layer, threads=2)(x.numpy())), build(layer)(x)
        assert ((ours - exact).norm(dim=1) <= tolerance * exact.norm(dim=1)).all()


@pytest.mark.parametrize("name", LAYERS)
def test_a_rows_bits_depend_on_neither_the_batch_nor_the_threads(name):
    layer = LAYERS[name]
    x = torch.randn(211, layer.hidden_size).numpy()
    in_parts = [build(layer, threads=1)(part) for part in np.split(x, [1, 1, 2, 9, 40])]
    np.testing.assert_array_equal(build(layer, threads=2)(x), np.concatenate(in_parts))


@pytest.mark.parametrize("name", LAYERS)
def test_a_row_that_is_not_finite_spoils_only_itself(name):
    forward, x = build(LAYERS[name], threads=2), random_rows(LAYERS[name], 20).numpy()
    expected = forward(x)
    x[3, 0], x[7, 1], expected[[3, 7]] = np.nan, np.inf, np.nan
    np.testing.assert_array_equal(forward(x), expected)
