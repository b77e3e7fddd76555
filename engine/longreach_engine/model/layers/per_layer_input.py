"""Gemma's per-layer embeddings: each block ends by gating an embedding of its own into the residual stream.

Every rank has the whole of these weights.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic

from longreach_engine.kernels.interface import (
    Activations,
    LinearWeights,
    NormWeights,
    Op,
    ResidualOp,
    TokenIds,
)
from longreach_engine.model.loader import WeightLoader
from longreach_engine.model.quantization import quantize


@dataclass(frozen=True)
class EmbeddedTokens(Generic[Activations]):
    tokens: TokenIds
    embedded: Activations  # by the model's main embedding


@dataclass(frozen=True)
class PerLayerInput(Generic[Activations]):
    lookup: Callable[[TokenIds], Activations]
    lookup_scale: float
    embedding_proj: Op[Activations]
    projected_norm_add: ResidualOp[Activations]
    gate: Op[Activations]  # with the activation fused in
    out_proj: Op[Activations]
    post_norm_add: ResidualOp[Activations]

    def forward(self, hidden: Activations, inputs: EmbeddedTokens[Activations]) -> Activations:
        looked_up = self.lookup(inputs.tokens)
        looked_up *= self.lookup_scale
        own_embedding = self.projected_norm_add(self.embedding_proj(inputs.embedded), looked_up)
        own_embedding *= self.gate(hidden)
        return self.post_norm_add(self.out_proj(own_embedding), hidden)


def load_per_layer_inputs(loader: WeightLoader[Activations]) -> Iterator[PerLayerInput[Activations]]:
    """One for each layer. The checkpoint has one table and one projection, with a slice for each."""
    config, shape, kernels = loader.config, loader.config.shape, loader.kernels
    size, hidden_size = shape.per_layer_input_size, shape.hidden_size
    tables = loader.weights.take_matrix(
        "model.embed_tokens_per_layer.weight", shape.vocab_size, shape.layers * size
    )
    projections = loader.replicated(
        "model.per_layer_model_projection", shape.layers * size, hidden_size, False
    )
    # The projection is divided by sqrt(hidden size) before its norm, which only epsilon notices. The sum of
    # the two embeddings is divided by sqrt(2).
    stored_norm = loader.norm("model.per_layer_projection_norm", size)
    norm = NormWeights(stored_norm.weight / math.sqrt(2), stored_norm.epsilon * hidden_size)

    def linear(name: str, outputs: int, inputs: int) -> LinearWeights:
        return quantize(loader.replicated(name, outputs, inputs, bias=False), loader.quantization)

    for layer in range(shape.layers):
        block, own = f"model.layers.{layer}", slice(layer * size, (layer + 1) * size)
        gate = linear(f"{block}.per_layer_input_gate", size, hidden_size)
        yield PerLayerInput(
            lookup=kernels.embedding(tables[:, own]),
            lookup_scale=math.sqrt(size / 2),
            embedding_proj=kernels.linear(quantize(projections.select(own), loader.quantization), None),
            projected_norm_add=kernels.norm_add(norm),
            gate=kernels.gated_linear(None, gate, None, config.activation),
            out_proj=kernels.linear(linear(f"{block}.per_layer_projection", hidden_size, size), None),
            post_norm_add=kernels.norm_add(loader.norm(f"{block}.post_per_layer_input_norm")),
        )
