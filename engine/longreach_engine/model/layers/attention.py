"""Grouped-query self-attention with RoPE, over the paged KV cache."""

from dataclasses import dataclass, replace
from typing import Generic

import torch
from torch import Tensor

from longreach_engine.config import ModelShape
from longreach_engine.kernels.interface import Activations, ForwardContext, LinearWeights, Op, ResidualOp
from longreach_engine.model.layers.interface import Mixer
from longreach_engine.model.layers.output import load_output_projection
from longreach_engine.model.loader import WeightLoader


@dataclass(frozen=True)
class Attention(Generic[Activations]):
    layer: int  # selects its KV pages, RoPE config and `AttentionOptions` in the context
    qkv_proj: Op[Activations]  # with the pre-norm fused in
    qk_norm: Op[Activations] | None
    sinks: Activations | None
    output_gate: Op[Activations] | None  # of the hidden state, with the pre-norm and a sigmoid fused in
    o_proj: ResidualOp[Activations]

    def forward(
        self, hidden: Activations, context: ForwardContext[Activations], logits_rows_only: bool
    ) -> Activations:
        qkv = self.qkv_proj(hidden)
        if self.qk_norm:
            qkv = self.qk_norm(qkv)
        queries = context.rotate_and_store(self.layer, qkv)
        if logits_rows_only:
            hidden = context.logits_rows(hidden)
            attended = context.attend_logits_rows(self.layer, context.logits_rows(queries), self.sinks)
        else:
            attended = context.attend(self.layer, queries, self.sinks)
        if self.output_gate:
            attended *= self.output_gate(hidden)
        return self.o_proj(attended, hidden)


@dataclass(frozen=True)
class SharedKVAttention(Generic[Activations]):
    """It reads an earlier layer's KV. No later layer stores any, so it is given only the logits rows."""

    layer: int
    q_proj: Op[Activations]
    q_norm: Op[Activations]
    o_proj: ResidualOp[Activations]

    def forward(
        self, hidden: Activations, context: ForwardContext[Activations], logits_rows_only: bool
    ) -> Activations:
        queries = context.rotate_and_store(self.layer, self.q_norm(self.q_proj(hidden)))
        return self.o_proj(context.attend_logits_rows(self.layer, queries), hidden)


