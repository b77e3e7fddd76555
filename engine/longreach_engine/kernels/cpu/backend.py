"""The kernel interface on the Numba kernels. Activations are float32 NumPy arrays."""

from collections.abc import Callable, Iterator

import numba
import numpy as np
import torch

from longreach_engine.config import ModelShape
from longreach_engine.kernels.cpu.epilogue import ADD_RESIDUAL, STORE, Epilogue, activation_epilogue
from longreach_engine.kernels.cpu.instructions import LANES
from longreach_engine.kernels.cpu.kv_cache import NumbaAttentionCache, NumbaKVCache
from longreach_engine.kernels.cpu.memory import Arena, Floats, Ints, reserve
from longreach_engine.kernels.cpu.norm import rms_norm
from longreach_engine.kernels.cpu.packed_linear import PackedLinear, pack_linear
from longreach_engine.kernels.cpu.packed_moe import pack_moe
from longreach_engine.kernels.cpu.pages import MAX_HEAD_SIZE, RUN_PAGES, ArrayPages, pool_layer
from longreach_engine.kernels.cpu.quantized.embedding import packed_embedding
from longreach_engine.kernels.cpu.quantized.packed import packables
from longreach_engine.kernels.cpu.recurrence import numba_recurrence
from longreach_engine.kernels.cpu.thread_pool import start_threads
from longreach_engine.kernels.hybrid import HybridKVCache
from longreach_engine.kernels.interface import (
    Activation,
    KVCache,
    LinearWeights,
    MLPWeights,
    NormWeights,
    Op,
    ResidualOp,
    RouterWeights,
    VocabularyOps,
)
from longreach_engine.kernels.quantized_weight import Matrix, as_floats
from longreach_engine.kernels.recurrence import LayerState, RecurrentWeights
from longreach_engine.kernels.tensor_pages import PoolPages
from longreach_engine.layout import kv_layout
from longreach_engine.moe_config import MoEConfig
from longreach_engine.positions.grouped import GroupedPositions


def unsupported_reason(shape: ModelShape) -> str | None:
    """Why these kernels cannot run a model, or None if they can."""
    if shape.head_size > MAX_HEAD_SIZE:
        return f"the head size, {shape.head_size}, is over {MAX_HEAD_SIZE}"
    widths = {
        "head size": shape.head_size,
        "other head size": max((kind.head_size or 0 for kind in shape.kinds), default=0),
        "size of a per-layer embedding": shape.per_layer_input_size,
        "hidden size": shape.hidden_size,
        "MLP size": max(map(shape.mlp_size, range(shape.layers)), key=lambda size: size % LANES),
        "experts' size": shape.moe.intermediate_size if shape.moe else 0,
        "recurrent layers' key size": shape.recurrent.key_size if shape.recurrent else 0,
        "recurrent layers' value size": shape.recurrent.value_size if shape.recurrent else 0,
    }
    for name, width in widths.items():
        if width % LANES:
            return f"the {name}, {width}, is not a multiple of {LANES}"
    return None


