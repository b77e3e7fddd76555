"""The kernel interface in plain torch: the oracle for the other backends, and the float32 path."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.kernels.batch import AttentionMetadata, Batch
from longreach_engine.kernels.interface import (
    MIN_AMAX,
    UNSHARDED,
    Activation,
    AttentionState,
    KVShard,
    LinearWeights,
    NormWeights,
    ShardAttention,
    VocabularyOps,
)
from longreach_engine.kernels.moe import cpu_moe
from longreach_engine.kernels.tensor_pages import TensorPages
from longreach_engine.positions.grouped import GroupedPositions

_BLOCK = 8 * PAGE_SIZE  # queries and keys in one piece of attention, which bounds its memory
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
}


def attention(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> AttentionState:
    """queries, scaled: [rows, KV heads, group, size]; keys, values: [keys, KV heads, size]."""
    scores = torch.einsum("rhgd,khd->rhgk", queries.float(), keys.float())
    scores.masked_fill_(~visible[:, None, None], -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    weights = scores.sub_(lse.masked_fill(lse.isneginf(), 0)).exp_()
    return AttentionState(torch.einsum("rhgk,khd->rhgd", weights, values.float()), lse)


def merge(first: AttentionState, second: AttentionState) -> AttentionState:
    """Attention over two sets of keys, from attention over each."""
    share = torch.sigmoid(second.lse - first.lse).masked_fill(second.lse.isneginf(), 0)
    return AttentionState(torch.lerp(first.out, second.out, share), torch.logaddexp(first.lse, second.lse))


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """heads: [rows, heads, size]; cos, sin: [rows, 1, size / 2]."""
    x, y = heads.float().chunk(2, dim=-1)
    return torch.cat((x * cos - y * sin, y * cos + x * sin), dim=-1).to(heads.dtype)


class _ForwardContext:
    def __init__(self, batch: Batch, memory: "_KVCache") -> None:
        self._memory, self._logits_indices = memory, torch.from_numpy(batch.logits_indices)
        self._slots = torch.from_numpy(batch.slots).long()
        self._angles = torch.from_numpy(np.stack([batch.cos, batch.sin], 1))[..., None, :]
        self.tokens = torch.from_numpy(batch.tokens)
        self.attend = partial(self._attend, batch.attention)
        self.attend_logits_rows = partial(self._attend, batch.logits_attention())

    def rotate_and_store(self, layer: int, qkv: Tensor) -> Tensor:
        shape, pages = self._memory.shape, self._memory.pages
        heads, angles = qkv.unflatten(1, (-1, shape.head_size)), self._angles[shape.kind(layer).rope]
        queries, keys, values = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        both = torch.stack([rotate(keys, *angles), values])
        if pages.scales is not None:
            scales = both.float().abs().amax(-1, keepdim=True).clamp_min(MIN_AMAX) / 127
            pages.scales[layer, :, self._slots], both = scales, (both / scales).round().to(torch.int8)
        pages.kv[layer, :, self._slots] = both
        return rotate(queries, *angles).flatten(1)

    def logits_rows(self, rows: Tensor) -> Tensor:
        return rows[self._logits_indices]

    def _attend(self, metadata: AttentionMetadata, layer: int, queries: Tensor) -> Tensor:
        return self._memory.attend(metadata, UNSHARDED, layer, queries, None).out.flatten(1).to(queries.dtype)


@dataclass(frozen=True)
class _KVCache:
    shape: ModelShape
    pages: TensorPages
    grouping: GroupedPositions | None
    shares_prefix_reads = False

    def bind(self, batch: Batch) -> _ForwardContext:
        return _ForwardContext(batch, self)

    def shard_attention(self, metadata: AttentionMetadata, shard: KVShard) -> ShardAttention:
        return partial(self.attend, metadata, shard)

    def gather_pages(self, layer: int, pages: np.ndarray) -> list[Tensor]:
        return self.pages.gather_pages(layer, pages)

    def prefault(self) -> bool:
        return False

    def attend(
        self,
        metadata: AttentionMetadata,
        shard: KVShard,
        layer: int,
        queries: Tensor,
        packed: list[Tensor] | None,
    ) -> AttentionState:
        heads = queries.float().unflatten(1, (-1, self.shape.head_size)) * self.shape.softmax_scale
        out, lse, row = torch.empty_like(heads), heads.new_empty(*heads.shape[:2], 1), 0
        for start, count, offset in zip(
            metadata.context_lens, metadata.query_lens, metadata.table_offsets, strict=True
        ):
            table = torch.from_numpy(metadata.page_tables[offset:]).long()
            for positions in torch.arange(start, start + count).split(_BLOCK):
                rows = slice(row, row := row + len(positions))
                pieces = self._pieces(
                    layer, heads[rows], positions, table, shard, packed or self.pages.layer(layer)
                )
                out[rows], lse[rows] = (each.flatten(1, 2) for each in reduce(merge, pieces))
        return AttentionState(out, lse)

    def _pieces(
        self, layer: int, heads: Tensor, positions: Tensor, table: Tensor, shard: KVShard, kv: list[Tensor]
    ) -> Iterator[AttentionState]:
        kind = self.shape.kind(layer)
        grouping = self.grouping if self.grouping and self.grouping.applies_to(kind) else None
        size = grouping.block if grouping else _BLOCK
        if grouping:
            heads = heads * torch.from_numpy(grouping.score_scales)[positions // size, None, None]
        for block in range(
            max(int(positions[0]) + 1 - kind.sliding_window, 0) // size, int(positions[-1]) // size + 1
        ):
            turned = heads
            if grouping:
                shifts = grouping.page_shifts[positions.numpy() // size, block]
                turned = rotate(heads, *torch.from_numpy(grouping.rotations[shifts])[:, :, None].unbind(1))
            seen = torch.arange(block * size, min((block + 1) * size, int(positions[-1]) + 1))
            for past in seen[seen // PAGE_SIZE % shard.step == shard.first].split(_BLOCK):
                slots = table[past // PAGE_SIZE] * PAGE_SIZE + past % PAGE_SIZE
                keys, values = reduce(torch.mul, (each[:, slots] for each in kv))
                distances = positions[:, None] - past
                visible = (distances >= 0) & (distances < kind.sliding_window)
                yield attention(turned.unflatten(1, (self.shape.kv_heads, -1)), keys, values, visible)


class TorchLayers:
    """The layers that hold weights. A backend on torch replaces those that it can do better."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device

    def linear(self, weights: LinearWeights, norm: NormWeights | None) -> Callable[[Tensor], Tensor]:
        if norm is None:
            return self._linear(weights)
        normed, linear = self._norm(norm), self._linear(weights)
        return lambda x: linear(normed(x))

    def gated_linear(
        self, gate: LinearWeights, up: LinearWeights, norm: NormWeights, activation: Activation
    ) -> Callable[[Tensor], Tensor]:
        normed = self._norm(norm)
        gate_of = self._linear(gate)
        up_of = self._linear(up)
        activate = _ACTIVATIONS[activation]
        return lambda x: activate(gate_of(y := normed(x))) * up_of(y)

    def norm_add(self, norm: NormWeights) -> Callable[[Tensor, Tensor], Tensor]:
        normed = self._norm(norm)
        return lambda x, residual: residual + normed(x)

    def qk_norm(self, norm: NormWeights) -> Callable[[Tensor], Tensor]:
        normed = self._norm(norm)

        def apply(qkv: Tensor) -> Tensor:
            heads = qkv[:, : norm.weight.numel()].unflatten(1, norm.weight.shape)
            heads.copy_(normed(heads))
            return qkv

        return apply

    def linear_add(self, weights: LinearWeights) -> Callable[[Tensor, Tensor], Tensor]:
        linear = self._linear(weights)
        return lambda x, residual: residual + linear(x)

    def vocabulary(
        self, embedding: Tensor, head: LinearWeights | None, norm: NormWeights
    ) -> VocabularyOps[Tensor]:
        table, normed = self._keep(embedding), self._norm(norm)
        score = self._linear(head) if head else partial(functional.linear, weight=table)
        return VocabularyOps(lambda tokens: table[tokens], lambda x: score(normed(x)).float())

    def _keep(self, weight: Tensor) -> Tensor:
        """A copy, since the original may be a view of a file."""
        dtype = weight.dtype if weight.itemsize == 1 else self._dtype
        return weight.to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)

    def _linear(self, weights: LinearWeights) -> Callable[[Tensor], Tensor]:
        weight, bias = self._keep(weights.weight), None if weights.bias is None else self._keep(weights.bias)
        if weights.scales is None:
            return partial(functional.linear, weight=weight, bias=bias)
        return partial(self._multiply_quantized, weight, weights.scales.to(self._device), bias)

    def _multiply_quantized(self, weight: Tensor, scales: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
        return functional.linear(x, weight.to(x.dtype).mul_(scales[:, None]), bias)

    def _norm(self, norm: NormWeights) -> Callable[[Tensor], Tensor]:
        weight = norm.weight.float()
        return lambda x: (functional.rms_norm(x.float(), x.shape[-1:], eps=norm.epsilon) * weight).to(x.dtype)


class ReferenceKernels(TorchLayers):
    flops_per_byte = 16
    moe = cpu_moe

    def __init__(self, shape: ModelShape, dtype: torch.dtype, quantized_kv: bool = False) -> None:
        super().__init__(dtype, torch.device("cpu"))
        self._shape, self._quantized_kv = shape, quantized_kv

    def allocate_kv_cache(self, pages: int, grouping: GroupedPositions | None = None) -> _KVCache:
        return _KVCache(
            self._shape,
            TensorPages(self._shape, pages, self._dtype, self._quantized_kv, self._device),
            grouping,
        )
