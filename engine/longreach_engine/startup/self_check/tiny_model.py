"""A tiny random model that runs the same kernels as a real one, for the self-check."""

import math
import zlib
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from longreach_engine.config import FULL_ATTENTION, PAGE_SIZE, LayerKind, ModelShape
from longreach_engine.model.config import ModelConfig
from longreach_engine.model.weights import Weights

_MAX_WIDTH = 256  # of the hidden state, an MLP and an expert
_MAX_VOCABULARY = 5000  # more than one tile of the sampling kernel
_MAX_EXPERTS = 4
_MAX_WINDOW = 6 * PAGE_SIZE  # so that a short prompt lies past the window, where the position rule applies
_MAX_SLIDING_WINDOW = 100
_NORM_GAIN = 1.4  # attention scores then spread widely enough that a wrong key changes the result


def tiny_config(model: ModelConfig, shape: ModelShape) -> ModelConfig:
    """`shape` is one rank's. Its heads stay as they are, and each kind of layer is kept once."""
    moe = shape.moe
    kinds = ((shape.kind(layer), bool(moe and layer in moe.layers)) for layer in range(shape.layers))
    layers = list(dict.fromkeys(kinds))
    layers.append(layers[0])  # the last layer runs only on the rows that need logits, so it does not count
    if moe:
        # Every token takes every expert. Otherwise rounding changes the choice, which looks like a fault.
        experts = min(moe.num_experts, _MAX_EXPERTS)
        moe = replace(
            moe,
            num_experts=experts,
            top_k=experts,
            intermediate_size=min(moe.intermediate_size, _MAX_WIDTH),
            layers=frozenset(layer for layer, (_, has_experts) in enumerate(layers) if has_experts),
        )
    tiny_shape = replace(
        shape,
        layers=len(layers),
        hidden_size=min(shape.hidden_size, _MAX_WIDTH),
        intermediate_size=min(shape.intermediate_size, _MAX_WIDTH),
        vocab_size=min(shape.vocab_size, _MAX_VOCABULARY),
        kinds=tuple(_shorten(kind) for kind, _ in layers),
        moe=moe,
        custom_softmax_scale=None,  # this and the other multipliers suit only trained weights
    )
    ropes = [replace(rope, window=_MAX_WINDOW) for rope in model.rope_configs]
    return replace(model, shape=tiny_shape, rope_configs=ropes, embedding_scale=1.0, logit_scale=1.0)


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
        mean = _NORM_GAIN - self.norm_offset if name.endswith(".weight") else 0
        return (mean + noise / 5).bfloat16()

    def check_all_taken(self) -> None:
        """A tensor exists only once it is taken."""

    def digest(self) -> str:
        return "random"
