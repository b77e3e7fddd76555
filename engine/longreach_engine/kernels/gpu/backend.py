"""The kernel interface on Triton and cuBLAS. Rows are tensors in the model's type."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from longreach_engine.config import ModelShape, MoEConfig
from longreach_engine.kernels.gpu import quantized
from longreach_engine.kernels.gpu.kv_cache import TritonKVCache
from longreach_engine.kernels.gpu.moe import Picks
from longreach_engine.kernels.gpu.rowwise import gate as apply_gate
from longreach_engine.kernels.gpu.rowwise import rms_norm
from longreach_engine.kernels.gpu.tasks import choose_tilings
from longreach_engine.kernels.interface import Activation, LinearWeights, MLPWeights, NormWeights
from longreach_engine.kernels.moe import route
from longreach_engine.kernels.reference import TorchLayers
from longreach_engine.kernels.tensor_pages import TensorPages
from longreach_engine.positions.grouped import GroupedPositions

_INTERPRETER_PROCESSORS = 4  # few enough to be quick, and enough that long pasts are split


class TritonKernels(TorchLayers):
    flops_per_byte = 250

    def __init__(
        self,
        shape: ModelShape,
        dtype: torch.dtype,
        device: torch.device,
        rows: int,
        quantized_kv: bool = False,
    ) -> None:
        """`rows` is the most that a step will have."""
        super().__init__(dtype, device)
        self._quantized_kv, processors = quantized_kv, _INTERPRETER_PROCESSORS
        if device.type == "cuda":
            processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._shape = shape
        self._rows = rows
        self._tilings = choose_tilings(shape, dtype.itemsize, processors)

    def gated_linear(
        self, gate: LinearWeights, up: LinearWeights, norm: NormWeights, activation: Activation
    ) -> Callable[[Tensor], Tensor]:
        both = self.linear(LinearWeights.stack([gate, up]), norm)
        return lambda x: apply_gate(both(x), activation)

    def linear_add(self, weights: LinearWeights) -> Callable[[Tensor, Tensor], Tensor]:
        if weights.bias is not None or weights.scales is not None:
            return super().linear_add(weights)
        weight = self._keep(weights.weight).T
        return lambda x, residual: residual.addmm_(x, weight)

    def norm_add(self, norm: NormWeights) -> Callable[[Tensor, Tensor], Tensor]:
        return partial(self._normalizer(norm), add=True)

    def qk_norm(self, norm: NormWeights) -> Callable[[Tensor], Tensor]:
        normalize = self._normalizer(norm)
        return lambda qkv: normalize(qkv, qkv)

    def moe(
        self,
        router: LinearWeights,
        experts: Iterator[MLPWeights],
        norm: NormWeights,
        config: MoEConfig,
        activation: Activation,
    ) -> Callable[[Tensor], Tensor]:
        normed, score, hidden = self._norm(norm), self._linear(router), self._shape.hidden_size
        halves = [((mlp.gate, mlp.up), mlp.down) for mlp in experts]
        gate_up = self._side_by_side([part for both, _ in halves for part in both])
        down = self._side_by_side([part for _, part in halves])

        def mix(residual: Tensor) -> Tensor:
            shares, chosen = route(score(x := normed(residual)), config)
            picks = Picks(chosen, config.num_experts)
            outputs = picks.multiply(apply_gate(picks.multiply(x, gate_up), activation), down)
            return residual.add_((shares.to(x.dtype)[:, None] @ outputs.view(*shares.shape, hidden))[:, 0])

        return mix

    def allocate_kv_cache(self, pages: int, grouping: GroupedPositions | None = None) -> TritonKVCache:
        slots = TensorPages(self._shape, pages, self._dtype, self._quantized_kv, self._device)
        return TritonKVCache(self._shape, slots, self._rows, self._tilings, grouping)

    def _multiply_quantized(self, weight: Tensor, scales: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
        if len(x) <= quantized.MOST_ROWS:
            return quantized.multiply(x, weight, scales, bias)
        return super()._multiply_quantized(weight, scales, bias, x)

    def _side_by_side(self, layers: Sequence[LinearWeights]) -> LinearWeights:
        """The experts' layers on the device, as one."""
        weight = torch.cat([self._keep(layer.weight) for layer in layers])
        scales = [layer.scales for layer in layers if layer.scales is not None]
        return LinearWeights(weight, None, torch.cat(scales).to(self._device) if scales else None)

    def _norm(self, norm: NormWeights) -> Callable[[Tensor], Tensor]:
        normalize = self._normalizer(norm)
        return lambda x: normalize(x, torch.empty_like(x))

    def _normalizer(self, norm: NormWeights) -> Callable[..., Tensor]:
        return partial(rms_norm, torch.atleast_2d(norm.weight).to(self._device, torch.float32), norm.epsilon)
