"""The token embedding and the LM head. Under tensor parallelism each rank has a shard of the vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic

import torch
from torch import Tensor

from longreach_engine.errors import StartupError
from longreach_engine.kernels.interface import Activations, LinearWeights, TokenIds
from longreach_engine.kernels.quantized_weight import Matrix
from longreach_engine.model.loader import WeightLoader
from longreach_engine.model.quantization import quantize_head
from longreach_engine.model.weights import EMBEDDING, FINAL_NORM, HEAD
from longreach_engine.system.process_groups import ProcessGroup


@dataclass(frozen=True)
class Embedding(Generic[Activations]):
    lookup: Callable[[TokenIds], Activations]  # in this rank's shard
    scale: float
    vocab_size: int
    tp_group: ProcessGroup

    def forward(self, tokens: TokenIds) -> Activations:
        hidden = self.lookup(tokens) if self.tp_group.size == 1 else self._vocab_parallel_lookup(tokens)
        return hidden if self.scale == 1 else hidden * self.scale

    def _vocab_parallel_lookup(self, tokens: TokenIds) -> Activations:
        shard = self.tp_group.shard(self.vocab_size)
        shard_size = shard.stop - shard.start
        hidden = self.lookup((tokens - shard.start).clip(0, shard_size - 1))
        # The last shard may overlap the one before it. Tokens in the overlap belong to the earlier rank.
        owned = (tokens >= self.tp_group.rank * shard_size) & (tokens < shard.stop)
        hidden *= owned[:, None]
        return self.tp_group.all_reduce(hidden)


@dataclass(frozen=True)
class LMHead(Generic[Activations]):
    shard_logits: Callable[[Activations], Tensor]  # with the final norm fused in
    soft_cap: float | None
    vocab_size: int
    tp_group: ProcessGroup

    def forward(self, hidden: Activations) -> Tensor:
        own = self.shard_logits(hidden)
        if self.soft_cap:
            own = (own / self.soft_cap).tanh_().mul_(self.soft_cap)
        if self.tp_group.size == 1:
            return own
        logits = own.new_empty(len(hidden), self.vocab_size)
        for rank, shard in enumerate(self.tp_group.all_gather(own.contiguous())):
            logits[:, replace(self.tp_group, rank=rank).shard(self.vocab_size)] = shard
        return logits


def _are_equal(head: Matrix, embedding: Matrix) -> bool:
    if head is embedding:
        return True
    return isinstance(head, Tensor) and isinstance(embedding, Tensor) and torch.equal(head, embedding)


def load_embedding_and_head(
    loader: WeightLoader[Activations],
) -> tuple[Embedding[Activations], LMHead[Activations]]:
    config, shape, group = loader.config, loader.config.shape, loader.tp_group
    size, shard = (shape.vocab_size, shape.hidden_size), group.shard(shape.vocab_size)
    norm = loader.norm(FINAL_NORM)
    if not norm.weight.any():
        raise StartupError(
            "The tensor model.norm.weight gives a final norm of zeros, so every logit would be zero. "
            "Download or copy the checkpoint again."
        )
    embedding = head = loader.weights.take_matrix(EMBEDDING, *size)[shard]
    if not shape.tied or HEAD in loader.weights:
        head = loader.weights.take_matrix(HEAD, *size)[shard]
    own_head = quantize_head(LinearWeights(head), loader.quantization)
    ops = loader.kernels.vocabulary(
        embedding,
        None if _are_equal(own_head.weight, embedding) else own_head,
        replace(norm, weight=norm.weight * config.logit_scale),
    )
    return (
        Embedding(ops.embed, config.embedding_scale, shape.vocab_size, group),
        LMHead(ops.logits, config.logit_soft_cap, shape.vocab_size, group),
    )
