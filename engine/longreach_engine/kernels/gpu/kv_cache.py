"""The KV cache on the GPU, of a model whose layers are all alike."""

import numpy as np
import torch
from torch import Tensor

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.kernels.batch import AttentionMetadata, Batch
from longreach_engine.kernels.gpu.layout import LayerKV, Partials
from longreach_engine.kernels.gpu.library_attention import MAX_RUNS, read_run
from longreach_engine.kernels.gpu.merge import merge_partials
from longreach_engine.kernels.gpu.paged_attention import PagedAttention, TritonForwardContext
from longreach_engine.kernels.gpu.split_k import max_partials
from longreach_engine.kernels.gpu.tiles import AttentionTiles
from longreach_engine.kernels.interface import AttentionState, KVShard, ShardAttention
from longreach_engine.kernels.tensor_pages import TensorPages, by_page
from longreach_engine.positions.grouped import GroupedPositions


class TritonKVCache(PagedAttention):
    """It also holds split-K's workspace, sized for `max_batch_tokens`, so that no step allocates more."""

    def __init__(
        self,
        shape: ModelShape,
        pages: TensorPages,
        max_batch_tokens: int,
        tiles: AttentionTiles,
        grouping: GroupedPositions | None,
    ) -> None:
        layers = [LayerKV.unstack(by_page(pages.layer(layer))) for layer in range(shape.layers)]
        num_partials = max_partials(max_batch_tokens, shape.gqa_group, tiles) + MAX_RUNS * max_batch_tokens
        partials = Partials.allocate(num_partials, shape, pages.kv.device)
        super().__init__(shape, layers, [0] * shape.layers, partials, tiles, grouping)
        self.pages = pages

    @property
    def groups(self) -> list[PagedAttention]:
        return [self]

    def allocate_static_inputs(self, tokens: int, max_sequence_pages: int) -> list[Tensor]:
        """The buffers that CUDA graphs of up to that many tokens read their batches from."""
        return [self.allocate_buffer(tokens, max_sequence_pages)]

    def bind(self, batch: Batch, static_inputs: list[Tensor] | None = None) -> TritonForwardContext:
        return self.bind_buffer(batch, static_inputs[0] if static_inputs else None)

    def shard_attention(self, metadata: AttentionMetadata, shard: KVShard) -> ShardAttention:
        shape, (plan, _) = self.shape, self._plan(metadata, shard, [])

        def attend(layer: int, queries: Tensor, gathered: list[Tensor] | None) -> AttentionState:
            out = torch.empty(len(queries), shape.heads, shape.head_size, device=self.device)
            lse = out.new_empty(len(queries), shape.heads, 1)
            kv = LayerKV.unstack(by_page(gathered)) if gathered else self._layers[layer]
            self._fill_partials(plan, layer, queries.contiguous(), kv)
            merge_partials(self._partials, plan.partial_starts, out, lse, shape, self._pdl)
            return AttentionState(out, lse)

        return attend

    def first_pages(self, count: int) -> list[Tensor]:
        """The first layer's keys and values there, as an attention library takes them."""
        return read_run(self._layers[0], slice(count * PAGE_SIZE), self.pages.dtype)

    def gather_pages(self, layer: int, pages: np.ndarray) -> list[Tensor]:
        return self.pages.gather_pages(layer, pages)

    def prefault(self) -> bool:
        return False
