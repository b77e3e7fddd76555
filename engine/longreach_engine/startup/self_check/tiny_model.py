"""A tiny random model that runs the same kernels as a real one, for the self-check."""

import math
import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from longreach_engine.config import FULL_ATTENTION, LayerKind, ModelShape
from longreach_engine.model.config import ModelConfig
from longreach_engine.model.weights import Weights
from longreach_engine.startup.self_check.workload import WINDOW

_MAX_WIDTH = 256  # of the hidden state, an MLP and an expert
_MAX_VOCABULARY = 5000  # more than one tile of the sampling kernel
_MAX_EXPERTS = 4
_MAX_SLIDING_WINDOW = 100
_MAX_RECURRENT_KEY_HEADS = 2  # the reference kernel runs a row at a time
_NORM_GAIN = 1.4  # attention scores then spread widely enough that a wrong key changes the result
# Of the other vectors, by the end of their names. A state then lasts dozens of tokens, and a sink matters.
_MEANS = {"A_log": -4, "sinks": 5, "scale": 1, "layer_scalar": 1}


class _Layer(NamedTuple):
    kind: LayerKind
    has_mlp: bool
    has_experts: bool


def tiny_config(model: ModelConfig, shape: ModelShape) -> ModelConfig:
    """`shape` is one rank's. Its attention heads stay as they are, and each kind of layer is kept once."""
    layers, moe, recurrent = _distinct_layers(shape), shape.moe, shape.recurrent
    if moe:
        # Every token takes every expert. Otherwise rounding changes the choice, which looks like a fault.
        experts, size = min(moe.num_experts, _MAX_EXPERTS), min(moe.intermediate_size, _MAX_WIDTH)
        moe = replace(
            moe,
            num_experts=experts,
            top_k=experts,
            intermediate_size=size,
            shared_size=size if moe.shared_size else 0,
            layers=frozenset(index for index, layer in enumerate(layers) if layer.has_experts),
        )
    if recurrent:
        key_heads = min(recurrent.key_heads, _MAX_RECURRENT_KEY_HEADS)
        heads = recurrent.heads // recurrent.key_heads * key_heads
        recurrent = replace(recurrent, heads=heads, key_heads=key_heads)
    mlp_size = min(max(map(shape.mlp_size, range(shape.layers))), _MAX_WIDTH)
    tiny_shape = replace(
        shape,
        layers=len(layers),
        hidden_size=min(shape.hidden_size, _MAX_WIDTH),
        mlp_sizes=tuple(mlp_size if layer.has_mlp else 0 for layer in layers),
        vocab_size=min(shape.vocab_size, _MAX_VOCABULARY),
        kinds=tuple(_shorten(layer.kind) for layer in layers),
        moe=moe,
        recurrent=recurrent,
        query_scale=shape.query_scale and replace(shape.query_scale, period=WINDOW // 4),
        custom_softmax_scale=None,  # this and the other multipliers suit only trained weights
    )
    ropes = [replace(rope, window=WINDOW) for rope in model.rope_configs]
    return replace(
        model, shape=tiny_shape, rope_configs=ropes, embedding_scale=1.0, logit_scale=1.0, norm_epsilon=1e-6
    )


def _distinct_layers(shape: ModelShape) -> list[_Layer]:
    every = [
        _Layer(shape.kind(index), shape.mlp_size(index) > 0, bool(shape.moe and index in shape.moe.layers))
        for index in range(shape.layers)
    ]
    layers = list(dict.fromkeys(layer for layer in every if layer.kind.kv_layer is None))
    # The last layer that stores anything runs only on the rows that need logits, so it does not count.
    layers.append(next(layer for layer in layers if layer.kind.mixer != "none"))
    for layer in dict.fromkeys(every):
        if (owner := layer.kind.kv_layer) is not None:
            layers.append(layer._replace(kind=replace(layer.kind, kv_layer=layers.index(every[owner]))))
    return layers


def _shorten(kind: LayerKind) -> LayerKind:
    if kind.sliding_window == FULL_ATTENTION:
        return kind
    return replace(kind, sliding_window=min(kind.sliding_window, _MAX_SLIDING_WINDOW))


@dataclass(frozen=True)
class RandomWeights(Weights):
    """Makes each tensor when the loader asks for it. The same name always gives the same values."""

    norm_offset: float

    def __contains__(self, name: str) -> bool:
        return False  # the loader asks this only of optional tensors

    def take(self, name: str, *shape: int) -> Tensor:
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        if len(shape) > 1:
            return (noise / math.sqrt(shape[-1])).bfloat16()
        means = _MEANS | {".weight": _NORM_GAIN - self.norm_offset}
        mean = next((mean for ending, mean in means.items() if name.endswith(ending)), 0)
        return (mean + noise / 5).bfloat16()

    def check_all_taken(self) -> None:
        """A tensor exists only once it is taken."""

    def digest(self) -> str:
        return "random"
