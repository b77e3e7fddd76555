"""The decoder-only transformer, written once for every family and backend."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from longreach_engine.kernels.interface import Activations, ForwardContext, TokenIds
from longreach_engine.model.families import FAMILIES
from longreach_engine.model.layers.embedding import Embedding, LMHead, load_embedding_and_head
from longreach_engine.model.layers.interface import FeedForward, Mixer
from longreach_engine.model.layers.per_layer_input import EmbeddedTokens, PerLayerInput, load_per_layer_inputs
from longreach_engine.model.loader import WeightLoader

logger = logging.getLogger(__name__)

_PROGRESS_PARAMS = 10**9  # a model this large reports each quarter of its layers


@dataclass(frozen=True)
class Block(Generic[Activations]):
    """One layer. Each part applies its own pre-norm and adds its output to the residual stream."""

    mixer: Mixer[Activations] | None
    feed_forward: FeedForward[Activations] | None
    per_layer_input: PerLayerInput[Activations] | None
    scale: Activations | None  # [1] multiplies the residual stream at the end

    def forward(
        self,
        hidden: Activations,
        context: ForwardContext[Activations],
        inputs: EmbeddedTokens[Activations] | None,
        logits_rows_only: bool,
    ) -> Activations:
        if self.mixer:
            hidden = self.mixer.forward(hidden, context, logits_rows_only)
        if self.feed_forward:
            hidden = self.feed_forward.forward(hidden)
        if self.per_layer_input and inputs:
            hidden = self.per_layer_input.forward(hidden, inputs)
        if self.scale is not None:
            hidden *= self.scale
        return hidden


@dataclass(frozen=True)
class Decoder(Generic[Activations]):
    embedding: Embedding[Activations]
    blocks: list[Block[Activations]]
    last_writer: int  # the last block that stores KV or a state
    lm_head: LMHead[Activations]

    def forward(self, context: ForwardContext[Activations]) -> Tensor:
        """Write the KV of the batch's tokens, and return [rows that need logits, vocabulary size]."""
        return self.finish(self.begin(context), context)

    def begin(self, context: ForwardContext[Activations]) -> Activations:
        """The blocks before `last_writer`. These are the last hidden states that every row has."""
        hidden = self.embedding.forward(context.tokens)
        inputs = self._embed(context.tokens) if self.blocks[0].per_layer_input else None
        for block in self.blocks[: self.last_writer]:
            hidden = block.forward(hidden, context, inputs, logits_rows_only=False)
        return hidden

    def finish(self, hidden: Activations, context: ForwardContext[Activations]) -> Tensor:
        """Once `last_writer` has stored its part, only the rows that need logits matter."""
        inputs = None
        if self.blocks[0].per_layer_input:
            inputs = self._embed(context.logits_rows(context.tokens[:, None])[:, 0])
        for block in self.blocks[self.last_writer :]:
            hidden = block.forward(hidden, context, inputs, logits_rows_only=True)
        return self.lm_head.forward(hidden)

    def _embed(self, tokens: TokenIds) -> EmbeddedTokens[Activations]:
        return EmbeddedTokens(tokens, self.embedding.forward(tokens))


def load_decoder(loader: WeightLoader[Activations]) -> Decoder[Activations]:
    shape = loader.config.shape
    embedding, lm_head = load_embedding_and_head(loader)
    quarters = {shape.layers * quarter // 4 for quarter in (1, 2, 3)}
    blocks = []
    for block in load_blocks(loader):
        blocks.append(block)
        if len(blocks) in quarters and shape.num_params >= _PROGRESS_PARAMS:
            logger.info("Read %d of %d layers.", len(blocks), shape.layers)
    loader.weights.check_all_taken()
    kinds = enumerate(map(shape.kind, range(shape.layers)))
    last_writer = max(layer for layer, kind in kinds if kind.mixer != "none" and kind.kv_layer is None)
    return Decoder(embedding, blocks, last_writer, lm_head)


def load_blocks(loader: WeightLoader[Activations]) -> Iterator[Block[Activations]]:
    shape, family = loader.config.shape, FAMILIES[loader.config.model_type]
    mixers = {"attention": family.attention, "recurrent": family.recurrent, "none": None}
    per_layer_inputs = load_per_layer_inputs(loader) if shape.per_layer_input_size else None
    for layer in range(shape.layers):
        mixer = mixers[shape.kind(layer).mixer]
        has_feed_forward = shape.mlp_size(layer) or (shape.moe and layer in shape.moe.layers)
        scale = loader.weights.take(f"model.layers.{layer}.layer_scalar", 1) if family.layer_scalar else None
        yield Block(
            mixer.load(loader, layer) if mixer else None,
            family.feed_forward.load(loader, layer) if has_feed_forward else None,
            next(per_layer_inputs) if per_layer_inputs else None,
            None if scale is None else loader.kernels.constant(scale),
        )