@dataclass(frozen=True)
class AttentionSpec:
    qkv_bias: bool = False  # q, k and v have a bias even though the config has no `attention_bias`
    qk_norm: bool = False  # each query and key head goes through an RMSNorm before RoPE
    value_norm: bool = False  # so does each value head, with no weight
    fused_qkv: bool = False  # the checkpoint stores q, k and v as one tensor
    module: str = "self_attn"
    pre_norm: str = "input_layernorm"
    post_norm: str | None = None  # the name of a norm on the output, before the residual is added

    def load(self, loader: WeightLoader[Activations], layer: int) -> Mixer[Activations]:
        config, kernels, block = loader.config, loader.kernels, f"model.layers.{layer}"
        shape, module = config.shape.of_layers([layer]), f"{block}.{self.module}"
        kind = shape.kind(0)
        order = _rotary_order(shape.head_size, len(config.rope_configs[kind.rope].frequencies))

        out = loader.row_parallel(f"{module}.o_proj", shape.heads * shape.head_size, config.attention_bias)
        qkv, gate = self._load_projections(loader, module, shape)
        qkv[:2] = (_reorder_heads(each, order) for each in qkv[:2])
        pre_norm = loader.norm(f"{block}.{self.pre_norm}")
        qkv_proj = kernels.merged_linear(qkv, pre_norm)
        qk_norm = self._load_qk_norm(loader, module, shape, order) if self.qk_norm else None
        o_proj = load_output_projection(loader, out, self.post_norm and f"{block}.{self.post_norm}")
        if kind.kv_layer is not None:
            _drop_unused_kv_weights(loader, module, shape)
            return SharedKVAttention(layer, qkv_proj, qk_norm or (lambda queries: queries), o_proj)

        sinks = loader.weights.take(f"{module}.sinks", shape.heads) if config.attention_sinks else None
        return Attention(
            layer,
            qkv_proj,
            qk_norm,
            sinks=None if sinks is None else kernels.constant(sinks[loader.tp_group.shard(shape.heads)]),
            output_gate=None if gate is None else kernels.gated_linear(None, gate, pre_norm, "sigmoid"),
            o_proj=o_proj,
        )

    def _load_projections(
        self, loader: WeightLoader[Activations], module: str, shape: ModelShape
    ) -> tuple[list[LinearWeights], LinearWeights | None]:
        """q, then k and v if the layer has its own KV; and any output gate. `shape` is this layer's."""
        kind = shape.kind(0)
        q_size, kv_size = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        sizes = {"q_proj": 2 * q_size if shape.attention_gate else q_size}
        if kind.kv_layer is None:
            sizes |= {"k_proj": kv_size} if kind.keys_as_values else {"k_proj": kv_size, "v_proj": kv_size}
        bias = self.qkv_bias or loader.config.attention_bias
        fused_name = "qkv_proj" if self.fused_qkv else None
        q, *kv = loader.column_parallel(module, sizes, bias, fused_name, shape.head_size)
        if kind.keys_as_values:  # they still differ in their norms and in RoPE
            kv *= 2
        if not shape.attention_gate:
            return [q, *kv], None
        # `q_proj` has each head's query, and then its gate.
        queries, gates = torch.arange(len(q.weight)).view(-1, 2, shape.head_size).unbind(1)
        return [q.select(queries.flatten()), *kv], q.select(gates.flatten())

    def _load_qk_norm(
        self, loader: WeightLoader[Activations], module: str, shape: ModelShape, order: Tensor | None
    ) -> Op[Activations]:
        heads, kv_heads = (max(count // loader.tp_group.size, 1) for count in (shape.heads, shape.kv_heads))
        q_norm = loader.norm(f"{module}.q_norm", shape.head_size)
        by_head = [q_norm.weight.expand(heads, -1)]
        if shape.kind(0).kv_layer is None:
            by_head.append(loader.norm(f"{module}.k_norm", shape.head_size).weight.expand(kv_heads, -1))
            if self.value_norm:
                by_head.append(q_norm.weight.new_ones(kv_heads, shape.head_size))
        weight = torch.cat(by_head)
        return loader.kernels.qk_norm(replace(q_norm, weight=weight if order is None else weight[:, order]))


def _drop_unused_kv_weights(loader: WeightLoader[Activations], module: str, shape: ModelShape) -> None:
    """Published checkpoints have these even in the layers that share KV, where transformers ignores them."""
    kv_size = shape.kv_heads * shape.head_size
    unused: dict[str, tuple[int, ...]] = {"k_norm.weight": (shape.head_size,)}
    for projection in ("k_proj", "v_proj"):
        unused |= {f"{projection}.weight": (kv_size, shape.hidden_size), f"{projection}.bias": (kv_size,)}
    for name, size in unused.items():
        if f"{module}.{name}" in loader.weights:
            loader.weights.take(f"{module}.{name}", *size)


def _rotary_order(head_size: int, pairs: int) -> Tensor | None:
    """An order of a head's dimensions in which partial RoPE can run on the kernels for full RoPE.

    The kernels pair dimension i with i + head_size / 2, while a partial rotary pairs it with i + pairs.
    Queries and keys get the same order, so their dot products do not change. None is the order as stored.
    """
    if 2 * pairs in (0, head_size):
        return None
    unrotated = head_size // 2 - pairs
    first, second, first_rest, second_rest = torch.arange(head_size).split(
        [pairs, pairs, unrotated, unrotated]
    )
    return torch.cat([first, first_rest, second, second_rest])


def _reorder_heads(projection: LinearWeights, order: Tensor | None) -> LinearWeights:
    if order is None:
        return projection
    return projection.select(torch.arange(len(projection.weight)).view(-1, len(order))[:, order].flatten())
