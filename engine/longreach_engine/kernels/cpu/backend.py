"""The kernel interface on the Numba kernels. Rows are float32 NumPy arrays."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numba
import numpy as np
import torch

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.kernels.attention_options import AttentionOptions, attention_options
from longreach_engine.kernels.batch import AttentionMetadata, Batch
from longreach_engine.kernels.cpu.attention import attend
from longreach_engine.kernels.cpu.instructions import LANES
from longreach_engine.kernels.cpu.linear import ADD, GELU, REPLACE, SILU, Weights, linear, normalize
from longreach_engine.kernels.cpu.memory import Arena, BFloats, Floats, make_resident
from longreach_engine.kernels.cpu.packing import pack
from longreach_engine.kernels.cpu.pages import MAX_HEAD_SIZE, RUN_PAGES, Pages, rotate_and_store
from longreach_engine.kernels.cpu.product import PANEL
from longreach_engine.kernels.cpu.tasks import plan_tasks
from longreach_engine.kernels.interface import (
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
from longreach_engine.positions.grouped import GroupedPositions

_RESIDENT_AHEAD = 192 << 20  # bytes of KV memory kept ready beyond what has been used


def unsupported_reason(shape: ModelShape) -> str | None:
    """Why these kernels cannot run a model, if they cannot."""
    if shape.head_size > MAX_HEAD_SIZE:
        return f"the head size, {shape.head_size}, is over {MAX_HEAD_SIZE}"
    widths = {
        "head size": shape.head_size,
        "hidden size": shape.hidden_size,
        "MLP size": shape.intermediate_size,
    }
    widths["experts' size"] = shape.moe.intermediate_size if shape.moe else 0
    for name, width in widths.items():
        if width % LANES:
            return f"the {name}, {width}, is not a multiple of {LANES}"
    return None


@dataclass(frozen=True, slots=True)
class _Linear:
    weights: Weights
    affine: Floats
    norm: Floats
    epsilon: float
    ending: int
    outputs: int
    threads: int

    def into(self, x: Floats, out: Floats) -> Floats:
        linear(x, self.norm, self.epsilon, self.weights, self.affine, self.ending, out, self.threads)
        return out

    def apply(self, x: Floats) -> Floats:
        return self.into(x, np.empty((len(x), self.outputs), np.float32))


def _in_panels(rows: torch.Tensor, span: int) -> torch.Tensor:
    if padding := -len(rows) % span:
        rows = torch.cat([rows, rows.new_zeros(padding, *rows.shape[1:])])
    return rows.reshape(-1, span, *rows.shape[1:])


def _normed(gains: Floats, epsilon: float, add: bool, x: Floats, out: Floats) -> Floats:
    normalize(x, gains, epsilon, out, add)
    return out


class _Attention:
    def __init__(
        self,
        metadata: AttentionMetadata,
        kv: list[BFloats],
        layer_options: list[AttentionOptions],
        shape: ModelShape,
        threads: int,
        shard: KVShard = UNSHARDED,
    ) -> None:
        self._places = np.stack([metadata.positions(), metadata.table_offsets.repeat(metadata.query_lens)])
        self._kv, self._layer_options, self._threads = kv, layer_options, threads
        tasks, rows = plan_tasks(metadata, shape.kv_heads, shape.gqa_group, threads, shard.step)
        partials = np.empty((shape.kv_heads, rows, shape.head_size), np.float32)
        self._plan = metadata.page_tables, *shard, tasks, partials, np.empty(partials.shape[:2], np.float32)
        self._lses = np.empty((self._places.shape[1], shape.heads), np.float32)
        self._width = shape.heads * shape.head_size

    def __call__(self, layer: int, qkv: Floats) -> Floats:
        return self._into(np.empty((len(qkv), self._width), np.float32), qkv, self._kv[layer], layer)

    def over_shard(
        self, layer: int, queries: torch.Tensor, packed: list[torch.Tensor] | None
    ) -> AttentionState:
        kv = packed[0].numpy().view(np.uint16) if packed else self._kv[layer]
        out = torch.from_numpy(self._into(np.zeros(queries.shape, np.float32), queries.numpy(), kv, layer))
        lses = torch.from_numpy(self._lses[..., None] * np.float32(math.log(2)))
        return AttentionState(out.unflatten(1, (lses.shape[1], -1)), lses)

    def _into(self, out: Floats, qkv: Floats, kv: BFloats, layer: int) -> Floats:
        attend(
            qkv, self._places, kv, *self._layer_options[layer], *self._plan, out, self._lses, self._threads
        )
        return out


class _ForwardContext:
    def __init__(
        self,
        batch: Batch,
        kv: list[BFloats],
        layer_options: list[AttentionOptions],
        shape: ModelShape,
        threads: int,
    ) -> None:
        self._batch, self._kv, self._shape = batch, kv, shape
        self._angles = list(zip(batch.cos, batch.sin, strict=True))
        self.tokens = batch.tokens
        self.attend = self.attend_logits_rows = _Attention(batch.attention, kv, layer_options, shape, threads)
        if len(batch.logits_indices) < len(batch.tokens):
            self.attend_logits_rows = _Attention(batch.logits_attention(), kv, layer_options, shape, threads)

    def rotate_and_store(self, layer: int, qkv: Floats) -> Floats:
        rotate_and_store(qkv, *self._angles[self._shape.kind(layer).rope], self._batch.slots, self._kv[layer])
        return qkv

    def logits_rows(self, rows: Floats) -> Floats:
        return rows[self._batch.logits_indices]


class _KVCache:
    """Pages take memory when first written, which in a virtual machine can take longer than a step."""

    shares_prefix_reads = True

    def __init__(
        self, shape: ModelShape, pages: Pages, threads: int, grouping: GroupedPositions | None
    ) -> None:
        self.pages, self._kv = pages, list(pages.kv)
        self._shape, self._threads = shape, threads
        self._layer_options = attention_options(shape, grouping, np.asarray)
        self._runs_used = self._pieces_resident = 0  # a piece is one layer of one run

    def bind(self, batch: Batch) -> _ForwardContext:
        self._runs_used = max(self._runs_used, int(batch.slots.max(initial=0)) // (RUN_PAGES * PAGE_SIZE))
        return _ForwardContext(batch, self._kv, self._layer_options, self._shape, self._threads)

    def shard_attention(self, metadata: AttentionMetadata, shard: KVShard) -> ShardAttention:
        return _Attention(
            metadata, self._kv, self._layer_options, self._shape, self._threads, shard
        ).over_shard

    def gather_pages(self, layer: int, pages: np.ndarray) -> list[torch.Tensor]:
        runs = np.resize(pages, (-(-len(pages) // RUN_PAGES), 1, RUN_PAGES))
        heads = np.arange(self._shape.kv_heads)[:, None]
        return [torch.from_numpy(self._kv[layer][runs // RUN_PAGES, heads, runs % RUN_PAGES].view(np.uint8))]

    def prefault(self) -> bool:
        run, layer = divmod(self._pieces_resident, len(self._kv))
        ahead = _RESIDENT_AHEAD // (self._kv[0][0].nbytes * len(self._kv))
        if run >= min(self._runs_used + ahead, len(self._kv[0])):
            return False
        make_resident(self._kv[layer][run])
        self._pieces_resident += 1
        return True


class NumbaKernels:
    flops_per_byte = 16
    moe = cpu_moe

    def __init__(self, shape: ModelShape, threads: int, quantized_kv: bool = False) -> None:
        self._shape, self._arena, self._quantized_kv = shape, Arena(), quantized_kv
        self._threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._threads)
        torch.set_num_threads(1)  # a second pool of spinning threads would fight Numba's for the cores

    def linear(self, weights: LinearWeights, norm: NormWeights | None) -> Callable[[Floats], Floats]:
        return self._pack([weights], norm, REPLACE).apply

    def gated_linear(
        self, gate: LinearWeights, up: LinearWeights, norm: NormWeights, activation: Activation
    ) -> Callable[[Floats], Floats]:
        return self._pack([gate, up], norm, SILU if activation == "silu" else GELU).apply

    def linear_add(self, weights: LinearWeights) -> Callable[[Floats, Floats], Floats]:
        return self._pack([weights], None, ADD).into

    def norm_add(self, norm: NormWeights) -> Callable[[Floats, Floats], Floats]:
        return partial(_normed, norm.weight.numpy()[None], norm.epsilon, True)

    def qk_norm(self, norm: NormWeights) -> Callable[[Floats], Floats]:
        gains = norm.weight.numpy()
        return lambda qkv: _normed(gains, norm.epsilon, False, qkv, qkv)

    def vocabulary(
        self, embedding: torch.Tensor, head: LinearWeights | None, norm: NormWeights
    ) -> VocabularyOps[Floats]:
        scorer, size = self._pack([head or LinearWeights(embedding)], norm, REPLACE), len(embedding)
        table = self._arena.take(*embedding.shape)
        torch.from_numpy(table).view(torch.bfloat16).copy_(embedding)

        def embed(tokens: np.ndarray) -> Floats:
            rows: Floats = np.left_shift(table[tokens], 16, dtype=np.uint32).view(np.float32)
            return rows

        return VocabularyOps(embed, lambda rows: torch.from_numpy(scorer.apply(rows)[:, :size]))

    def allocate_kv_cache(self, pages: int, grouping: GroupedPositions | None = None) -> _KVCache:
        return _KVCache(self._shape, Pages(self._shape, pages, self._quantized_kv), self._threads, grouping)

    def _pack(self, parts: list[LinearWeights], norm: NormWeights | None, ending: int) -> _Linear:
        """Lay the parts side by side in each panel."""
        outputs, inputs = parts[0].weight.shape
        span = PANEL // len(parts)
        panels = -(-outputs // span)
        dtype, pair = (torch.bfloat16, torch.int32) if parts[0].scales is None else (torch.int8, torch.int16)
        pairs, affine = (
            torch.empty(panels, inputs // 2, len(parts), span, dtype=pair),
            torch.zeros(2, panels, len(parts), span),
        )
        for index, part in enumerate(parts):
            pairs[:, :, index] = _in_panels(part.weight.to(dtype).contiguous().view(pair), span).transpose(
                1, 2
            )
            for values, home in zip((part.scales, part.bias), affine, strict=True):
                if values is not None:
                    home[:, index] = _in_panels(values, span)
        laid = pairs.flatten(2).numpy().view(np.uint16)
        if dtype == torch.int8:
            (space := self._arena.take(*laid.shape))[...] = laid
        else:
            space = self._arena.take(panels, inputs // 8 * 3, 2 * PANEL)
            pack(laid, space, affine[0].flatten(1).numpy())
        weights: Weights = space.reshape(panels, -1).view(np.int8 if dtype == torch.int8 else np.uint32)  # type: ignore[assignment]
        gain = np.empty(0, np.float32) if norm is None else norm.weight.float().numpy().copy()
        epsilon = 0.0 if norm is None else norm.epsilon
        return _Linear(
            weights,
            affine.flatten(1).numpy(),
            gain,
            epsilon,
            ending,
            outputs + -outputs % LANES,
            self._threads,
        )
