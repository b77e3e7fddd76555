"""The decoder, written once over the kernel interface."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

import torch

from longreach_engine.kernels.interface import Dense, Kernels, Norm, Rows, Step, Vocabulary
from longreach_engine.model.description import Description
from longreach_engine.model.weights import Weights


@dataclass(frozen=True)
class Layer(Generic[Rows]):
    qkv: Callable[[Rows], Rows]
    add_attention: Callable[[Rows, Rows], Rows]
    gate_up: Callable[[Rows], Rows]
    add_mlp: Callable[[Rows, Rows], Rows]


@dataclass(frozen=True)
class Decoder(Generic[Rows]):
    vocabulary: Vocabulary[Rows]
    layers: list[Layer[Rows]]

    def forward(self, step: Step[Rows]) -> torch.Tensor:
        """Write the KV of the step's tokens, and return logits of shape [wanted rows, vocabulary]."""
        hidden, attend = self.vocabulary.embed(step.tokens), step.attend
        for index, layer in enumerate(self.layers):
            queries = step.store(index, layer.qkv(hidden))
            if layer is self.layers[-1]:  # all KV is written, so only rows that need logits go on
                hidden, queries, attend = step.wanted(hidden), step.wanted(queries), step.attend_wanted
            hidden = layer.add_attention(attend(index, queries), hidden)
            hidden = layer.add_mlp(layer.gate_up(hidden), hidden)
        return self.vocabulary.logits(hidden)


def load_decoder(model: Description, weights: Weights, kernels: Kernels[Rows]) -> Decoder[Rows]:
    shape = model.shape
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size

    def dense(name: str, outputs: int, inputs: int) -> Dense:
        biased = model.attention_bias if ".self_attn." in name else model.mlp_bias
        bias = weights.take(f"{name}.bias", outputs) if biased else None
        return Dense(weights.take(f"{name}.weight", outputs, inputs), bias)

    def norm(name: str) -> Norm:
        return Norm(weights.take(f"{name}.weight", shape.hidden), model.norm_epsilon)

    def layer(name: str) -> Layer[Rows]:
        widths = {"q": queries, "k": keys, "v": keys}
        qkv = [dense(f"{name}.self_attn.{part}_proj", width, shape.hidden) for part, width in widths.items()]
        gate, up = (dense(f"{name}.mlp.{part}_proj", shape.mlp, shape.hidden) for part in ("gate", "up"))
        return Layer(
            kernels.projection(Dense.stack(qkv), norm(f"{name}.input_layernorm")),
            kernels.residual_projection(dense(f"{name}.self_attn.o_proj", shape.hidden, queries)),
            kernels.gated_projection(gate, up, norm(f"{name}.post_attention_layernorm")),
            kernels.residual_projection(dense(f"{name}.mlp.down_proj", shape.hidden, shape.mlp)),
        )

    def vocabulary() -> Vocabulary[Rows]:
        embedding, head = weights.take("model.embed_tokens.weight", shape.vocabulary, shape.hidden), None
        if not shape.tied or "lm_head.weight" in weights:
            head = weights.take("lm_head.weight", shape.vocabulary, shape.hidden)
            head = None if torch.equal(head, embedding) else head
        return kernels.vocabulary(embedding, head, norm("model.norm"))

    decoder = Decoder(vocabulary(), [layer(f"model.layers.{index}") for index in range(shape.layers)])
    weights.check_all_taken()
    return decoder
