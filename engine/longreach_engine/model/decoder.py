"""The decoder-only transformer, written once for every family and backend."""

import logging
from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from longreach_engine.kernels.interface import Activations, ForwardContext
from longreach_engine.model.families import FAMILIES
from longreach_engine.model.layers.embedding import Embedding, LMHead, load_embedding_and_head
from longreach_engine.model.layers.interface import FeedForward, Mixer
from longreach_engine.model.loader import WeightLoader

logger = logging.getLogger(__name__)

_PROGRESS_PARAMS = 10**9  # a model this large reports each quarter of its layers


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
    shape = loader.config.shape
    embedding, lm_head = load_embedding_and_head(loader)
    quarters = {shape.layers * quarter // 4 for quarter in (1, 2, 3)}
    blocks = []
    for layer in range(shape.layers):
        if layer in quarters and shape.num_params >= _PROGRESS_PARAMS:
            logger.info("Read %d of %d layers.", layer, shape.layers)
        blocks.append(load_block(loader, layer))
    loader.weights.check_all_taken()
    return Decoder(embedding, blocks, lm_head)


def load_block(loader: WeightLoader[Activations], layer: int) -> Block[Activations]:
    family = FAMILIES[loader.config.model_type]
    return Block(family.mixer.load(loader, layer), family.feed_forward.load(loader, layer))
