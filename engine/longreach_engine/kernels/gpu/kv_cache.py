"""The paged KV cache on the GPU. Binding a batch plans its attention and uploads its inputs, once a step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from longreach_engine.config import FULL_ATTENTION, ModelShape
from longreach_engine.errors import StartupError
from longreach_engine.kernels.attention_options import attention_options
from longreach_engine.kernels.batch import AttentionMetadata, Batch
from longreach_engine.kernels.gpu.attention import AttentionLaunch, as_kernel_argument
from longreach_engine.kernels.gpu.layout import LayerKV, Partials
from longreach_engine.kernels.gpu.library_attention import MAX_RUNS, AttentionLibrary, ChunkRuns
from longreach_engine.kernels.gpu.merge import merge_partials
from longreach_engine.kernels.gpu.rope_and_cache import rotate_and_store
from longreach_engine.kernels.gpu.shared_prefix import plan_cascade
from longreach_engine.kernels.gpu.split_k import Ints, max_partials, plan_split_k
from longreach_engine.kernels.gpu.tiles import AttentionTiles
from longreach_engine.kernels.gpu.transfer import upload
from longreach_engine.kernels.interface import UNSHARDED, Attend, AttentionState, KVShard, ShardAttention
from longreach_engine.kernels.tensor_pages import TensorPages
from longreach_engine.positions.grouped import GroupedPositions


@dataclass(frozen=True)
class TritonForwardContext:
    tokens: Tensor
    rotate_and_store: Callable[[int, Tensor], Tensor]
    logits_rows: Callable[[Tensor], Tensor]
    attend: Attend[Tensor]
    attend_logits_rows: Attend[Tensor]


@dataclass(frozen=True)
class _AttentionPlan:
    """One step's attention, for every layer."""

    launches: list[AttentionLaunch]
    library_chunks: list[ChunkRuns]
    partial_starts: Tensor
    host_partial_starts: Ints


class TritonKVCache:
    """It also holds split-K's workspace, sized for `max_batch_tokens`, so that no step allocates more."""

    def __init__(
        self,
        shape: ModelShape,
        pages: TensorPages,
        max_batch_tokens: int,
        tiles: AttentionTiles,
        grouping: GroupedPositions | None,
    ) -> None:
        device = pages.kv.device
        self.shape, self.pages, self.device, self._tiles = shape, pages, device, tiles
        self._layers = [LayerKV.unstack(pages.layer(layer)) for layer in range(shape.layers)]
        num_partials = max_partials(max_batch_tokens, shape.gqa_group, tiles) + MAX_RUNS * max_batch_tokens
        self._partials = Partials(
            out=torch.empty(num_partials, shape.heads, shape.head_size, device=device),
            lse=torch.empty(num_partials, shape.heads, device=device),
        )
        options = attention_options(shape, grouping, lambda table: torch.from_numpy(table).to(device))
        self._options = [as_kernel_argument(each) for each in options]
        # Cascade attention and the libraries ignore the keys' positions, so they need this of every layer.
        self.is_full_attention = all(
            each.sliding_window == FULL_ATTENTION and not each.grouped_block for each in options
        )
        self.shares_prefix_reads = self.is_full_attention
        self.library: AttentionLibrary | None = None

    def bind(self, batch: Batch, buffer: Tensor | None = None) -> TritonForwardContext:
        """`buffer` is for CUDA graphs: equally many decodes always put an input at the same address in it."""
        inputs: list[np.ndarray] = [batch.tokens, batch.slots, batch.logits_indices, *batch.cos, *batch.sin]
        plan, (tokens, slots, logits_indices, *angles) = self._plan(
            batch.attention, UNSHARDED, inputs, buffer
        )
        cos, sin = angles[: len(batch.cos)], angles[len(batch.cos) :]

        def store(layer: int, qkv: Tensor) -> Tensor:
            rope = self.shape.kind(layer).rope
            rotate_and_store(qkv, cos[rope], sin[rope], slots, self._layers[layer], self.shape)
            return qkv

        attend = partial(self._attend, plan)
        if len(batch.logits_indices) == len(batch.tokens):
            return TritonForwardContext(tokens, store, lambda rows: rows, attend, attend)
        logits_plan, _ = self._plan(batch.logits_attention(), UNSHARDED, [])
        attend_logits_rows = partial(self._attend, logits_plan)
        return TritonForwardContext(
            tokens, store, lambda rows: rows[logits_indices], attend, attend_logits_rows
        )

    def shard_attention(self, metadata: AttentionMetadata, shard: KVShard) -> ShardAttention:
        shape, (plan, _) = self.shape, self._plan(metadata, shard, [])

        def attend(layer: int, queries: Tensor, gathered: list[Tensor] | None) -> AttentionState:
            out = torch.empty(len(queries), shape.heads, shape.head_size, device=self.device)
            lse = out.new_empty(len(queries), shape.heads, 1)
            qkv = functional.pad(queries, (0, 2 * shape.kv_heads * shape.head_size))
            kv = LayerKV.unstack(gathered) if gathered else self._layers[layer]
            self._fill_partials(plan, layer, qkv, kv)
            merge_partials(self._partials, plan.partial_starts, out, lse, shape)
            return AttentionState(out, lse)

        return attend

    def gather_pages(self, layer: int, pages: np.ndarray) -> list[Tensor]:
        return self.pages.gather_pages(layer, pages)

    def prefault(self) -> bool:
        return False

    def _plan(
        self,
        metadata: AttentionMetadata,
        shard: KVShard,
        other_inputs: list[np.ndarray],
        buffer: Tensor | None = None,
    ) -> tuple[_AttentionPlan, list[Tensor]]:
        """Plan attention, and upload the plan in one copy with `other_inputs`, which are returned too."""
        if self.library:
            metadata, library_chunks, extra_partials = self.library.take_runs(metadata)
        else:
            library_chunks, extra_partials = [], np.zeros_like(metadata.query_lens)
        planner = plan_cascade if self.shares_prefix_reads and shard == UNSHARDED else plan_split_k
        plan = planner(metadata, self.shape.gqa_group, self._tiles, extra_partials)
        # The page tables go last, because only their size varies among batches of equally many decodes.
        plan_arrays = plan.decode_tasks, plan.prefill_tasks, plan.partial_starts, metadata.page_tables
        *uploaded, decode_tasks, prefill_tasks, partial_starts, page_tables = upload(
            [*other_inputs, *plan_arrays], self.device, buffer
        )
        launches = [
            AttentionLaunch(tasks, page_tables, shard, tile, self.shape)
            for tasks, tile in ((decode_tasks, self._tiles.decode), (prefill_tasks, self._tiles.prefill))
            if len(tasks)
        ]
        return _AttentionPlan(launches, library_chunks, partial_starts, plan.partial_starts), uploaded

    def _attend(self, plan: _AttentionPlan, layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
        if sinks is not None or self.shape.query_scale:
            raise StartupError("The Triton kernels lack attention sinks and query scales. Use --device cpu.")
        out = qkv.new_empty(len(qkv), self.shape.heads * self.shape.head_size)
        self._fill_partials(plan, layer, qkv, self._layers[layer])
        merge_partials(self._partials, plan.partial_starts, out, None, self.shape)
        return out

    def _fill_partials(self, plan: _AttentionPlan, layer: int, qkv: Tensor, kv: LayerKV) -> None:
        for launch in plan.launches:
            launch.run(qkv, kv, self._options[layer], self._partials)
        for chunk in plan.library_chunks:
            assert self.library
            self.library.attend_runs(chunk, qkv, kv, self._partials, plan.host_partial_starts, self.shape)
