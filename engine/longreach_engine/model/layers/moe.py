"""A mixture of experts: a router picks a few MLPs for each token."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Generic

import torch

from longreach_engine.kernels.interface import Activations, LinearWeights, MLPWeights, Op, RouterWeights
from longreach_engine.model.layers.experts import load_experts, load_interleaved_experts, load_shared_experts
from longreach_engine.model.layers.interface import FeedForward
from longreach_engine.model.layers.mlp import MLPSpec
from longreach_engine.model.loader import WeightLoader
from longreach_engine.moe_config import MoEConfig
from longreach_engine.system.process_groups import ProcessGroup


@dataclass(frozen=True)
class MixtureOfExperts(Generic[Activations]):
    fused_moe: Op[Activations]  # the pre-norm, the router and this rank's shard of the experts
    shared_moe: Op[Activations] | None  # the shared expert, if it is stored in another format than the rest
    tp_group: ProcessGroup

    def forward(self, hidden: Activations) -> Activations:
        mixed = self.fused_moe(hidden)
        if self.shared_moe:
            mixed += self.shared_moe(hidden)
        hidden += self.tp_group.all_reduce(mixed)
        return hidden


@dataclass(frozen=True)
class MoESpec:
    """The layers that the config gives no experts get an MLP. The default names are Qwen's."""

    pre_norm: str = "post_attention_layernorm"
    module: str = "mlp"
    router: str = "gate"
    shared_expert: str = "shared_expert"
    router_bias: bool = False
    selection_bias: bool = False  # the router has an `e_score_correction_bias`
    interleaved: bool = False  # the experts are stored as `load_interleaved_experts` says

    def load(self, loader: WeightLoader[Activations], layer: int) -> FeedForward[Activations]:
        moe, block = loader.config.shape.moe, f"model.layers.{layer}"
        if moe is None or layer not in moe.layers:
            return MLPSpec(pre_norm=self.pre_norm, module=self.module).load(loader, layer)
        module, pre_norm = f"{block}.{self.module}", loader.norm(f"{block}.{self.pre_norm}")
        load_routed = load_interleaved_experts if self.interleaved else load_experts
        router = self._load_router(loader, module, moe)
        routed = load_routed(loader, f"{module}.experts", moe)
        first = next(routed)
        shared = list(load_shared_experts(loader, f"{module}.{self.shared_expert}", moe))

        def fuse(router: RouterWeights, config: MoEConfig, experts: Iterable[MLPWeights]) -> Op[Activations]:
            return loader.kernels.moe(router, iter(experts), pre_norm, config, loader.config.activation)

        if not shared or shared[0].format == first.format:
            return MixtureOfExperts(fuse(router, moe, chain([first], routed, shared)), None, loader.tp_group)
        return MixtureOfExperts(
            fuse(*_without_shared(router, moe), chain([first], routed)),
            fuse(*_only_shared(router, moe), shared),
            loader.tp_group,
        )

    def _load_router(self, loader: WeightLoader[Activations], module: str, moe: MoEConfig) -> RouterWeights:
        name, count, hidden_size = f"{module}.{self.router}", moe.num_experts, loader.config.shape.hidden_size
        linear, selection_bias = (
            loader.replicated(name, count, hidden_size, self.router_bias).dequantize(),
            None,
        )
        if moe.shared_gate:
            gate = loader.replicated(f"{module}.{self.shared_expert}_gate", 1, hidden_size, self.router_bias)
            linear = LinearWeights.stack([linear, gate.dequantize()])
        if self.selection_bias:
            selection_bias = loader.weights.take(f"{name}.e_score_correction_bias", count)
        scales = None if moe.routed_scale == 1 else torch.full([count], float(moe.routed_scale))
        return RouterWeights(linear, selection_bias=selection_bias, expert_scales=scales)


def _without_shared(router: RouterWeights, moe: MoEConfig) -> tuple[RouterWeights, MoEConfig]:
    linear = router.linear.select(slice(moe.num_experts))
    return replace(router, linear=linear), replace(moe, shared_size=0, shared_gate=False)


def _only_shared(router: RouterWeights, moe: MoEConfig) -> tuple[RouterWeights, MoEConfig]:
    """Every token is routed to each piece of the shared expert, with the weight of its gate, or else of 1."""
    count = moe.num_shared
    config = replace(
        moe,
        num_experts=count,
        top_k=count,
        scoring="sigmoid",
        renormalize=False,
        shared_size=0,
        shared_gate=False,
    )
    if moe.shared_gate:
        return RouterWeights(router.linear.select(torch.full([count], moe.num_experts))), config
    zeros = LinearWeights(torch.zeros(count, router.linear.weight.shape[1]))
    return RouterWeights(zeros, expert_scales=torch.full([count], 2.0)), config  # sigmoid(0) is a half


GPT_OSS_MOE = MoESpec(router="router", router_bias=True, interleaved=True)
NEMOTRON_H_MOE = MoESpec(pre_norm="norm", module="mixer", shared_expert="shared_experts", selection_bias=True)
