"""The kernel interface on Triton and cuBLAS. Activations are tensors in the model's dtype."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from longreach_engine.config import ModelShape
from longreach_engine.kernels.gpu.activation import activate_and_multiply
from longreach_engine.kernels.gpu.device_matrix import DeviceMatrix, place_matrix, widen_rows
from longreach_engine.kernels.gpu.hybrid_cache import TritonHybridKVCache
from longreach_engine.kernels.gpu.kv_cache import TritonKVCache
from longreach_engine.kernels.gpu.linear import TritonLinear
from longreach_engine.kernels.gpu.moe import ExpertAssignments
from longreach_engine.kernels.gpu.norm import rms_norm
from longreach_engine.kernels.gpu.recurrence.layer import TritonRecurrence
from longreach_engine.kernels.gpu.tiles import GPUModel, choose_tiles
from longreach_engine.kernels.interface import (
    Activation,
    LinearWeights,
    MLPWeights,
    NormWeights,
    RouterWeights,
    VocabularyOps,
)
from longreach_engine.kernels.moe import routing
from longreach_engine.kernels.quantized_weight import Matrix
from longreach_engine.kernels.recurrence import RecurrentWeights
from longreach_engine.kernels.reference import TorchLayers
from longreach_engine.kernels.tensor_pages import TensorPages, TensorPool
from longreach_engine.layout import kv_layout
from longreach_engine.moe_config import MoEConfig
from longreach_engine.positions.grouped import GroupedPositions

type GPUKVCache = TritonKVCache | TritonHybridKVCache


class TritonKernels(TorchLayers):
    flops_per_byte = 250

    def __init__(
        self,
        shape: ModelShape,
        dtype: torch.dtype,
        device: torch.device,
        max_batch_tokens: int,
        quantized_kv: bool = False,
        skinny_gemm: bool = True,
        native_8bit: bool = True,
        dependent_launch: bool = True,
    ) -> None:
        super().__init__(dtype, device)
        self._shape, self._max_batch_tokens, self._quantized_kv = shape, max_batch_tokens, quantized_kv
        gpu = GPUModel.of(device)
        self._pdl = pdl = dependent_launch and gpu.has_pdl
        self._fused_linear = partial(
            TritonLinear, uses_skinny_gemm=skinny_gemm, uses_w8a8=native_8bit, pdl=pdl
        )
        self._choose_tiles = partial(choose_tiles, dtype_size=dtype.itemsize, gpu=gpu._replace(has_pdl=pdl))

    def linear(self, weights: LinearWeights, norm: NormWeights | None) -> TritonLinear:
        return self._fused_linear(*self._place(weights), norm and self._place_norm(norm))

    def gated_linear(
        self, gate: LinearWeights | None, up: LinearWeights, norm: NormWeights | None, activation: Activation
    ) -> Callable[[Tensor], Tensor]:
        if gate and gate.format != up.format:
            return super().gated_linear(gate, up, norm, activation)
        linear = self.linear(LinearWeights.stack([gate, up]) if gate else up, norm)
        return replace(linear, activation=activation, gated=bool(gate))

    def linear_add(self, weights: LinearWeights) -> TritonLinear:
        return self.linear(weights, None)

    def norm_add(self, norm: NormWeights) -> Callable[[Tensor, Tensor], Tensor]:
        return partial(rms_norm, self._place_norm(norm), add=True, pdl=self._pdl)

    def qk_norm(self, norm: NormWeights) -> Callable[[Tensor], Tensor]:
        placed = self._place_norm(norm)
        return lambda qkv: rms_norm(placed, qkv, qkv, pdl=self._pdl)

    def embedding(self, table: Matrix) -> Callable[[Tensor], Tensor]:
        return partial(widen_rows, place_matrix(table, self._dtype, self._device), self._dtype)

    def vocabulary(
        self, embedding: Matrix, head: LinearWeights | None, norm: NormWeights
    ) -> VocabularyOps[Tensor]:
        table = place_matrix(embedding, self._dtype, self._device)
        lm_head = self._fused_linear(*(self._place(head) if head else (table, None)), self._place_norm(norm))
        return VocabularyOps(partial(widen_rows, table, self._dtype), logits=lambda x: lm_head(x).float())

    def moe(
        self,
        router: RouterWeights,
        experts: Iterator[MLPWeights],
        norm: NormWeights,
        config: MoEConfig,
        activation: Activation,
    ) -> Callable[[Tensor], Tensor]:
        normalize, router_logits, mlps = self._norm(norm), self.linear(router.linear, None), list(experts)
        normalize_for_router = router.norm and self._norm(router.norm)
        route = routing(router, config, self._device)
        gate_up = self._stack_experts([layer for mlp in mlps for layer in (mlp.gate, mlp.up) if layer])
        down = self._stack_experts([mlp.down for mlp in mlps])
        hidden_size, gated = self._shape.hidden_size, bool(mlps[0].gate)

        def forward(hidden: Tensor) -> Tensor:
            x = normalize(hidden)
            router_input = normalize_for_router(hidden) if normalize_for_router else x
            routing_weights, expert_ids = route(router_logits(router_input))
            assignments = ExpertAssignments(expert_ids, config.total_experts)
            activated = activate_and_multiply(
                assignments.grouped_gemm(x, *gate_up), activation, gated, self._pdl
            )
            outputs = assignments.grouped_gemm(activated, *down).view(*expert_ids.shape, hidden_size)
            weighted_sum = routing_weights.to(x.dtype)[:, None] @ outputs
            return weighted_sum[:, 0]

        return forward

    def recurrence(self, weights: RecurrentWeights) -> TritonRecurrence:
        return TritonRecurrence(weights, self._device)

    def allocate_kv_cache(self, pages: int, grouping: GroupedPositions | None = None) -> GPUKVCache:
        shape, dtype, quantized, tokens = self._shape, self._dtype, self._quantized_kv, self._max_batch_tokens
        if (layout := kv_layout(shape, dtype.itemsize, quantized)).is_uniform:
            storage = TensorPages(shape, pages, dtype, quantized, self._device)
            return TritonKVCache(shape, storage, tokens, self._choose_tiles(shape), grouping)
        pool = TensorPool(pages, layout.page_bytes, self._device)
        return TritonHybridKVCache(shape, pool, dtype, quantized, tokens, self._choose_tiles, grouping)

    def _place(self, linear: LinearWeights) -> tuple[DeviceMatrix, Tensor | None]:
        """Copy a layer's matrix and bias to the device."""
        bias = None if linear.bias is None else self._keep(linear.bias)
        return place_matrix(linear.weight, self._dtype, self._device), bias

    def _place_norm(self, norm: NormWeights) -> NormWeights:
        return replace(norm, weight=self.constant(torch.atleast_2d(norm.weight)).contiguous())

    def _stack_experts(self, linears: list[LinearWeights]) -> tuple[DeviceMatrix, Tensor | None]:
        """Copy the layers to the device, as one whose outputs are theirs in order."""
        if len({linear.format for linear in linears}) > 1:
            linears = [linear.dequantize() for linear in linears]
        return self._place(LinearWeights.stack(linears))

    def _norm(self, norm: NormWeights) -> Callable[[Tensor], Tensor]:
        return partial(rms_norm, self._place_norm(norm), pdl=self._pdl)
