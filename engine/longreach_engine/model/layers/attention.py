"""Grouped-query self-attention with RoPE, over the paged KV cache."""

from dataclasses import dataclass, replace
from typing import Generic

import torch

from longreach_engine.kernels.interface import Activations, ForwardContext, LinearWeights, Op, ResidualOp
from longreach_engine.model.layers.output import load_output_projection
from longreach_engine.model.loader import WeightLoader


@dataclass(frozen=True)
class Attention(Generic[Activations]):
    layer: int  # selects its KV pages, RoPE config and `AttentionOptions` in the context
    qkv_proj: Op[Activations]  # with the pre-norm fused in
    qk_norm: Op[Activations] | None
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
            attended = context.attend_logits_rows(self.layer, context.logits_rows(queries))
        else:
            attended = context.attend(self.layer, queries)
        return self.o_proj(attended, hidden)


@dataclass(frozen=True)
class AttentionSpec:
    qkv_bias: bool = False  # q, k and v have a bias even though the config has no `attention_bias`
    qk_norm: bool = False  # each query and key head goes through an RMSNorm before RoPE
    fused_qkv: bool = False  # the checkpoint stores q, k and v as one tensor
    post_norm: str | None = None  # the name of a norm on the output, before the residual is added

    def load(self, loader: WeightLoader[Activations], layer: int) -> Attention[Activations]:
        config, shape, block = loader.config, loader.config.shape, f"model.layers.{layer}"
        q_size, kv_size = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        out = loader.row_parallel(f"{block}.self_attn.o_proj", q_size, config.attention_bias)
        q, k, v = loader.column_parallel(
            f"{block}.self_attn",
            {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size},
            bias=self.qkv_bias or config.attention_bias,
            fused_name="qkv_proj" if self.fused_qkv else None,
        )
        rotary_pairs = len(config.rope_configs[0].frequencies)
        q, k = (_permute_for_partial_rotary(each, shape.head_size, rotary_pairs) for each in (q, k))
        pre_norm = loader.norm(f"{block}.input_layernorm")
        return Attention(
            layer,
            qkv_proj=loader.kernels.linear(LinearWeights.stack([q, k, v]), pre_norm),
            qk_norm=_load_qk_norm(loader, f"{block}.self_attn") if self.qk_norm else None,
            o_proj=load_output_projection(loader, out, self.post_norm and f"{block}.{self.post_norm}"),
        )


def _load_qk_norm(loader: WeightLoader[Activations], module: str) -> Op[Activations]:
    shape, ranks = loader.config.shape, loader.tp_group.size
    q_norm = loader.norm(f"{module}.q_norm", shape.head_size)
    k_norm = loader.norm(f"{module}.k_norm", shape.head_size)
    by_head = torch.cat(
        [q_norm.weight.expand(shape.heads // ranks, -1), k_norm.weight.expand(shape.kv_heads // ranks, -1)]
    )
    return loader.kernels.qk_norm(replace(q_norm, weight=by_head))


def _permute_for_partial_rotary(projection: LinearWeights, head_size: int, pairs: int) -> LinearWeights:
    """Reorder each head's dimensions so that partial RoPE can run on the kernels for full RoPE.

    The kernels pair dimension i with i + head_size / 2, while a partial rotary pairs it with i + pairs.
    Queries and keys get the same order, so their dot products do not change.
    """
    if 2 * pairs == head_size:
        return projection
    unrotated = head_size // 2 - pairs
    dimensions = torch.arange(len(projection.weight)).view(-1, head_size)
    first, second, first_rest, second_rest = dimensions.split([pairs, pairs, unrotated, unrotated], dim=1)
    return projection.select(torch.cat([first, first_rest, second, second_rest], dim=1).flatten())
