"""Mixture of experts: the routing that every backend uses, and the whole layer for the CPU backends."""

from collections.abc import Iterator

import torch
from torch import Tensor

from longreach_engine.config import MoEConfig
from longreach_engine.kernels.interface import (
    Activation,
    Activations,
    Kernels,
    LinearWeights,
    MLPWeights,
    NormWeights,
    Op,
)


def route(router_logits: Tensor, config: MoEConfig) -> tuple[Tensor, Tensor]:
    """Each row's routing weights and expert ids, both [rows, top k]. Padding logits are ignored."""
    weights, expert_ids = router_logits[:, : config.num_experts].float().softmax(1).topk(config.top_k)
    if config.renormalize:
        weights = weights / weights.sum(1, keepdim=True)
    return weights, expert_ids


def cpu_moe(
    kernels: Kernels[Activations],
    router: LinearWeights,
    experts: Iterator[MLPWeights],
    norm: NormWeights,
    config: MoEConfig,
    activation: Activation,
) -> Op[Activations]:
    """`Kernels.moe` from a backend's linear ops. Each expert runs once, on the rows that chose it."""
    router_logits = kernels.linear(router, norm)
    expert_ops = [
        (kernels.gated_linear(expert.gate, expert.up, norm, activation), kernels.linear(expert.down, None))
        for expert in experts
    ]

    def forward(hidden: Activations) -> Activations:
        weights, expert_ids = route(torch.as_tensor(router_logits(hidden)), config)
        total = torch.zeros(hidden.shape)
        for expert in expert_ids.unique().tolist():
            gate_up, down = expert_ops[expert]
            rows, choices = torch.where(expert_ids == expert)
            output = torch.as_tensor(down(gate_up(hidden[rows.numpy()])))
            total.index_add_(0, rows, output * weights[rows, choices, None])
        torch.as_tensor(hidden).add_(total)
        return hidden

    return forward
