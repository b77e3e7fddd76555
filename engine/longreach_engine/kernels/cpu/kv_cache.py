"""The Numba backend's KV cache, and a batch bound to it."""

import math
from typing import Any

import numpy as np
import torch

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.kernels.attention_options import attention_options, query_scales
from longreach_engine.kernels.batch import AttentionMetadata, Batch
from longreach_engine.kernels.cpu.attention import paged_attention
from longreach_engine.kernels.cpu.kv_write import rotate_and_store, rotate_queries
from longreach_engine.kernels.cpu.memory import BFloats, Floats, fault_in
from longreach_engine.kernels.cpu.pages import RUN_PAGES, ArrayPages
from longreach_engine.kernels.cpu.softmax import apply_sinks
from longreach_engine.kernels.cpu.tasks import plan_attention
from longreach_engine.kernels.interface import UNSHARDED, AttentionState, KVShard, ShardAttention
from longreach_engine.positions.grouped import GroupedPositions

_PREFAULT_BYTES = 192 << 20  # how far past the last page in use the KV memory is faulted in


class NumbaAttentionCache:
    def __init__(
        self, shape: ModelShape, layers: list[BFloats], threads: int, grouping: GroupedPositions | None
    ) -> None:
        self.shape, self.layers, self.threads = shape, layers, threads
        # Plain tuples, which is how `paged_attention` takes them.
        self.layer_options = [tuple(options) for options in attention_options(shape, grouping, np.asarray)]

    def bind(self, batch: Batch) -> "_ForwardContext":
        return _ForwardContext(self, batch)


class NumbaKVCache(NumbaAttentionCache):
    shares_prefix_reads = True

    def __init__(
        self, shape: ModelShape, pages: ArrayPages, threads: int, grouping: GroupedPositions | None
    ) -> None:
        super().__init__(shape, list(pages.kv), threads, grouping)
        self.pages = pages
        self._last_run_used = 0
        self._prefaults_done = 0

    def bind(self, batch: Batch) -> "_ForwardContext":
        last_run = int(batch.slots.max(initial=0)) // (RUN_PAGES * PAGE_SIZE)
        self._last_run_used = max(self._last_run_used, last_run)
        return _ForwardContext(self, batch)

    def shard_attention(self, metadata: AttentionMetadata, shard: KVShard) -> ShardAttention:
        return _PlannedAttention(self, metadata, shard).attend_shard

    def gather_pages(self, layer: int, pages: np.ndarray) -> list[torch.Tensor]:
        runs = -(-len(pages) // RUN_PAGES)
        page_ids = np.resize(pages, (runs, 1, RUN_PAGES))  # repeats pages to fill the last run
        kv_heads = np.arange(self.shape.kv_heads)[:, None]
        gathered = self.layers[layer][page_ids // RUN_PAGES, kv_heads, page_ids % RUN_PAGES]
        return [torch.from_numpy(gathered.view(np.uint8))]

    def prefault(self) -> bool:
        """Fault in one layer of one run. In a VM, a page's first write can take longer than a whole step."""
        run, layer = divmod(self._prefaults_done, len(self.layers))
        runs_ahead = _PREFAULT_BYTES // self.pages.kv[:, 0].nbytes
        if run >= min(self._last_run_used + runs_ahead, len(self.layers[layer])):
            return False
        fault_in(self.layers[layer][run])
        self._prefaults_done += 1
        return True


class _PlannedAttention:
    """Attention for one batch, planned once and then run for each layer."""

    def __init__(self, cache: NumbaAttentionCache, metadata: AttentionMetadata, shard: KVShard) -> None:
        plan = plan_attention(metadata, cache.shape, cache.threads, shard)
        self._cache = cache
        self._plan: tuple[Any, ...] = tuple(plan)
        self._lse = plan.lse
        self._width = cache.shape.heads * cache.shape.head_size

    def attend(self, layer: int, qkv: Floats, sinks: Floats | None = None) -> Floats:
        cache = self._cache
        out = np.empty((len(qkv), self._width), np.float32)
        paged_attention(qkv, cache.layers[layer], cache.layer_options[layer], self._plan, out, cache.threads)
        if sinks is not None:
            apply_sinks(out, self._lse, sinks)
        return out

    def attend_shard(
        self, layer: int, queries: torch.Tensor, gathered: list[torch.Tensor] | None
    ) -> AttentionState:
        cache = self._cache
        kv = gathered[0].numpy().view(np.uint16) if gathered else cache.layers[layer]
        out = np.zeros(queries.shape, np.float32)
        paged_attention(queries.numpy(), kv, cache.layer_options[layer], self._plan, out, cache.threads)
        natural_lse = self._lse[..., None] * np.float32(math.log(2))
        by_head = torch.from_numpy(out).unflatten(1, (cache.shape.heads, -1))
        return AttentionState(by_head, torch.from_numpy(natural_lse))


class _ForwardContext:
    def __init__(self, cache: NumbaAttentionCache, batch: Batch) -> None:
        self._cache = cache
        self._batch = batch
        self._cos_sin = list(zip(batch.cos, batch.sin, strict=True))  # for each RoPE config
        self._query_scales = query_scales(cache.shape, batch.attention)
        self.tokens = batch.tokens
        self.attend = self.attend_logits_rows = _PlannedAttention(cache, batch.attention, UNSHARDED).attend
        if len(batch.logits_indices) < len(batch.tokens):
            self.attend_logits_rows = _PlannedAttention(cache, batch.logits_attention(), UNSHARDED).attend

    def rotate_and_store(self, layer: int, qkv: Floats) -> Floats:
        shape = self._cache.shape
        kind = shape.kind(layer)
        cos, sin = self._cos_sin[kind.rope]
        if kind.kv_layer is not None:
            rotate_queries(qkv, self.logits_rows(cos), self.logits_rows(sin))
            return qkv
        rotate_and_store(qkv, cos, sin, self._batch.slots, self._cache.layers[layer])
        if self._query_scales is not None:
            qkv[:, : shape.heads * shape.head_size] *= self._query_scales
        return qkv

    def logits_rows(self, rows: Floats) -> Floats:
        return rows[self._batch.logits_indices]
