"""The kernel interface on Triton and cuBLAS. Rows are tensors in the model's type."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from longreach_engine.config import ModelShape
from longreach_engine.kernels.gpu.memory import DeviceMemory
from longreach_engine.kernels.gpu.rowwise import gate as apply_gate
from longreach_engine.kernels.gpu.rowwise import rms_norm
from longreach_engine.kernels.gpu.tasks import choose_tilings
from longreach_engine.kernels.interface import Dense, Norm
from longreach_engine.kernels.reference import TorchLayers

_INTERPRETER_PROCESSORS = 4  # few enough to be quick, and enough that long pasts are split


class TritonKernels(TorchLayers):
    balance = 250

    def __init__(self, shape: ModelShape, dtype: torch.dtype, device: torch.device, rows: int) -> None:
        """`rows` is the most that a step will have."""
        super().__init__(dtype, device)
        processors = _INTERPRETER_PROCESSORS
        if device.type == "cuda":
            processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._shape, self._rows, self._tilings = (
            shape,
            rows,
            choose_tilings(shape, dtype.itemsize, processors),
        )

    def gated_projection(self, gate: Dense, up: Dense, norm: Norm) -> Callable[[Tensor], Tensor]:
        both = self.projection(Dense.stack([gate, up]), norm)
        return lambda x: apply_gate(both(x))

    def residual_projection(self, dense: Dense) -> Callable[[Tensor, Tensor], Tensor]:
        if dense.bias is not None:
            return super().residual_projection(dense)
        weight = self._keep(dense.weight).T
        return lambda x, residual: residual.addmm_(x, weight)

    def kv_memory(self, pages: int) -> DeviceMemory:
        return DeviceMemory(self._shape, pages, self._rows, self._tilings, self._dtype, self._device)

    def _norm(self, norm: Norm) -> Callable[[Tensor], Tensor]:
        return partial(rms_norm, weight=self._keep(norm.weight), epsilon=norm.epsilon)
