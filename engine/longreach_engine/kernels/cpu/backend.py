"""The kernel interface on the Numba kernels. Activations are float32 NumPy arrays."""

import numba
import numpy as np
import torch

from longreach_engine.config import ModelShape
from longreach_engine.kernels.cpu.instructions import LANES
from longreach_engine.kernels.cpu.kv_cache import NumbaKVCache
from longreach_engine.kernels.cpu.linear import ADD_RESIDUAL, GELU_AND_MUL, SILU_AND_MUL, STORE
from longreach_engine.kernels.cpu.memory import Arena, Floats, Ints
from longreach_engine.kernels.cpu.norm import rms_norm
from longreach_engine.kernels.cpu.packed_linear import PackedLinear, pack_linear
from longreach_engine.kernels.cpu.pages import MAX_HEAD_SIZE, ArrayPages
from longreach_engine.kernels.interface import (
    Activation,
    LinearWeights,
    NormWeights,
    Op,
    ResidualOp,
    VocabularyOps,
)
from longreach_engine.kernels.moe import cpu_moe
from longreach_engine.positions.grouped import GroupedPositions

_GATE_EPILOGUES: dict[Activation, int] = {"silu": SILU_AND_MUL, "gelu": GELU_AND_MUL}


def unsupported_reason(shape: ModelShape) -> str | None:
    """Why these kernels cannot run a model, or None if they can."""
    if shape.head_size > MAX_HEAD_SIZE:
        return f"the head size, {shape.head_size}, is over {MAX_HEAD_SIZE}"
    widths = {
        "head size": shape.head_size,
        "hidden size": shape.hidden_size,
        "MLP size": shape.intermediate_size,
        "experts' size": shape.moe.intermediate_size if shape.moe else 0,
    }
    for name, width in widths.items():
        if width % LANES:
            return f"the {name}, {width}, is not a multiple of {LANES}"
    return None


class NumbaKernels:
    flops_per_byte = 16
    moe = cpu_moe

    def __init__(self, shape: ModelShape, threads: int, quantized_kv: bool = False) -> None:
        self._shape = shape
        self._quantized_kv = quantized_kv
        self._arena = Arena()
        self._threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._threads)
        torch.set_num_threads(1)  # a second pool of spinning threads would compete with Numba's for the cores

    def linear(self, weights: LinearWeights, norm: NormWeights | None) -> Op[Floats]:
        return self._pack([weights], norm, STORE).forward

    def gated_linear(
        self, gate: LinearWeights, up: LinearWeights, norm: NormWeights, activation: Activation
    ) -> Op[Floats]:
        return self._pack([gate, up], norm, _GATE_EPILOGUES[activation]).forward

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

    def vocabulary(
        self, embedding: torch.Tensor, head: LinearWeights | None, norm: NormWeights
    ) -> VocabularyOps[Floats]:
        vocab_size = len(embedding)
        lm_head = self._pack([head or LinearWeights(embedding)], norm, STORE)
        table = self._arena.allocate(*embedding.shape)
        torch.from_numpy(table).view(torch.bfloat16).copy_(embedding)

        def embed(tokens: Ints) -> Floats:
            # A bfloat16 is the upper half of a float32.
            rows: Floats = np.left_shift(table[tokens], 16, dtype=np.uint32).view(np.float32)
            return rows

        def logits(hidden: Floats) -> torch.Tensor:
            return torch.from_numpy(lm_head.forward(hidden)[:, :vocab_size])

        return VocabularyOps(embed, logits)

    def allocate_kv_cache(self, pages: int, grouping: GroupedPositions | None = None) -> NumbaKVCache:
        storage = ArrayPages(self._shape, pages, self._quantized_kv)
        return NumbaKVCache(self._shape, storage, self._threads, grouping)

    def _pack(self, parts: list[LinearWeights], norm: NormWeights | None, epilogue: int) -> PackedLinear:
        return pack_linear(parts, norm, epilogue, self._arena, self._threads)
