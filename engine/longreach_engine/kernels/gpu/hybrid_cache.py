"""The KV cache on the GPU, of a model with several kinds of layer. Its pool is that of `kernels/hybrid.py`.

A group can have a dozen page tables, so its attention is planned and uploaded once for all of them.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from longreach_engine.config import ModelShape
from longreach_engine.kernels.batch import Batch
from longreach_engine.kernels.gpu.layout import LayerKV, Partials
from longreach_engine.kernels.gpu.paged_attention import PagedAttention
from longreach_engine.kernels.gpu.recurrence.plan import allocate_plan_buffer, upload_plan
from longreach_engine.kernels.gpu.split_k import max_partials
from longreach_engine.kernels.gpu.tiles import AttentionTiles
from longreach_engine.kernels.hybrid import (
    NEVER_TRIMMED,
    HybridForwardContext,
    Place,
    layer_bytes,
    state_segments,
    window_tables,
)
from longreach_engine.kernels.interface import ForwardContext
from longreach_engine.kernels.tensor_pages import TensorPool, layer_views
from longreach_engine.layout import kv_layout
from longreach_engine.positions.grouped import GroupedPositions


class TritonHybridKVCache:
    shares_prefix_reads = False  # only the full-attention layers do

    def __init__(
        self,
        shape: ModelShape,
        pages: TensorPool,
        dtype: torch.dtype,
        quantized: bool,
        max_batch_tokens: int,
        choose_tiles: Callable[[ModelShape], AttentionTiles],
        grouping: GroupedPositions | None,
    ) -> None:
        self.shape, self.pages, self.device = shape, pages, pages.pool.device
        self._layout = layout = kv_layout(shape, dtype.itemsize, quantized)
        self._alignment = NEVER_TRIMMED if grouping else 1
        self._floats = pages.pool.view(torch.float32)
        # One layer runs at a time, so the groups share split-K's workspace.
        alike = (shape.of_layers([group.layers_by_page[0][0]]) for group in layout.attention)
        count = max(max_partials(max_batch_tokens, own.gqa_group, choose_tiles(own)) for own in alike)
        partials = Partials.allocate(count, shape, self.device)

        self.groups: list[PagedAttention] = []
        self._places: dict[int, Place] = {}
        for group in layout.attention:
            by_table = [layer_bytes(shape, group, stored, pages.pool) for stored in group.layers_by_page]
            views = {layer: view for table in by_table for layer, view in table.items()}
            self._places |= {layer: Place(len(self.groups), index) for index, layer in enumerate(views)}
            own = shape.of_layers(list(views))
            layers = [LayerKV.unstack(layer_views(view, own, dtype, quantized)) for view in views.values()]
            tables = [index for index, table in enumerate(by_table) for _ in table]
            self.groups.append(PagedAttention(own, layers, tables, partials, choose_tiles(own), grouping))

    def allocate_static_inputs(self, tokens: int, max_sequence_pages: int) -> list[Tensor]:
        """The buffers that CUDA graphs of up to that many tokens read their batches from."""
        buffers = [group.allocate_buffer(tokens, max_sequence_pages) for group in self.groups]
        if state := self._layout.state:
            buffers.append(allocate_plan_buffer(tokens, state.pages, self.device))
        return buffers

    def bind(self, batch: Batch, static_inputs: list[Tensor] | None = None) -> HybridForwardContext[Tensor]:
        buffers = iter(static_inputs or ())
        contexts: list[ForwardContext[Tensor]] = [
            group.bind_buffer(self._group_batch(batch, index), next(buffers, None))
            for index, group in enumerate(self.groups)
        ]
        state, plan = self._layout.state, None
        if state:
            plan = upload_plan(state_segments(batch, state), self.device, next(buffers, None))
        return HybridForwardContext(self._places, contexts, state, self._floats, plan)

    def prefault(self) -> bool:
        return False

    def _group_batch(self, batch: Batch, group: int) -> Batch:
        """The batch as a group's `PagedAttention` takes it."""
        if group == 0:
            return batch
        windows = [own.windows[group - 1] if own else None for own in batch.group_pages]
        tables = window_tables(batch, windows, self._layout.attention[group].pages, self._alignment)
        page_tables = np.stack([metadata.page_tables for _, metadata in tables], axis=1)
        slots = np.stack([slots for slots, _ in tables], axis=1)
        return replace(batch, slots=slots, attention=replace(tables[0][1], page_tables=page_tables))
