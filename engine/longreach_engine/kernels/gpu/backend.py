"""The kernel interface on Triton and cuBLAS. Activations are tensors in the model's dtype."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from longreach_engine.config import ModelShape
from longreach_engine.kernels.channel_scaled import ChannelScaled
from longreach_engine.kernels.gpu import quantized, w8a8
from longreach_engine.kernels.gpu.activation import activate_and_multiply
from longreach_engine.kernels.gpu.kv_cache import TritonKVCache
from longreach_engine.kernels.gpu.moe import ExpertAssignments
from longreach_engine.kernels.gpu.norm import rms_norm
from longreach_engine.kernels.gpu.tiles import choose_tiles
from longreach_engine.kernels.interface import (
    SIGMOID_TERMS,
    Activation,
    LinearWeights,
    MLPWeights,
    NormWeights,
    RouterWeights,
)
from longreach_engine.kernels.moe import routing
from longreach_engine.kernels.reference import TorchLayers
from longreach_engine.kernels.tensor_pages import TensorPages
from longreach_engine.moe_config import MoEConfig
from longreach_engine.positions.grouped import GroupedPositions

_INTERPRETER_SMS = 4  # few enough to be quick, and enough that split-K happens


class TritonKernels(TorchLayers):
    flops_per_byte = 250

    def __init__(
        self,
        shape: ModelShape,
        dtype: torch.dtype,
        device: torch.device,
        max_batch_tokens: int,
        quantized_kv: bool = False,
        native_8bit: bool = True,
    ) -> None:
        super().__init__(dtype, device)
        self._shape, self._max_batch_tokens, self._quantized_kv = shape, max_batch_tokens, quantized_kv
        self._native_8bit = native_8bit
        on_gpu = device.type == "cuda"
        num_sms = (
            torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else _INTERPRETER_SMS
        )
        self._tiles = choose_tiles(shape, dtype.itemsize, num_sms)

    def gated_linear(
        self, gate: LinearWeights | None, up: LinearWeights, norm: NormWeights | None, activation: Activation
    ) -> Callable[[Tensor], Tensor]:
        if gate is None or activation not in SIGMOID_TERMS:
            return super().gated_linear(gate, up, norm, activation)
        gate_up = self.merged_linear([gate, up], norm)
        return lambda x: activate_and_multiply(gate_up(x), activation)

    def linear_add(self, weights: LinearWeights) -> Callable[[Tensor, Tensor], Tensor]:
        if weights.bias is not None or not isinstance(weights.weight, Tensor):
            return super().linear_add(weights)
        weight = self._keep(weights.weight).T
        return lambda x, residual: residual.addmm_(x, weight)

    def norm_add(self, norm: NormWeights) -> Callable[[Tensor, Tensor], Tensor]:
        return partial(self._norm_into(norm), add=True)

    def qk_norm(self, norm: NormWeights) -> Callable[[Tensor], Tensor]:
        norm_into = self._norm_into(norm)
        return lambda qkv: norm_into(qkv, qkv)

    def moe(
        self,
        router: RouterWeights,
        experts: Iterator[MLPWeights],
        norm: NormWeights,
        config: MoEConfig,
        activation: Activation,
    ) -> Callable[[Tensor], Tensor]:
        normalize, router_logits, mlps = self._norm(norm), self._linear(router.linear), list(experts)
        normalize_for_router = router.norm and self._norm(router.norm)
        route = routing(router, config, self._device)
        gate_up = self._stack_experts([layer for mlp in mlps for layer in (mlp.gate, mlp.up) if layer])
        down = self._stack_experts([mlp.down for mlp in mlps])
        hidden_size = self._shape.hidden_size

        def forward(hidden: Tensor) -> Tensor:
            x = normalize(hidden)
            router_input = normalize_for_router(hidden) if normalize_for_router else x
            routing_weights, expert_ids = route(router_logits(router_input))
            assignments = ExpertAssignments(expert_ids, config.total_experts)
            activated = activate_and_multiply(assignments.grouped_gemm(x, gate_up), activation)
            outputs = assignments.grouped_gemm(activated, down).view(*expert_ids.shape, hidden_size)
            weighted_sum = routing_weights.to(x.dtype)[:, None] @ outputs
            return weighted_sum[:, 0]

        return forward

    def allocate_kv_cache(self, pages: int, grouping: GroupedPositions | None = None) -> TritonKVCache:
        storage = TensorPages(self._shape, pages, self._dtype, self._quantized_kv, self._device)
        return TritonKVCache(self._shape, storage, self._max_batch_tokens, self._tiles, grouping)

    def _multiply_quantized(self, weight: Tensor, scales: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
        if len(x) <= quantized.MAX_ROWS:
            return quantized.quantized_gemm(x, weight, scales, bias)
        if self._native_8bit and w8a8.supports(weight):
            return w8a8.w8a8_gemm(x, weight, scales, bias)
        return super()._multiply_quantized(weight, scales, bias, x)

    def _stack_experts(self, linears: Sequence[LinearWeights]) -> ChannelScaled:
        """Copy the layers to the device, as one whose outputs are theirs in order."""
        are_alike = len({linear.format for linear in linears}) == 1
        layers = [ChannelScaled.of(linear if are_alike else linear.dequantize()) for linear in linears]
        weight = torch.cat([self._keep(layer.weight) for layer in layers])
        scales = [layer.scales for layer in layers if layer.scales is not None]
        return ChannelScaled(weight, None, torch.cat(scales).to(self._device) if scales else None)

    def _norm(self, norm: NormWeights) -> Callable[[Tensor], Tensor]:
        norm_into = self._norm_into(norm)
        return lambda x: norm_into(x, torch.empty_like(x))

    def _norm_into(self, norm: NormWeights) -> Callable[..., Tensor]:
        """(x, out) -> out"""
        return partial(rms_norm, torch.atleast_2d(norm.weight).to(self._device, torch.float32), norm.epsilon)
