"""Turning any family's tensors into the decoder's operations."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch

from longreach_engine.config import Quantization
from longreach_engine.kernels.interface import Dense, Kernels, Mlp, Norm, Vocabulary
from longreach_engine.model.decoder import Decoder, Layer
from longreach_engine.model.description import Description
from longreach_engine.model.quantization import quantized
from longreach_engine.model.sharding import joined_mixture, joined_vocabulary, own_inputs, own_outputs
from longreach_engine.model.weights import Weights
from longreach_engine.ranks import ALONE, Group


def load_decoder(
    model: Description,
    weights: Weights,
    kernels: Kernels[Any],
    group: Group = ALONE.tensor,
    quantization: Quantization = "none",
) -> Decoder[Any]:
    """Tensors are views of their files, so a rank reads only the share that it slices from them."""
    parts = _Assembly(model, weights, kernels, group, quantization)
    decoder = Decoder(parts.vocabulary(), [parts.layer(index) for index in range(model.shape.layers)])
    weights.check_all_taken()
    return decoder


@dataclass(frozen=True)
class _Assembly:
    model: Description
    weights: Weights
    kernels: Kernels[Any]
    group: Group
    quantization: Quantization

    def vocabulary(self) -> Vocabulary[Any]:
        model, size = self.model, (self.model.shape.vocabulary, self.model.shape.hidden)
        own, norm = self.group.share(model.shape.vocabulary), self._norm("model.norm")
        embedding = scorer = self.weights.take("model.embed_tokens.weight", *size)[own]
        if not model.shape.tied or "lm_head.weight" in self.weights:
            scorer = self.weights.take("lm_head.weight", *size)[own]
        shared = self.quantization == "none" and (scorer is embedding or torch.equal(scorer, embedding))
        head = None if shared else quantized(Dense(scorer), self.quantization)
        plain = self.kernels.vocabulary(
            embedding, head, replace(norm, weight=norm.weight * model.logit_scale)
        )
        if self.group.size > 1:
            plain = joined_vocabulary(plain, model.shape.vocabulary, self.group)
        scale = model.embedding_scale
        return plain if scale == 1 else replace(plain, embed=lambda tokens: plain.embed(tokens) * scale)

    def layer(self, index: int) -> Layer[Any]:
        name, shape = f"model.layers.{index}", self.model.shape
        out = self._dense(
            f"{name}.self_attn.o_proj", shape.hidden, shape.heads * shape.head_size, self.model.attention_bias
        )
        return Layer(
            self._qkv(name),
            self._adding(self._own_inputs(out), f"{name}.post_attention_layernorm"),
            self._feed_forward(name, index),
        )

    def _qkv(self, name: str) -> Callable[[Any], Any]:
        shape, family = self.model.shape, self.model.family
        heads = {"q": shape.heads, "k": shape.kv_heads, "v": shape.kv_heads}
        biased = family.qkv_bias or self.model.attention_bias
        sizes = {part: count * shape.head_size for part, count in heads.items()}
        qkv = Dense.stack(self._side_by_side(f"{name}.self_attn", sizes, "qkv", biased))
        project = self.kernels.projection(self._paired(qkv), self._norm(f"{name}.input_layernorm"))
        if not family.head_norms:
            return project
        norms = {part: self._norm(f"{name}.self_attn.{part}_norm", shape.head_size) for part in "qk"}
        gains = torch.cat(
            [norm.weight.expand(heads[part] // self.group.size, -1) for part, norm in norms.items()]
        )
        normed = self.kernels.head_norm(replace(norms["q"], weight=gains))
        return lambda hidden: normed(project(hidden))

    def _paired(self, qkv: Dense) -> Dense:
        """Kernels turn dimension i with the one half a head on. A narrower rotary is reordered to suit."""
        shape, pairs = self.model.shape, len(self.model.rotaries[0].frequencies)
        if 2 * pairs == shape.head_size:
            return qkv
        rows = torch.arange(len(qkv.weight)).view(-1, shape.head_size)
        turned, values = rows.tensor_split([-shape.kv_heads // self.group.size])
        first, second, *still = turned.split([pairs, pairs, *[shape.head_size // 2 - pairs] * 2], dim=1)
        return qkv.select(
            torch.cat([torch.cat([first, still[0], second, still[1]], dim=1), values]).flatten()
        )

    def _feed_forward(self, name: str, index: int) -> Callable[[Any], Any]:
        shape, experts = self.model.shape, self.model.shape.experts
        norm = self._norm(
            f"{name}.{'pre_feedforward' if self.model.family.output_norms else 'post_attention'}_layernorm"
        )
        if experts and index in experts.layers:
            router = self._dense(f"{name}.mlp.gate", experts.count, shape.hidden, biased=False)
            each = (self._mlp(f"{name}.mlp.experts.{at}", experts.width) for at in range(experts.count))
            own = replace(experts, width=experts.width // self.group.size)
            build = partial(self.kernels.mixture, router, each, experts=own, activation=self.model.activation)
            return joined_mixture(build, norm, self.group) if self.group.size > 1 else build(norm)
        mlp = self._mlp(f"{name}.mlp", shape.mlp)
        gated = self.kernels.gated_projection(mlp.gate, mlp.up, norm, self.model.activation)
        add = self._adding(mlp.down, f"{name}.post_feedforward_layernorm")
        return lambda hidden: add(gated(hidden), hidden)

    def _mlp(self, name: str, width: int) -> Mlp:
        hidden, biased = self.model.shape.hidden, self.model.mlp_bias
        gate, up = self._side_by_side(name, {"gate": width, "up": width}, "gate_up", biased)
        return Mlp(gate, up, self._own_inputs(self._dense(f"{name}.down_proj", hidden, width, biased)))

    def _side_by_side(self, name: str, sizes: dict[str, int], fused_name: str, biased: bool) -> list[Dense]:
        """This rank's outputs of projections that read the hidden state, which some families store as one."""
        hidden = self.model.shape.hidden
        if self.model.family.fused:
            fused = self._dense(f"{name}.{fused_name}_proj", sum(sizes.values()), hidden, biased)
            parts = [fused.select(slice(*edges)) for edges in pairwise(accumulate(sizes.values(), initial=0))]
        else:
            parts = [self._dense(f"{name}.{part}_proj", size, hidden, biased) for part, size in sizes.items()]
        return [quantized(own_outputs(part, self.group), self.quantization) for part in parts]

    def _own_inputs(self, dense: Dense) -> Dense:
        return quantized(own_inputs(dense, self.group), self.quantization)

    def _adding(self, dense: Dense, output_norm: str) -> Callable[[Any, Any], Any]:
        normed, group = self.model.family.output_norms, self.group
        if not normed and group.size == 1:
            return self.kernels.residual_projection(dense)
        project = self.kernels.projection(dense, None)
        add = self.kernels.residual_norm(self._norm(output_norm)) if normed else operator.add
        return lambda x, residual: add(group.add_up(project(x)), residual)

    def _dense(self, name: str, outputs: int, inputs: int, biased: bool) -> Dense:
        bias = self.weights.take(f"{name}.bias", outputs) if biased else None
        return Dense(self.weights.take(f"{name}.weight", outputs, inputs), bias)

    def _norm(self, name: str, width: int | None = None) -> Norm:
        stored = self.weights.take(f"{name}.weight", width or self.model.shape.hidden)
        return Norm(stored.float() + self.model.family.gain_offset, self.model.norm_epsilon)
