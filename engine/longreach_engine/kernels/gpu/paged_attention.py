"""Attention layers that are alike, over their paged KV. Binding a batch plans and uploads once for them all.

The layers may have several page tables, as the layers of a group do (`longreach_engine/layout.py`). Those
differ only in their page ids, so the batch then has

    slots        [rows, tables]
    page_tables  [entries, tables]
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from longreach_engine.config import FULL_ATTENTION, ModelShape
from longreach_engine.kernels.attention_options import attention_options, query_scales
from longreach_engine.kernels.batch import AttentionMetadata, Batch
from longreach_engine.kernels.gpu.attention import AttentionLaunch, as_kernel_argument
from longreach_engine.kernels.gpu.layout import LayerKV, Partials
from longreach_engine.kernels.gpu.library_attention import AttentionLibrary, ChunkRuns
from longreach_engine.kernels.gpu.merge import merge_partials
from longreach_engine.kernels.gpu.rope_and_cache import Rotation, rotate_and_store
from longreach_engine.kernels.gpu.shared_prefix import max_prefix_tasks, plan_cascade
from longreach_engine.kernels.gpu.split_k import TASK_COLUMNS, Ints, max_tasks, plan_split_k
from longreach_engine.kernels.gpu.tiles import AttentionTiles
from longreach_engine.kernels.gpu.transfer import static_buffer, upload
from longreach_engine.kernels.interface import UNSHARDED, Attend, KVShard
from longreach_engine.positions.grouped import GroupedPositions


@dataclass(frozen=True)
class TritonForwardContext:
    tokens: Tensor
    rotate_and_store: Callable[[int, Tensor], Tensor]
    logits_rows: Callable[[Tensor], Tensor]
    attend: Attend[Tensor]
    attend_logits_rows: Attend[Tensor]


@dataclass(frozen=True)
class AttentionPlan:
    """One step's attention, for every layer."""

    launches: list[AttentionLaunch]
    page_tables: Tensor  # [entries, tables]
    library_chunks: list[ChunkRuns]
    partial_starts: Tensor
    host_partial_starts: Ints


