"""The KV cache of a model with several kinds of layer, on any backend.

    pool    [page][bytes]    a page holds some layers of one attention group, or some records of a state

Attention needs nothing new from a backend. Each page of a group's entry has a page table of its own, and
the layers in that page are a small uniform model, whose KV cache is a strided view of the pool.
"""

from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.kernels.batch import AttentionMetadata, Batch
from longreach_engine.kernels.interface import Activations, AttentionCache, ForwardContext
from longreach_engine.kernels.recurrence import NO_STATE, LayerState, Segments
from longreach_engine.kernels.tensor_pages import PoolPages
from longreach_engine.layout import AttentionGroup, KVLayout, StateGroup
from longreach_engine.plan import GroupPages, Window

# A window's page table starts at a multiple of this many spans, so that the CPU's attention, which sums in
# segments of that length, gives the same bits wherever the window starts.
TABLE_ALIGNMENT = 32
NEVER_TRIMMED = 2**31  # the alignment of tables that start at the sequence's first span


class Place(NamedTuple):
    table: int  # an index into the caches
    layer: int  # in that cache


class HybridKVCache(Generic[Activations]):
    shares_prefix_reads = False

    def __init__(
        self,
        shape: ModelShape,
        layout: KVLayout,
        pages: PoolPages,
        attention_cache: Callable[[ModelShape, list[Tensor]], AttentionCache[Activations]],
        absolute_positions: bool,
    ) -> None:
        """`attention_cache` takes a shape, and the bytes of each of its layers as [pages, layer bytes].

        `absolute_positions` is for `--rope grouped`, whose attention needs more than distances.
        """
        self.shape, self.layout, self.pages = shape, layout, pages
        self.caches: list[AttentionCache[Activations]] = []
        self.places: dict[int, Place] = {}
        self._head_sizes: list[int] = []
        self._alignment = NEVER_TRIMMED if absolute_positions else TABLE_ALIGNMENT
        for group in layout.attention:
            for stored in group.layers_by_page:
                views = layer_bytes(shape, group, stored, pages.pool)
                self.places |= {layer: Place(len(self.caches), index) for index, layer in enumerate(views)}
                own_shape = shape.of_layers(list(views))
                self.caches.append(attention_cache(own_shape, list(views.values())))
                self._head_sizes.append(own_shape.head_size)

    def bind(self, batch: Batch) -> "HybridForwardContext[Activations]":
        contexts = [
            cache.bind(own) for cache, own in zip(self.caches, self.table_batches(batch), strict=True)
        ]
        segments = state_segments(batch, self.layout.state) if self.layout.state else None
        return HybridForwardContext(self.places, contexts, self.layout.state, self.pages.floats, segments)

    def prefault(self) -> bool:
        return False

    def table_batches(self, batch: Batch) -> Iterator[Batch]:
        """The batch as each of `caches` sees it."""
        tables = [(batch.slots, batch.attention)]
        for index, group in enumerate(self.layout.attention[1:]):
            windows = [own.windows[index] if own else None for own in batch.group_pages]
            tables += window_tables(batch, windows, group.pages, self._alignment)
        angles = {
            size: [np.ascontiguousarray(each[:, :, : size // 2]) for each in (batch.cos, batch.sin)]
            for size in set(self._head_sizes)
        }
        for (slots, attention), size in zip(tables, self._head_sizes, strict=True):
            cos, sin = angles[size]
            yield replace(batch, slots=slots, attention=attention, cos=cos, sin=sin)


class HybridForwardContext(Generic[Activations]):
    def __init__(
        self,
        places: dict[int, Place],
        contexts: list[ForwardContext[Activations]],
        state: StateGroup | None,
        state_pool: Any,
        segments: Any,
    ) -> None:
        """The last two are as in `LayerState`."""
        self._places, self._state = places, state
        self._contexts: list[ForwardContext[Activations]] = contexts
        self._state_pool, self._segments = state_pool, segments
        self.tokens = contexts[0].tokens

    def logits_rows(self, rows: Activations) -> Activations:
        return self._contexts[0].logits_rows(rows)

    def rotate_and_store(self, layer: int, qkv: Activations) -> Activations:
        table, own_layer = self._places[layer]
        return self._contexts[table].rotate_and_store(own_layer, qkv)

    def attend(self, layer: int, queries: Activations, sinks: Activations | None = None) -> Activations:
        table, own_layer = self._places[layer]
        return self._contexts[table].attend(own_layer, queries, sinks)

    def attend_logits_rows(
        self, layer: int, queries: Activations, sinks: Activations | None = None
    ) -> Activations:
        table, own_layer = self._places[layer]
        return self._contexts[table].attend_logits_rows(own_layer, queries, sinks)

    def state(self, layer: int) -> LayerState:
        assert self._state and self._segments
        first_record = self._state.layers.index(layer) * self._state.records_per_layer
        return LayerState(self._state_pool, self._segments, first_record, self._state.records_per_page)


def layer_bytes(
    shape: ModelShape, group: AttentionGroup, stored: tuple[int, ...], pool: Tensor
) -> dict[int, Tensor]:
    """[pages, layer bytes] for the layers in one page of an entry, and for those that share their KV."""
    views = dict(zip(stored, pool.split(group.layer_bytes, dim=1), strict=False))
    for layer in range(shape.layers):
        if (owner := shape.kind(layer).kv_layer) in stored:
            views[layer] = views[owner]
    return views


def _dummy_page(batch: Batch, chunk: int) -> "array[int]":
    """A chunk of no request has no pages in the other groups, and writes all of it to its first page."""
    return array("i", [batch.attention.page_tables[batch.attention.table_offsets[chunk]]])


def window_tables(
    batch: Batch, windows: list[Window | None], pages: int, alignment: int
) -> list[tuple[NDArray[np.int32], AttentionMetadata]]:
    """Slots and metadata for each page of a group's entries. Positions count from the table's start."""
    every, skipped, parts = batch.attention, [], []
    for chunk, window in enumerate(windows):
        if window is None:
            spans = (every.context_lens[chunk] + every.query_lens[chunk] - 1) // PAGE_SIZE + 1
            window = Window(0, _dummy_page(batch, chunk) * (pages * spans))
        padding = window.first_span % alignment  # no query sees these entries
        skipped.append((window.first_span - padding) * PAGE_SIZE)
        parts.append(window.pages[:pages] * padding + window.pages)
    lengths = np.array([len(part) // pages for part in parts], np.int32)
    tables = np.ascontiguousarray(np.frombuffer(bytearray().join(parts), np.int32).reshape(-1, pages).T)
    context_lens, offsets = (
        every.context_lens - np.array(skipped, np.int32),
        lengths.cumsum(dtype=np.int32) - lengths,
    )
    by_table = [AttentionMetadata(context_lens, every.query_lens, offsets, table) for table in tables]
    positions = by_table[0].positions()
    entries = offsets.repeat(every.query_lens) + positions // PAGE_SIZE
    slots = np.ascontiguousarray(tables[:, entries] * PAGE_SIZE + positions % PAGE_SIZE)
    return list(zip(slots, by_table, strict=True))


def state_segments(batch: Batch, group: StateGroup) -> Segments:
    """As NumPy arrays. A batch of decodes has one segment for each, as CUDA graphs need."""
    row_starts, sources, continues = [0], [], []
    targets: list[array[int]] = []
    no_state = array("i", [NO_STATE] * group.pages)
    chunks = zip(batch.attention.context_lens.tolist(), batch.attention.query_lens.tolist(), strict=True)
    own: GroupPages | None
    for chunk, ((start, rows), own) in enumerate(zip(chunks, batch.group_pages, strict=True)):
        first_row, update = row_starts[-1], own and own.state
        source = (update and update.source) or no_state
        for stop, target in (
            update.targets if update else [(start + rows, _dummy_page(batch, chunk) * group.pages)]
        ):
            continues.append(bool(targets) and source == targets[-1])
            row_starts.append(first_row + stop - start)
            sources.append(source)
            targets.append(source := target)
    source_pages, target_pages = (
        np.frombuffer(bytearray().join(states), np.int32).reshape(-1, group.pages)
        for states in (sources, targets)
    )
    return Segments(np.array(row_starts, np.int32), source_pages, target_pages, np.array(continues, np.int32))
