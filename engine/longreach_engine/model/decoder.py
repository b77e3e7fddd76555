"""The decoder-only transformer, written once for every family and backend."""

from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from longreach_engine.kernels.interface import Activations, ForwardContext
from longreach_engine.model.families import FAMILIES
from longreach_engine.model.layers.embedding import Embedding, LMHead, load_embedding_and_head
from longreach_engine.model.layers.interface import FeedForward, Mixer
from longreach_engine.model.loader import WeightLoader


@dataclass(frozen=True)
class Block(Generic[Activations]):
    """One layer. Each part applies its own pre-norm and adds its output to the residual stream."""

    mixer: Mixer[Activations]
    feed_forward: FeedForward[Activations]

    def forward(
        self, hidden: Activations, context: ForwardContext[Activations], logits_rows_only: bool
    ) -> Activations:
        hidden = self.mixer.forward(hidden, context, logits_rows_only)
        return self.feed_forward.forward(hidden)


@dataclass(frozen=True)
class Decoder(Generic[Activations]):
    embedding: Embedding[Activations]
    blocks: list[Block[Activations]]
    lm_head: LMHead[Activations]

    def forward(self, context: ForwardContext[Activations]) -> Tensor:
        """Write the KV of the batch's tokens, and return [rows that need logits, vocabulary size]."""
        return self.finish(self.begin(context), context)

    def begin(self, context: ForwardContext[Activations]) -> Activations:
        """All but the last block. These are the last hidden states that every row has."""
        hidden = self.embedding.forward(context.tokens)
        for block in self.blocks[:-1]:
            hidden = block.forward(hidden, context, logits_rows_only=False)
        return hidden

    def finish(self, hidden: Activations, context: ForwardContext[Activations]) -> Tensor:
        """Once the last block has written its KV, only the rows that need logits matter."""
        return self.lm_head.forward(self.blocks[-1].forward(hidden, context, logits_rows_only=True))


def load_decoder(loader: WeightLoader[Activations]) -> Decoder[Activations]:
    family = FAMILIES[loader.config.model_type]
    embedding, lm_head = load_embedding_and_head(loader)
    blocks = [
        Block(family.mixer.load(loader, layer), family.feed_forward.load(loader, layer))
        for layer in range(loader.config.shape.layers)
    ]
    loader.weights.check_all_taken()
    return Decoder(embedding, blocks, lm_head)