class PagedAttention:
    def __init__(
        self,
        shape: ModelShape,
        layers: list[LayerKV],
        table_of_layer: list[int],
        partials: Partials,
        tiles: AttentionTiles,
        grouping: GroupedPositions | None,
    ) -> None:
        """`partials` is split-K's workspace, large enough for any step."""
        self.shape, self.device = shape, partials.out.device
        self._layers, self._partials, self._tiles = layers, partials, tiles
        self._pdl = tiles.decode.pdl
        self._table_of_layer, self._num_tables = table_of_layer, max(table_of_layer) + 1
        self._ropes = sorted({shape.kind(layer).rope for layer in range(shape.layers)})
        options = attention_options(shape, grouping, lambda table: torch.from_numpy(table).to(self.device))
        self._options = [as_kernel_argument(each) for each in options]
        # Cascade attention and the libraries ignore the keys' positions, so they need this of every layer.
        self.is_full_attention = all(
            each.sliding_window == FULL_ATTENTION and not each.grouped_block for each in options
        )
        self.shares_prefix_reads = self.is_full_attention and self._num_tables == 1
        self.library: AttentionLibrary | None = None

    def allocate_buffer(self, tokens: int, max_sequence_pages: int) -> Tensor:
        """What `bind_buffer` needs for batches of up to that many tokens."""
        angles = len(self._ropes) * self.shape.head_size
        per_token = 3 + angles + self._num_tables * (1 + max_sequence_pages)
        return static_buffer(tokens * per_token + TASK_COLUMNS * sum(self._max_tasks(tokens)), self.device)

    def bind_buffer(self, batch: Batch, buffer: Tensor | None) -> TritonForwardContext:
        """`buffer` is for CUDA graphs: batches of equally many tokens give `attend` and `rotate_and_store`
        the same launches, on the same addresses in it.
        """
        shape, pairs = self.shape, self.shape.head_size // 2
        inputs: list[np.ndarray] = [batch.tokens, batch.slots]
        inputs += [each[rope, :, :pairs] for rope in self._ropes for each in (batch.cos, batch.sin)]
        if (host_scales := query_scales(shape, batch.attention)) is not None:
            inputs.append(host_scales)
        plan, (tokens, slots, *angles) = self._plan(batch.attention, UNSHARDED, inputs, buffer)
        scales = None if host_scales is None else angles.pop()
        rotations = {
            rope: Rotation(cos, sin, scales)
            for rope, cos, sin in zip(self._ropes, angles[::2], angles[1::2], strict=True)
        }
        slots_by_table = slots.view(-1, self._num_tables).unbind(1)
        logits_plan, logits_indices = plan, None
        if len(batch.logits_indices) < len(batch.tokens):
            logits_plan, (logits_indices,) = self._plan(
                batch.logits_attention(), UNSHARDED, [batch.logits_indices]
            )

        def logits_rows(rows: Tensor) -> Tensor:
            return rows if logits_indices is None else rows[logits_indices]

        def store(layer: int, qkv: Tensor) -> Tensor:
            kind = shape.kind(layer)
            rotation, own_slots = rotations[kind.rope], slots_by_table[self._table_of_layer[layer]]
            if kind.kv_layer is None:
                rotate_and_store(qkv, rotation, own_slots, self._layers[layer], shape, self._pdl)
            else:
                cos, sin = (logits_rows(each.view(-1, pairs)) for each in (rotation.cos, rotation.sin))
                rotate_and_store(qkv, Rotation(cos, sin), None, None, shape, self._pdl)
            return qkv

        attend, attend_logits_rows = partial(self._attend, plan), partial(self._attend, logits_plan)
        return TritonForwardContext(tokens, store, logits_rows, attend, attend_logits_rows)

    def _plan(
        self,
        metadata: AttentionMetadata,
        shard: KVShard,
        other_inputs: list[np.ndarray],
        buffer: Tensor | None = None,
    ) -> tuple[AttentionPlan, list[Tensor]]:
        """Plan attention, and upload the plan in one copy with `other_inputs`, which are returned too."""
        if self.library and buffer is None:
            metadata, library_chunks, extra_partials = self.library.take_runs(metadata)
        else:
            library_chunks, extra_partials = [], np.zeros_like(metadata.query_lens)
        planner = plan_cascade if self.shares_prefix_reads and shard == UNSHARDED else plan_split_k
        plan = planner(metadata, self.shape.gqa_group, self._tiles, extra_partials)
        if buffer is not None:
            plan = plan.padded(*self._max_tasks(int(metadata.query_lens.sum())))
        # The page tables go last, because only their size varies among a graph's batches.
        plan_arrays = plan.decode_tasks, plan.prefill_tasks, plan.partial_starts, metadata.page_tables
        *uploaded, decode_tasks, prefill_tasks, partial_starts, page_tables = upload(
            [*other_inputs, *plan_arrays], self.device, buffer
        )
        launches = [
            AttentionLaunch(tasks, shard, tile, self.shape, self._num_tables)
            for tasks, tile in ((decode_tasks, self._tiles.decode), (prefill_tasks, self._tiles.prefill))
            if len(tasks)
        ]
        return AttentionPlan(
            launches, page_tables, library_chunks, partial_starts, plan.partial_starts
        ), uploaded

    def _max_tasks(self, tokens: int) -> tuple[int, int]:
        decode_tasks, prefill_tasks = max_tasks(tokens, self.shape.gqa_group, self._tiles)
        if self.shares_prefix_reads:
            prefill_tasks += max_prefix_tasks(tokens, self.shape.gqa_group, self._tiles)
        return decode_tasks, prefill_tasks

    def _attend(self, plan: AttentionPlan, layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
        out = qkv.new_empty(len(qkv), self.shape.heads * self.shape.head_size)
        self._fill_partials(plan, layer, qkv, self._layers[layer])
        merge_partials(self._partials, plan.partial_starts, out, None, self.shape, self._pdl, sinks)
        return out

    def _fill_partials(self, plan: AttentionPlan, layer: int, qkv: Tensor, kv: LayerKV) -> None:
        for launch in plan.launches:
            launch.run(
                qkv, kv, plan.page_tables, self._table_of_layer[layer], self._options[layer], self._partials
            )
        for chunk in plan.library_chunks:
            assert self.library
            self.library.attend_runs(chunk, qkv, kv, self._partials, plan.host_partial_starts, self.shape)