class NumbaKernels:
    flops_per_byte = 16

    def __init__(self, shape: ModelShape, threads: int, quantized_kv: bool = False) -> None:
        self._shape = shape
        self._quantized_kv = quantized_kv
        self._arena = Arena()
        self._threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        start_threads(self._threads)
        torch.set_num_threads(1)  # torch's OpenMP threads spin, and wait for one another at barriers

    def linear(self, weights: LinearWeights, norm: NormWeights | None) -> Op[Floats]:
        return self._pack([weights], norm, STORE).forward

    def merged_linear(self, parts: list[LinearWeights], norm: NormWeights) -> Op[Floats]:
        stacks = LinearWeights.stack_alike(parts)
        projections = [(self.linear(stack, norm), len(stack.weight)) for stack in stacks]
        if len(projections) == 1:
            return projections[0][0]
        outputs = sum(width for _, width in projections)

        def forward(x: Floats) -> Floats:
            out = np.empty((len(x), outputs + -outputs % LANES), np.float32)
            np.concatenate([project(x)[:, :width] for project, width in projections], 1, out=out[:, :outputs])
            return out

        return forward

    def gated_linear(
        self, gate: LinearWeights | None, up: LinearWeights, norm: NormWeights | None, activation: Activation
    ) -> Op[Floats]:
        epilogue = activation_epilogue(activation, gated=bool(gate))
        return self._pack([gate, up] if gate else [up], norm, epilogue).forward

    def linear_add(self, weights: LinearWeights) -> ResidualOp[Floats]:
        return self._pack([weights], None, ADD_RESIDUAL).forward

    def norm_add(self, norm: NormWeights) -> ResidualOp[Floats]:
        weight, accumulate = norm.weight.numpy()[None], True

        def forward(x: Floats, residual: Floats) -> Floats:
            rms_norm(weight, norm.epsilon, accumulate, x, residual)
            return residual

        return forward

    def qk_norm(self, norm: NormWeights) -> Op[Floats]:
        weight, accumulate = norm.weight.numpy(), False

        def forward(qkv: Floats) -> Floats:
            rms_norm(weight, norm.epsilon, accumulate, qkv, qkv)
            return qkv

        return forward

    def gather(self, order: torch.Tensor) -> Op[Floats]:
        columns = order.numpy()
        return lambda x: x.take(columns, axis=1)

    def constant(self, vector: torch.Tensor) -> Floats:
        return np.array(vector.float().numpy(), np.float32)

    def embedding(self, table: Matrix) -> Callable[[Ints], Floats]:
        if quantized := packables([table]):
            return packed_embedding(
                quantized[0], self._pack([LinearWeights(table)], None, STORE).panels.weights
            )
        stored = self._arena.allocate(*table.shape)
        torch.from_numpy(stored).view(torch.bfloat16).copy_(as_floats(table))

        def embed(tokens: Ints) -> Floats:
            # A bfloat16 is the upper half of a float32.
            rows: Floats = np.left_shift(stored[tokens], 16, dtype=np.uint32).view(np.float32)
            return rows

        return embed

    def moe(
        self,
        router: RouterWeights,
        experts: Iterator[MLPWeights],
        norm: NormWeights,
        config: MoEConfig,
        activation: Activation,
    ) -> Op[Floats]:
        return pack_moe(router, experts, norm, config, activation, self._arena, self._threads).forward

    def vocabulary(
        self, embedding: Matrix, head: LinearWeights | None, norm: NormWeights
    ) -> VocabularyOps[Floats]:
        vocab_size = len(embedding)
        lm_head = self._pack([head or LinearWeights(embedding)], norm, STORE)

        def logits(hidden: Floats) -> torch.Tensor:
            return torch.from_numpy(lm_head.forward(hidden)[:, :vocab_size])

        if not head and (quantized := packables([embedding])):
            return VocabularyOps(packed_embedding(quantized[0], lm_head.panels.weights), logits)
        return VocabularyOps(self.embedding(embedding), logits)

    def recurrence(self, weights: RecurrentWeights) -> Callable[[Floats, LayerState], Floats]:
        return numba_recurrence(weights, self._threads)

    def allocate_kv_cache(self, pages: int, grouping: GroupedPositions | None = None) -> KVCache[Floats]:
        shape, threads = self._shape, self._threads
        if (layout := kv_layout(shape, 2, self._quantized_kv)).is_uniform:
            return NumbaKVCache(shape, ArrayPages(shape, pages, self._quantized_kv), threads, grouping)

        def attention_cache(own: ModelShape, layers: list[torch.Tensor]) -> NumbaAttentionCache:
            views = [pool_layer(layer.numpy(), own.kv_heads) for layer in layers]
            return NumbaAttentionCache(own, views, threads, grouping)

        pool = reserve(pages + -pages % RUN_PAGES, layout.page_bytes // 2).view(np.uint8)
        storage = PoolPages(torch.from_numpy(pool))
        return HybridKVCache(shape, layout, storage, attention_cache, absolute_positions=bool(grouping))

    def _pack(self, parts: list[LinearWeights], norm: NormWeights | None, epilogue: Epilogue) -> PackedLinear:
        return pack_linear(parts, norm, epilogue, self._arena, self._threads)
