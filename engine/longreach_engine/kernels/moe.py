"""Mixture of experts in plain torch: routing, which never syncs with the host, and the reference layer."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from longreach_engine.kernels.interface import (
    MIN_SCORE_SUM,
    Activation,
    Kernels,
    MLPWeights,
    NormWeights,
    Op,
    RouterWeights,
)
from longreach_engine.moe_config import MoEConfig


def routing(
    router: RouterWeights, config: MoEConfig, device: torch.device
) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Router logits -> each row's weights and expert ids, both [rows, top k + shared experts]."""
    routed = config.num_experts
    selection_bias, expert_scales = (
        None if each is None else each.to(device, torch.float32, copy=True)
        for each in (router.selection_bias, router.expert_scales)
    )
    shared_ids = torch.arange(routed, config.total_experts, device=device)

    def route(router_logits: Tensor) -> tuple[Tensor, Tensor]:
        logits = router_logits[:, :routed].float()
        scores = logits.softmax(1) if config.scoring == "softmax" else logits.sigmoid()
        if selection_bias is None:
            weights, expert_ids = scores.topk(config.top_k)
        else:
            expert_ids = (scores + selection_bias).topk(config.top_k).indices
            weights = scores.gather(1, expert_ids)
        if config.renormalize:
            weights = weights / weights.sum(1, keepdim=True).clamp_min(MIN_SCORE_SUM)
        if expert_scales is not None:
            weights = weights * expert_scales[expert_ids]
        if not config.num_shared:
            return weights, expert_ids
        shared = weights.new_ones(len(weights), config.num_shared)
        if config.shared_gate:
            shared = shared * router_logits[:, routed, None].float().sigmoid()
        return torch.cat([weights, shared], 1), torch.cat([expert_ids, shared_ids.expand_as(shared)], 1)

    return route


def reference_moe(
    kernels: Kernels[Tensor],
    router: RouterWeights,
    experts: Iterator[MLPWeights],
    norm: NormWeights,
    config: MoEConfig,
    activation: Activation,
) -> Op[Tensor]:
    """`Kernels.moe` from a backend's linear ops. Each expert runs once, on the rows that chose it."""
    router_logits = kernels.linear(router.linear, router.norm or norm)
    route = routing(router, config, torch.device("cpu"))
    expert_ops = [
        (kernels.gated_linear(expert.gate, expert.up, norm, activation), kernels.linear(expert.down, None))
        for expert in experts
    ]

    def forward(hidden: Tensor) -> Tensor:
        weights, expert_ids = route(router_logits(hidden))
        total = torch.zeros(hidden.shape)
        for expert in expert_ids.unique().tolist():
            gate_up, down = expert_ops[expert]
            rows, choices = torch.where(expert_ids == expert)
            output = down(gate_up(hidden[rows]))
            total.index_add_(0, rows, output * weights[rows, choices, None])
        return total.to(hidden.dtype)

    return forward
