"""How attention and the MLP end: a row-parallel projection, added to the residual stream."""

import operator
from dataclasses import dataclass
from typing import Generic

from longreach_engine.kernels.interface import Activations, LinearWeights, Op, ResidualOp
from longreach_engine.model.loader import WeightLoader
from longreach_engine.system.process_groups import ProcessGroup


@dataclass(frozen=True)
class OutputProjection(Generic[Activations]):
    """The unfused form, for when an all-reduce or a post-norm comes between the projection and the sum."""

    linear: Op[Activations]
    tp_group: ProcessGroup
    add: ResidualOp[Activations]

    def __call__(self, x: Activations, residual: Activations) -> Activations:
        return self.add(self.tp_group.all_reduce(self.linear(x)), residual)


def load_output_projection(
    loader: WeightLoader[Activations], weights: LinearWeights, post_norm: str | None
) -> ResidualOp[Activations]:
    kernels = loader.kernels
    if not post_norm and loader.tp_group.size == 1:
        return kernels.linear_add(weights)
    add = kernels.norm_add(loader.norm(post_norm)) if post_norm else operator.add
    return OutputProjection(kernels.linear(weights, None), loader.tp_group, add)
