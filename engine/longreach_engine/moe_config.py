"""The sizes and the routing rule of a mixture of experts."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal


@dataclass(frozen=True)
class MoEConfig:
    """The router scores every expert, and a token's output is a weighted sum over its `top_k` best.

    A shared expert runs for every token. An MLP is a sum over its units, so that one is loaded as
    `num_shared` more experts of the usual size, and the kernels need no second shape.
    """

    num_experts: int  # routed
    top_k: int  # routed experts for each token
    intermediate_size: int  # of one routed expert
    layers: frozenset[int]  # the layers that have experts
    renormalize: bool  # whether the chosen scores are scaled to add up to 1, as a softmax over the top k is
    _: KW_ONLY
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # of the router's logits
    routed_scale: float = 1.0  # multiplies the routed experts' weights last (`routed_scaling_factor`)
    shared_size: int = 0  # the shared expert's intermediate size, or 0 if there is none
    shared_gate: bool = False  # whether its weight is the sigmoid of one more router logit, or else 1

    @property
    def num_shared(self) -> int:
        return -(-self.shared_size // self.intermediate_size)

    @property
    def total_experts(self) -> int:
        """The shared ones are numbered after the routed ones."""
        return self.num_experts + self.num_shared

    def units(self, routed_experts: int) -> int:
        """The intermediate sizes of that many routed experts and of the shared one, added up."""
        return (routed_experts + self.num_shared) * self.intermediate_size
