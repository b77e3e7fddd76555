"""The kernel interface in plain torch: the oracle for the other backends, and the float32 path.

KV is stored as `tensor_pages.py` states. Attention runs block by block and merges the results, so that it
never builds the whole matrix of scores.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.kernels.attention_options import AttentionOptions, attention_options, query_scales
from longreach_engine.kernels.batch import AttentionMetadata, Batch
from longreach_engine.kernels.compact_weight import CompactWeight
from longreach_engine.kernels.hybrid import HybridKVCache
from longreach_engine.kernels.interface import (
    MIN_AMAX,
    UNSHARDED,
    Activation,
    AttentionState,
    ClampedSwiGLU,
    KVCache,
    KVShard,
    LinearWeights,
    NormWeights,
    Op,
    ResidualOp,
    ShardAttention,
    VocabularyOps,
)
from longreach_engine.kernels.moe import reference_moe
from longreach_engine.kernels.quantized_weight import Matrix
from longreach_engine.kernels.recurrence import reference_recurrence
from longreach_engine.kernels.tensor_pages import PoolPages, TensorPages, by_page, layer_views
from longreach_engine.layout import kv_layout
from longreach_engine.positions.grouped import GroupedPositions

_BLOCK = 8 * PAGE_SIZE  # the most queries, and the most keys, in one matrix of scores
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
    "sigmoid": torch.sigmoid,
}


def activate(activation: Activation, gate: Tensor, up: Tensor | None = None) -> Tensor:
    """activation(gate) * up"""
    if isinstance(activation, ClampedSwiGLU):
        gate = gate.clamp(max=activation.limit)
        activated = gate * torch.sigmoid(gate * activation.alpha)
        up = None if up is None else up.clamp(-activation.limit, activation.limit) + 1
    else:
        activated = _ACTIVATIONS[activation](gate)
    return activated if up is None else activated * up


def attention(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> AttentionState:
    """Grouped-query attention under a mask. The queries are already scaled.

    queries: [rows, KV heads, group, head size]; keys, values: [keys, KV heads, head size];
    visible: [rows, keys].
    """
    scores = torch.einsum("rhgd,khd->rhgk", queries.float(), keys.float())
    scores.masked_fill_(~visible[:, None, None], -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    finite_lse = lse.masked_fill(lse.isneginf(), 0)  # a row that sees no key gets zeros, not NaN
    probabilities = scores.sub_(finite_lse).exp_()
    return AttentionState(torch.einsum("rhgk,khd->rhgd", probabilities, values.float()), lse)


def merge(first: AttentionState, second: AttentionState) -> AttentionState:
    """Attention over two sets of keys, from attention over each (vLLM's merge_attn_states)."""
    second_share = torch.sigmoid(second.lse - first.lse).masked_fill(second.lse.isneginf(), 0)
    out = torch.lerp(first.out, second.out, second_share)
    return AttentionState(out, torch.logaddexp(first.lse, second.lse))


def with_sinks(state: AttentionState, sinks: Tensor | np.ndarray | None) -> Tensor:
    """The output, [rows, heads, head size], once each head's sink has taken its share of the softmax."""
    return state.out if sinks is None else state.out * (state.lse - torch.as_tensor(sinks)[:, None]).sigmoid()


def _apply_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """heads: [rows, heads, head size]; cos, sin: [rows, head size / 2]."""
    x, y = heads.float().chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat((x * cos - y * sin, y * cos + x * sin), dim=-1).to(heads.dtype)


def _quantize_heads(heads: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric int8 values, and a scale for each head."""
    scales = heads.float().abs().amax(-1, keepdim=True).clamp_min(MIN_AMAX) / 127
    return (heads / scales).round().to(torch.int8), scales


@dataclass(frozen=True)
class _SequenceKV:
    """One sequence's keys and values in one layer, as far as a KV shard holds them."""

    layer: list[Tensor]  # the KV and any scales, as [2, pages, token, head, ...]
    page_table: Tensor
    shard: KVShard

    def positions(self, start: int, stop: int) -> Tensor:
        """The positions in that range that the shard holds."""
        positions = torch.arange(start, stop)
        return positions[positions // PAGE_SIZE % self.shard.step == self.shard.first]

    def read(self, positions: Tensor) -> Tensor:
        """[keys or values, positions, KV heads, head size], dequantized."""
        pages = self.page_table[positions // PAGE_SIZE]
        kv, *scales = (tensor[:, pages, positions % PAGE_SIZE] for tensor in self.layer)
        return kv * scales[0] if scales else kv


def _regroup(queries: Tensor, positions: Tensor, key_block: int, options: AttentionOptions) -> Tensor:
    """The queries as they meet one block of keys under `--rope grouped`."""
    query_blocks = positions.numpy() // options.grouped_block
    score_scales = torch.from_numpy(options.score_scales[query_blocks])
    cos, sin = torch.from_numpy(options.rotations[options.page_shifts[query_blocks, key_block]]).unbind(1)
    return _apply_rope(queries * score_scales[:, None, None], cos, sin)


def _attend_key_blocks(
    queries: Tensor, positions: Tensor, kv: _SequenceKV, options: AttentionOptions
) -> Iterator[AttentionState]:
    """Causal attention of consecutive queries, [rows, heads, head size], over each block of keys in turn."""
    block_size = options.grouped_block or _BLOCK
    first_key = max(int(positions[0]) + 1 - options.sliding_window, 0)
    stop_key = int(positions[-1]) + 1
    for block in range(first_key // block_size, -(-stop_key // block_size)):
        block_queries = _regroup(queries, positions, block, options) if options.grouped_block else queries
        block_keys = kv.positions(block * block_size, min((block + 1) * block_size, stop_key))
        for key_positions in block_keys.split(_BLOCK):
            keys, values = kv.read(key_positions)
            distances = positions[:, None] - key_positions
            visible = (distances >= 0) & (distances < options.sliding_window)
            yield attention(block_queries.unflatten(1, (keys.shape[1], -1)), keys, values, visible)


@dataclass(frozen=True)
class _AttentionCache:
    shape: ModelShape
    layers: list[list[Tensor]]  # as in `_SequenceKV`
    layer_options: list[AttentionOptions]

    def bind(self, batch: Batch) -> "_ForwardContext":
        return _ForwardContext(self, batch)

    def shard_attention(self, metadata: AttentionMetadata, shard: KVShard) -> ShardAttention:
        return partial(self._attend, metadata, shard)

    def _attend(
        self,
        metadata: AttentionMetadata,
        shard: KVShard,
        layer: int,
        queries: Tensor,
        gathered: list[Tensor] | None,
    ) -> AttentionState:
        options, layer_kv = self.layer_options[layer], by_page(gathered) if gathered else self.layers[layer]
        scaled = queries.float().unflatten(1, (-1, self.shape.head_size)) * options.softmax_scale
        out, lse = torch.empty_like(scaled), scaled.new_empty(*scaled.shape[:2], 1)
        first_row = 0
        chunks = zip(metadata.context_lens, metadata.query_lens, metadata.table_offsets, strict=True)
        for context_len, query_len, table_offset in chunks:
            kv = _SequenceKV(layer_kv, torch.from_numpy(metadata.page_tables[table_offset:]).long(), shard)
            for positions in torch.arange(context_len, context_len + query_len).split(_BLOCK):
                rows = slice(first_row, first_row + len(positions))
                state = reduce(merge, _attend_key_blocks(scaled[rows], positions, kv, options))
                out[rows], lse[rows] = state.out.flatten(1, 2), state.lse.flatten(1, 2)
                first_row = rows.stop
        return AttentionState(out, lse)


@dataclass(frozen=True)
class _KVCache(_AttentionCache):
    pages: TensorPages
    shares_prefix_reads = False

    def gather_pages(self, layer: int, pages: np.ndarray) -> list[Tensor]:
        return self.pages.gather_pages(layer, pages)

    def prefault(self) -> bool:
        return False


class _ForwardContext:
    def __init__(self, cache: _AttentionCache, batch: Batch) -> None:
        self._cache = cache
        self._logits_indices = torch.from_numpy(batch.logits_indices)
        self._slots = torch.from_numpy(batch.slots).long()
        self._cos, self._sin = torch.from_numpy(batch.cos), torch.from_numpy(batch.sin)
        self._query_scales = query_scales(cache.shape, batch.attention)
        self.tokens = torch.from_numpy(batch.tokens)
        self.attend = partial(self._attend, batch.attention)
        self.attend_logits_rows = partial(self._attend, batch.logits_attention())

    def rotate_and_store(self, layer: int, qkv: Tensor) -> Tensor:
        shape, stored = self._cache.shape, self._cache.layers[layer]
        heads = qkv.unflatten(1, (-1, shape.head_size))
        kind = shape.kind(layer)
        cos, sin = self._cos[kind.rope], self._sin[kind.rope]
        if kind.kv_layer is not None:
            return _apply_rope(heads, self.logits_rows(cos), self.logits_rows(sin)).flatten(1)
        queries, keys, values = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        kv = torch.stack([_apply_rope(keys, cos, sin), values])
        for target, part in zip(stored, _quantize_heads(kv) if len(stored) == 2 else [kv], strict=True):
            target[:, self._slots // PAGE_SIZE, self._slots % PAGE_SIZE] = part
        queries = _apply_rope(queries, cos, sin).flatten(1)
        return queries if self._query_scales is None else queries.mul_(torch.from_numpy(self._query_scales))

    def logits_rows(self, rows: Tensor) -> Tensor:
        return rows[self._logits_indices]

    def _attend(
        self, metadata: AttentionMetadata, layer: int, queries: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        state = self._cache.shard_attention(metadata, UNSHARDED)(layer, queries, None)
        return with_sinks(state, sinks).flatten(1).to(queries.dtype)


class TorchLayers:
    """The ops that hold weights. A backend built on torch overrides those that it has faster kernels for."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._device = device

    def linear(self, weights: LinearWeights, norm: NormWeights | None) -> Op[Tensor]:
        if norm is None:
            return self._linear(weights)
        normalize, linear = self._norm(norm), self._linear(weights)
        return lambda x: linear(normalize(x))

    def merged_linear(self, parts: list[LinearWeights], norm: NormWeights | None) -> Op[Tensor]:
        stacks = LinearWeights.stack_alike(parts)
        if len(stacks) == 1:
            return self.linear(stacks[0], norm)
        normalize = self._norm(norm) if norm else None
        projections = [self.linear(stack, None) for stack in stacks]

        def forward(x: Tensor) -> Tensor:
            normed = normalize(x) if normalize else x
            return torch.cat([projection(normed) for projection in projections], dim=1)

        return forward

    def gated_linear(
        self, gate: LinearWeights | None, up: LinearWeights, norm: NormWeights | None, activation: Activation
    ) -> Op[Tensor]:
        normalize = self._norm(norm) if norm else None
        projections = [self.linear(part, None) for part in (gate, up) if part]

        def forward(x: Tensor) -> Tensor:
            x = normalize(x) if normalize else x
            return activate(activation, *(projection(x) for projection in projections))

        return forward

    def linear_add(self, weights: LinearWeights) -> ResidualOp[Tensor]:
        linear = self._linear(weights)
        return lambda x, residual: residual + linear(x)

    def norm_add(self, norm: NormWeights) -> ResidualOp[Tensor]:
        normalize = self._norm(norm)
        return lambda x, residual: residual + normalize(x)

    def qk_norm(self, norm: NormWeights) -> Op[Tensor]:
        normalize = self._norm(norm)

        def forward(qkv: Tensor) -> Tensor:
            heads = qkv[:, : norm.weight.numel()].unflatten(1, norm.weight.shape)
            heads.copy_(normalize(heads))
            return qkv

        return forward

    def gather(self, order: Tensor) -> Op[Tensor]:
        return partial(torch.index_select, dim=1, index=order.to(self._device))

    def constant(self, vector: Tensor) -> Tensor:
        return vector.to(self._device, torch.float32, copy=True)

    def embedding(self, table: Matrix) -> Op[Tensor]:
        return self._keep_matrix(table).__getitem__

    def vocabulary(
        self, embedding: Matrix, head: LinearWeights | None, norm: NormWeights
    ) -> VocabularyOps[Tensor]:
        table, normalize = self._keep_matrix(embedding), self._norm(norm)
        lm_head = self._linear(head) if head else lambda x: functional.linear(x, table[:])
        return VocabularyOps(
            embed=lambda tokens: table[tokens], logits=lambda x: lm_head(normalize(x)).float()
        )

    def _keep(self, weight: Tensor) -> Tensor:
        """Copy a weight to the device, since the original may be a view of a memory-mapped checkpoint."""
        is_quantized = weight.itemsize == 1
        dtype = weight.dtype if is_quantized else self._dtype
        return weight.to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)

    def _keep_matrix(self, matrix: Matrix) -> Tensor | CompactWeight:
        """Indexing either gives floats."""
        if isinstance(matrix, Tensor):
            return self._keep(matrix)
        return CompactWeight(matrix, self._dtype, self._device)

    def _linear(self, linear: LinearWeights) -> Op[Tensor]:
        bias = None if linear.bias is None else self._keep(linear.bias)
        weight = self._keep_matrix(linear.weight)
        return lambda x: functional.linear(x, weight[:], bias)

    def _norm(self, norm: NormWeights) -> Op[Tensor]:
        weight = norm.weight.float()

        def forward(x: Tensor) -> Tensor:
            normed = functional.rms_norm(x.float(), x.shape[-1:], eps=norm.epsilon)
            return (normed * weight).to(x.dtype)

        return forward


class ReferenceKernels(TorchLayers):
    flops_per_byte = 16
    moe = reference_moe
    recurrence = staticmethod(reference_recurrence)

    def __init__(self, shape: ModelShape, dtype: torch.dtype, quantized_kv: bool = False) -> None:
        super().__init__(dtype, torch.device("cpu"))
        self._shape = shape
        self._quantized_kv = quantized_kv

    def allocate_kv_cache(self, pages: int, grouping: GroupedPositions | None = None) -> KVCache[Tensor]:
        shape, dtype, quantized = self._shape, self._dtype, self._quantized_kv
        if (layout := kv_layout(shape, dtype.itemsize, quantized)).is_uniform:
            storage = TensorPages(shape, pages, dtype, quantized, self._device)
            layers = [by_page(storage.layer(layer)) for layer in range(shape.layers)]
            return _KVCache(shape, layers, attention_options(shape, grouping, np.asarray), storage)

        def attention_cache(own: ModelShape, layers: list[Tensor]) -> _AttentionCache:
            views = [layer_views(layer, own, dtype, quantized) for layer in layers]
            return _AttentionCache(own, views, attention_options(own, grouping, np.asarray))

        pool = PoolPages(torch.empty(pages, layout.page_bytes, dtype=torch.uint8))
        return HybridKVCache(shape, layout, pool, attention_cache, absolute_positions=bool(grouping))
