"""The device's KV memory, and a batch bound to it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from longreach_engine.config import FULL_ATTENTION, ModelShape
from longreach_engine.kernels.attention_options import attention_options
from longreach_engine.kernels.batch import AttentionMetadata, Batch
from longreach_engine.kernels.gpu.attention import Partials, attend, merge
from longreach_engine.kernels.gpu.library import MAX_RUNS, Library
from longreach_engine.kernels.gpu.pages import rotate_and_store
from longreach_engine.kernels.gpu.shared_prefix import plan_shared_tasks
from longreach_engine.kernels.gpu.tasks import Tiling, most_partials, plan_tasks
from longreach_engine.kernels.gpu.transfer import upload
from longreach_engine.kernels.interface import UNSHARDED, AttentionState, KVShard, ShardAttention
from longreach_engine.kernels.tensor_pages import TensorPages
from longreach_engine.positions.grouped import GroupedPositions


@dataclass(frozen=True)
class ForwardContext:
    tokens: Tensor
    rotate_and_store: Callable[[int, Tensor], Tensor]
    logits_rows: Callable[[Tensor], Tensor]
    attend: Callable[[int, Tensor], Tensor]
    attend_logits_rows: Callable[[int, Tensor], Tensor]


class TritonKVCache:
    """Holds all that attention needs for steps of up to `rows` rows, so that no step can ask for more."""

    def __init__(
        self,
        shape: ModelShape,
        pages: TensorPages,
        rows: int,
        tilings: tuple[Tiling, Tiling],
        grouping: GroupedPositions | None,
    ) -> None:
        device = pages.kv.device
        self.shape, self.pages, self.device, self._tilings = shape, pages, device, tilings
        self.library: Library | None = None
        self._layers = [pages.layer(index) for index in range(shape.layers)]
        partials = most_partials(rows, shape.gqa_group, tilings) + MAX_RUNS * rows
        outs = torch.empty(partials, shape.heads, shape.head_size, device=device)
        self._partials = Partials(outs, torch.empty(partials, shape.heads, device=device))
        self._layer_options = attention_options(
            shape, grouping, lambda table: torch.from_numpy(table).to(device)
        )
        self.shares_prefix_reads = self.sees_plain_past

    @cached_property
    def sees_plain_past(self) -> bool:
        """Whether every layer attends to all earlier keys alike, as a library's attention does."""
        return all(
            options.sliding_window == FULL_ATTENTION and not options.grouped_block
            for options in self._layer_options
        )

    def bind(self, batch: Batch, into: Tensor | None = None) -> ForwardContext:
        """With `into`, batches of equally many decodes put each input at the same address in it."""
        inputs: list[np.ndarray] = [batch.tokens, batch.slots, batch.logits_indices, *batch.cos, *batch.sin]
        attention, (tokens, slots, logits_indices, *angles) = self._attention(batch.attention, inputs, into)

        def store(layer: int, qkv: Tensor) -> Tensor:
            cos, sin = angles[self.shape.kind(layer).rope :: len(batch.cos)]
            rotate_and_store(qkv, cos, sin, slots, self._layers[layer], self.shape)
            return qkv

        if len(batch.logits_indices) == len(batch.tokens):
            return ForwardContext(tokens, store, lambda rows: rows, attention, attention)
        wanted_attention, _ = self._attention(batch.logits_attention(), [], None)
        return ForwardContext(tokens, store, lambda rows: rows[logits_indices], attention, wanted_attention)

    def shard_attention(self, metadata: AttentionMetadata, shard: KVShard) -> ShardAttention:
        shape, fill = self.shape, self._plan(metadata, shard, [], None)[0]

        def attention(layer: int, queries: Tensor, packed: list[Tensor] | None) -> AttentionState:
            out = torch.empty(len(queries), shape.heads, shape.head_size, device=self.device)
            lse = out.new_empty(len(queries), shape.heads, 1)
            qkv = functional.pad(queries, (0, 2 * shape.kv_heads * shape.head_size))
            fill(layer, qkv, packed or self._layers[layer], out, lse)
            return AttentionState(out, lse)

        return attention

    def gather_pages(self, layer: int, pages: np.ndarray) -> list[Tensor]:
        return self.pages.gather_pages(layer, pages)

    def prefault(self) -> bool:
        return False

    def _attention(
        self, metadata: AttentionMetadata, passengers: list[np.ndarray], into: Tensor | None
    ) -> tuple[Callable[[int, Tensor], Tensor], list[Tensor]]:
        fill, sent = self._plan(metadata, UNSHARDED, passengers, into)

        def attention(layer: int, qkv: Tensor) -> Tensor:
            out = qkv.new_empty(len(qkv), self.shape.heads * self.shape.head_size)
            fill(layer, qkv, self._layers[layer], out, None)
            return out

        return attention, sent

    def _plan(
        self, metadata: AttentionMetadata, shard: KVShard, passengers: list[np.ndarray], into: Tensor | None
    ) -> tuple[Callable[[int, Tensor, list[Tensor], Tensor, Tensor | None], None], list[Tensor]]:
        """Plan attention and send the plan, along with the `passengers`."""
        shape, library, partials = self.shape, self.library, self._partials
        metadata, pasts, spare = (
            library.carve(metadata) if library else (metadata, [], np.zeros_like(metadata.query_lens))
        )
        planner = plan_shared_tasks if self.shares_prefix_reads and shard == UNSHARDED else plan_tasks
        plan = planner(metadata, shape.gqa_group, self._tilings, spare)
        # The tables go last, as the one array whose size the number of decodes does not fix.
        *sent, narrow, wide, edges, tables = upload(
            [*passengers, *plan.tasks, plan.edges, metadata.page_tables], self.device, into
        )

        def fill(layer: int, qkv: Tensor, kv: list[Tensor], out: Tensor, lse: Tensor | None) -> None:
            for tasks, tiling in zip((narrow, wide), self._tilings, strict=True):
                if len(tasks):
                    attend(qkv, kv, self._layer_options[layer], tables, shard, tasks, partials, shape, tiling)
            for past in pasts:
                assert library
                library.attend(past, qkv, kv[0], partials, plan.edges, shape)
            merge(partials, edges, out, lse, shape)

        return fill, sent
