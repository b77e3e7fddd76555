"""A mixture of experts: a router picks a few MLPs for each token."""

from dataclasses import dataclass, replace
from typing import Generic

from longreach_engine.kernels.interface import Activations, Op
from longreach_engine.model.layers.interface import FeedForward
from longreach_engine.model.layers.mlp import MLPSpec, load_mlp_weights
from longreach_engine.model.loader import WeightLoader
from longreach_engine.system.process_groups import ProcessGroup


@dataclass(frozen=True)
class MixtureOfExperts(Generic[Activations]):
    """Under tensor parallelism each rank has a shard of every expert."""

    fused_moe: Op[Activations]  # the pre-norm, the router, the experts and the residual sum
    tp_group: ProcessGroup

    def forward(self, hidden: Activations) -> Activations:
        if self.tp_group.size == 1:
            return self.fused_moe(hidden)
        # Every rank adds its input to its output, so each gets a fraction and the all-reduce restores it.
        hidden /= self.tp_group.size
        return self.tp_group.all_reduce(self.fused_moe(hidden))


@dataclass(frozen=True)
class MoESpec:
    """The layers that the config gives no experts get Llama's MLP."""

    pre_norm: str = "post_attention_layernorm"

    def load(self, loader: WeightLoader[Activations], layer: int) -> FeedForward[Activations]:
        shape, moe, block = loader.config.shape, loader.config.shape.moe, f"model.layers.{layer}"
        if moe is None or layer not in moe.layers:
            return MLPSpec(pre_norm=self.pre_norm).load(loader, layer)
        ranks = loader.tp_group.size
        # RMSNorm ignores the fraction that `forward` takes of its input, if epsilon shrinks to match.
        pre_norm = loader.norm(f"{block}.{self.pre_norm}")
        pre_norm = replace(pre_norm, epsilon=pre_norm.epsilon / ranks**2)
        router = loader.replicated(f"{block}.mlp.gate", moe.num_experts, shape.hidden_size, bias=False)
        experts = (
            load_mlp_weights(loader, f"{block}.mlp.experts.{index}", moe.intermediate_size)
            for index in range(moe.num_experts)
        )
        sharded = replace(moe, intermediate_size=moe.intermediate_size // ranks)
        fused_moe = loader.kernels.moe(router, experts, pre_norm, sharded, loader.config.activation)
        return MixtureOfExperts(fused_moe, loader.tp_group)
