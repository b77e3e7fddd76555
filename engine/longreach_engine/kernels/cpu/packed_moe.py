"""A mixture of experts whose weights are repacked at load time, into the layout that `moe.py` states."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
from torch import Tensor

from longreach_engine.kernels.cpu.epilogue import STORE, Epilogue, activation_epilogue
from longreach_engine.kernels.cpu.linear import Panels
from longreach_engine.kernels.cpu.memory import Arena, Floats
from longreach_engine.kernels.cpu.moe import fused_moe
from longreach_engine.kernels.cpu.packed_linear import PackedLinear, allocate_panels, pack_layer, pack_linear
from longreach_engine.kernels.cpu.routing import RoutingRule
from longreach_engine.kernels.interface import (
    Activation,
    LinearWeights,
    MLPWeights,
    NormWeights,
    RouterWeights,
)
from longreach_engine.moe_config import MoEConfig


@dataclass(frozen=True, slots=True)
class PackedMoE:
    router: PackedLinear
    norm_weight: Floats
    epsilon: float
    rule: RoutingRule
    up: Panels
    epilogue: Epilogue
    down: Panels
    expert_size: int
    threads: int

    def forward(self, x: Floats) -> Floats:
        out = np.empty_like(x)
        fused_moe(
            x, self.router.forward(x), self.norm_weight, self.epsilon, self.rule,
            self.up, self.epilogue, self.down, self.expert_size, out, self.threads,
        )  # fmt: skip
        return out


def pack_moe(
    router: RouterWeights,
    experts: Iterator[MLPWeights],
    norm: NormWeights,
    config: MoEConfig,
    activation: Activation,
    arena: Arena,
    threads: int,
) -> PackedMoE:
    """Each expert is packed as it is read, so only one is held in its stored form."""
    first = next(experts)
    up = allocate_panels(_up_parts(first), arena, config.total_experts)
    down = allocate_panels([first.down], arena, config.total_experts)
    for index, expert in enumerate(chain([first], experts)):
        pack_layer(_up_parts(expert), up, index)
        pack_layer([expert.down], down, index)
    return PackedMoE(
        router=pack_linear([router.linear], router.norm or norm, STORE, arena, threads),
        norm_weight=norm.weight.float().numpy().copy(),
        epsilon=norm.epsilon,
        rule=_routing_rule(router, config),
        up=up,
        epilogue=activation_epilogue(activation, gated=bool(first.gate)),
        down=down,
        expert_size=len(first.up.weight),
        threads=threads,
    )


def _up_parts(expert: MLPWeights) -> list[LinearWeights]:
    return [expert.gate, expert.up] if expert.gate else [expert.up]


def _routing_rule(router: RouterWeights, config: MoEConfig) -> RoutingRule:
    def by_expert(values: Tensor | None, default: float) -> Floats:
        return np.full(config.num_experts, default if values is None else values.float().numpy(), np.float32)

    return RoutingRule(
        top_k=config.top_k,
        num_shared=config.num_shared,
        sigmoid=config.scoring == "sigmoid",
        renormalize=bool(config.renormalize),
        shared_gate=config.shared_gate,
        selection_bias=by_expert(router.selection_bias, 0),
        expert_scales=by_expert(router.expert_scales, 1),
    )
