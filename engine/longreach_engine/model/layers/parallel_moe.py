"""Gemma 4's feed-forward part: a dense MLP and a mixture of experts side by side, each between two norms."""

from dataclasses import dataclass, replace
from typing import Generic

from longreach_engine.kernels.interface import Activations, NormWeights, Op, ResidualOp, RouterWeights
from longreach_engine.model.layers.experts import load_experts
from longreach_engine.model.layers.interface import FeedForward
from longreach_engine.model.layers.mlp import MLPSpec, load_mlp_weights
from longreach_engine.model.loader import WeightLoader
from longreach_engine.moe_config import MoEConfig
from longreach_engine.system.process_groups import ProcessGroup

_PRE_NORM, _POST_NORM = "pre_feedforward_layernorm", "post_feedforward_layernorm"


@dataclass(frozen=True)
class ParallelMoE(Generic[Activations]):
    gate_up_proj: Op[Activations]
    down_proj: Op[Activations]
    mlp_norm: Op[Activations]
    fused_moe: Op[Activations]
    moe_norm_add: ResidualOp[Activations]
    post_norm_add: ResidualOp[Activations]
    tp_group: ProcessGroup

    def forward(self, hidden: Activations) -> Activations:
        dense = self.tp_group.all_reduce(self.down_proj(self.gate_up_proj(hidden)))
        sparse = self.tp_group.all_reduce(self.fused_moe(hidden))
        return self.post_norm_add(self.moe_norm_add(sparse, self.mlp_norm(dense)), hidden)


@dataclass(frozen=True)
class ParallelMoESpec:
    """The layers that the config gives no experts get Gemma's MLP alone."""

    def load(self, loader: WeightLoader[Activations], layer: int) -> FeedForward[Activations]:
        shape, moe, block = loader.config.shape, loader.config.shape.moe, f"model.layers.{layer}"
        if moe is None or layer not in moe.layers:
            return MLPSpec(pre_norm=_PRE_NORM, post_norm=_POST_NORM).load(loader, layer)
        kernels, activation = loader.kernels, loader.config.activation
        mlp_pre_norm, moe_pre_norm = (loader.norm(f"{block}.{_PRE_NORM}{end}") for end in ("", "_2"))
        mlp_norm, moe_norm, post_norm = (
            loader.norm(f"{block}.{_POST_NORM}{end}") for end in ("_1", "_2", "")
        )
        mlp = load_mlp_weights(loader, f"{block}.mlp", shape.mlp_size(layer))
        router = _load_router(loader, f"{block}.router", moe)
        experts = load_experts(loader, f"{block}.experts", moe)
        return ParallelMoE(
            gate_up_proj=kernels.gated_linear(mlp.gate, mlp.up, mlp_pre_norm, activation),
            down_proj=kernels.linear(mlp.down, None),
            mlp_norm=kernels.qk_norm(replace(mlp_norm, weight=mlp_norm.weight[None])),  # a row is one head
            fused_moe=kernels.moe(router, experts, moe_pre_norm, moe, activation),
            moe_norm_add=kernels.norm_add(moe_norm),
            post_norm_add=kernels.norm_add(post_norm),
            tp_group=loader.tp_group,
        )


def _load_router(loader: WeightLoader[Activations], module: str, moe: MoEConfig) -> RouterWeights:
    hidden_size = loader.config.shape.hidden_size
    scale = loader.weights.take(f"{module}.scale", hidden_size).float() * hidden_size**-0.5
    return RouterWeights(
        loader.replicated(f"{module}.proj", moe.num_experts, hidden_size, bias=False).dequantize(),
        NormWeights(scale, loader.config.norm_epsilon),
        expert_scales=loader.weights.take(f"{module}.per_expert_scale", moe.num_experts),
    )
