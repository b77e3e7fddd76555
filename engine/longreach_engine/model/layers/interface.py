"""The two roles in a block, and the specs that load a part for each."""

from typing import Protocol

from longreach_engine.kernels.interface import Activations, ForwardContext
from longreach_engine.model.loader import WeightLoader


class Mixer(Protocol[Activations]):
    """The part that mixes information between tokens, with state in the cache: attention or a recurrence."""

    def forward(
        self, hidden: Activations, context: ForwardContext[Activations], logits_rows_only: bool
    ) -> Activations:
        """hidden + mix(norm(hidden)). It may overwrite `hidden`.

        The state of every row is stored. With `logits_rows_only`, only `context.logits_rows` are returned.
        """


class FeedForward(Protocol[Activations]):
    """The part that works on each token by itself, such as an MLP or a mixture of experts."""

    def forward(self, hidden: Activations) -> Activations:
        """hidden + feed_forward(norm(hidden)). It may overwrite `hidden`."""


class MixerSpec(Protocol):
    def load(self, loader: WeightLoader[Activations], layer: int) -> Mixer[Activations]:
        """A spec may return different kinds of part for different layers."""


class FeedForwardSpec(Protocol):
    def load(self, loader: WeightLoader[Activations], layer: int) -> FeedForward[Activations]: ...
