"""The kernel interface in plain torch: the oracle for the other backends, and the float32 path."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.kernels.batch import Batch, Spans
from longreach_engine.kernels.experts import host_mixture
from longreach_engine.kernels.interface import (
    LEAST_PEAK,
    WHOLE,
    Activation,
    Attended,
    Dense,
    Norm,
    Stripe,
    StripeAttention,
    Vocabulary,
)
from longreach_engine.kernels.slots import Slots
from longreach_engine.positions.grouped import Grouping

_BLOCK = 8 * PAGE_SIZE  # queries and keys in one piece of attention, which bounds its memory
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
}


def attention(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Attended:
    """queries, scaled: [rows, KV heads, group, size]; keys, values: [keys, KV heads, size]."""
    scores = torch.einsum("rhgd,khd->rhgk", queries.float(), keys.float())
    scores.masked_fill_(~visible[:, None, None], -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    weights = scores.sub_(lse.masked_fill(lse.isneginf(), 0)).exp_()
    return Attended(torch.einsum("rhgk,khd->rhgd", weights, values.float()), lse)


def merge(first: Attended, second: Attended) -> Attended:
    """Attention over two sets of keys, from attention over each."""
    share = torch.sigmoid(second.lse - first.lse).masked_fill(second.lse.isneginf(), 0)
    return Attended(torch.lerp(first.out, second.out, share), torch.logaddexp(first.lse, second.lse))


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """heads: [rows, heads, size]; cos, sin: [rows, 1, size / 2]."""
    x, y = heads.float().chunk(2, dim=-1)
    return torch.cat((x * cos - y * sin, y * cos + x * sin), dim=-1).to(heads.dtype)


class _Step:
    def __init__(self, batch: Batch, memory: "_KVMemory") -> None:
        self._memory, self._wanted_rows = memory, torch.from_numpy(batch.wanted_rows)
        self._slots = torch.from_numpy(batch.slots).long()
        self._angles = torch.from_numpy(np.stack([batch.cos, batch.sin], 1))[..., None, :]
        self.tokens = torch.from_numpy(batch.tokens)
        self.attend = partial(self._attend, batch.spans)
        self.attend_wanted = partial(self._attend, batch.wanted_spans())

    def store(self, layer: int, qkv: Tensor) -> Tensor:
        shape, pages = self._memory.shape, self._memory.pages
        heads, angles = qkv.unflatten(1, (-1, shape.head_size)), self._angles[shape.kind(layer).rotary]
        queries, keys, values = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        both = torch.stack([rotate(keys, *angles), values])
        if pages.scales is not None:
            scales = both.float().abs().amax(-1, keepdim=True).clamp_min(LEAST_PEAK) / 127
            pages.scales[layer, :, self._slots], both = scales, (both / scales).round().to(torch.int8)
        pages.kv[layer, :, self._slots] = both
        return rotate(queries, *angles).flatten(1)

    def wanted(self, rows: Tensor) -> Tensor:
        return rows[self._wanted_rows]

    def _attend(self, spans: Spans, layer: int, queries: Tensor) -> Tensor:
        return self._memory.attend(spans, WHOLE, layer, queries, None).out.flatten(1).to(queries.dtype)


@dataclass(frozen=True)
class _KVMemory:
    shape: ModelShape
    pages: Slots
    grouping: Grouping | None
    shares_reads = False

    def bind(self, batch: Batch) -> _Step:
        return _Step(batch, self)

    def stripe_attention(self, spans: Spans, stripe: Stripe) -> StripeAttention:
        return partial(self.attend, spans, stripe)

    def pack(self, layer: int, pages: np.ndarray) -> list[Tensor]:
        return self.pages.pack(layer, pages)

    def prepare(self) -> bool:
        return False

    def attend(
        self, spans: Spans, stripe: Stripe, layer: int, queries: Tensor, packed: list[Tensor] | None
    ) -> Attended:
        heads = queries.float().unflatten(1, (-1, self.shape.head_size)) * self.shape.score_scale
        out, lse, row = torch.empty_like(heads), heads.new_empty(*heads.shape[:2], 1), 0
        for start, count, offset in zip(spans.starts, spans.counts, spans.offsets, strict=True):
            table = torch.from_numpy(spans.tables[offset:]).long()
            for positions in torch.arange(start, start + count).split(_BLOCK):
                rows = slice(row, row := row + len(positions))
                pieces = self._pieces(
                    layer, heads[rows], positions, table, stripe, packed or self.pages.layer(layer)
                )
                out[rows], lse[rows] = (each.flatten(1, 2) for each in reduce(merge, pieces))
        return Attended(out, lse)

    def _pieces(
        self, layer: int, heads: Tensor, positions: Tensor, table: Tensor, stripe: Stripe, kv: list[Tensor]
    ) -> Iterator[Attended]:
        kind = self.shape.kind(layer)
        grouping = self.grouping if self.grouping and self.grouping.applies_to(kind) else None
        size = grouping.block if grouping else _BLOCK
        if grouping:
            heads = heads * torch.from_numpy(grouping.gains)[positions // size, None, None]
        for block in range(
            max(int(positions[0]) + 1 - kind.reach, 0) // size, int(positions[-1]) // size + 1
        ):
            turned = heads
            if grouping:
                shifts = grouping.shifts[positions.numpy() // size, block]
                turned = rotate(heads, *torch.from_numpy(grouping.turns[shifts])[:, :, None].unbind(1))
            seen = torch.arange(block * size, min((block + 1) * size, int(positions[-1]) + 1))
            for past in seen[seen // PAGE_SIZE % stripe.step == stripe.first].split(_BLOCK):
                slots = table[past // PAGE_SIZE] * PAGE_SIZE + past % PAGE_SIZE
                keys, values = reduce(torch.mul, (each[:, slots] for each in kv))
                distances = positions[:, None] - past
                visible = (distances >= 0) & (distances < kind.reach)
                yield attention(turned.unflatten(1, (self.shape.kv_heads, -1)), keys, values, visible)


class TorchLayers:
    """The layers that hold weights. A backend on torch replaces those that it can do better."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device

    def projection(self, dense: Dense, norm: Norm | None) -> Callable[[Tensor], Tensor]:
        if norm is None:
            return self._linear(dense)
        normed, linear = self._norm(norm), self._linear(dense)
        return lambda x: linear(normed(x))

    def gated_projection(
        self, gate: Dense, up: Dense, norm: Norm, activation: Activation
    ) -> Callable[[Tensor], Tensor]:
        normed = self._norm(norm)
        gate_of = self._linear(gate)
        up_of = self._linear(up)
        activate = _ACTIVATIONS[activation]
        return lambda x: activate(gate_of(y := normed(x))) * up_of(y)

    def residual_norm(self, norm: Norm) -> Callable[[Tensor, Tensor], Tensor]:
        normed = self._norm(norm)
        return lambda x, residual: residual + normed(x)

    def head_norm(self, norm: Norm) -> Callable[[Tensor], Tensor]:
        normed = self._norm(norm)

        def apply(qkv: Tensor) -> Tensor:
            heads = qkv[:, : norm.weight.numel()].unflatten(1, norm.weight.shape)
            heads.copy_(normed(heads))
            return qkv

        return apply

    def residual_projection(self, dense: Dense) -> Callable[[Tensor, Tensor], Tensor]:
        linear = self._linear(dense)
        return lambda x, residual: residual + linear(x)

    def vocabulary(self, embedding: Tensor, head: Dense | None, norm: Norm) -> Vocabulary[Tensor]:
        table, normed = self._keep(embedding), self._norm(norm)
        score = self._linear(head) if head else partial(functional.linear, weight=table)
        return Vocabulary(lambda tokens: table[tokens], lambda x: score(normed(x)).float())

    def _keep(self, weight: Tensor) -> Tensor:
        """A copy, since the original may be a view of a file."""
        dtype = weight.dtype if weight.itemsize == 1 else self._dtype
        return weight.to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)

    def _linear(self, dense: Dense) -> Callable[[Tensor], Tensor]:
        weight, bias = self._keep(dense.weight), None if dense.bias is None else self._keep(dense.bias)
        if dense.scales is None:
            return partial(functional.linear, weight=weight, bias=bias)
        return partial(self._multiply_quantized, weight, dense.scales.to(self._device), bias)

    def _multiply_quantized(self, weight: Tensor, scales: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
        return functional.linear(x, weight.to(x.dtype).mul_(scales[:, None]), bias)

    def _norm(self, norm: Norm) -> Callable[[Tensor], Tensor]:
        weight = norm.weight.float()
        return lambda x: (functional.rms_norm(x.float(), x.shape[-1:], eps=norm.epsilon) * weight).to(x.dtype)


class ReferenceKernels(TorchLayers):
    balance = 16
    mixture = host_mixture

    def __init__(self, shape: ModelShape, dtype: torch.dtype, quantized_kv: bool = False) -> None:
        super().__init__(dtype, torch.device("cpu"))
        self._shape, self._quantized_kv = shape, quantized_kv

    def kv_memory(self, pages: int, grouping: Grouping | None = None) -> _KVMemory:
        return _KVMemory(
            self._shape, Slots(self._shape, pages, self._dtype, self._quantized_kv, self._device), grouping
        )
