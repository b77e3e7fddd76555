"""A linear layer with the ops around it. The number of rows decides which kernels run."""

from dataclasses import dataclass
from functools import cached_property

import torch
import triton
from torch import Tensor
from torch.nn import functional

from longreach_engine.kernels.gpu import w8a8
from longreach_engine.kernels.gpu.activation import activate_and_multiply
from longreach_engine.kernels.gpu.device_matrix import DeviceMatrix, widen_rows
from longreach_engine.kernels.gpu.norm import rms_norm
from longreach_engine.kernels.gpu.skinny_gemm import MAX_ROWS, SkinnyGEMM
from longreach_engine.kernels.interface import Activation, NormWeights

_SLICE_ELEMENTS = 1 << 25  # of a quantized matrix, widened at a time for cuBLAS


@dataclass(frozen=True)
class TritonLinear:
    """All its tensors are on the device."""

    matrix: DeviceMatrix  # if gated, the gate projection and then the up projection
    bias: Tensor | None = None
    norm: NormWeights | None = None  # of the input
    activation: Activation | None = None
    gated: bool = False
    uses_skinny_gemm: bool = True
    uses_w8a8: bool = True
    pdl: bool = False

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """With a residual, the result is added to it in place."""
        if self.uses_skinny_gemm and len(x) == 1:
            return self._skinny.gemv(x, self.norm, residual)
        if self.norm:
            x = rms_norm(self.norm, x, pdl=self.pdl)
        is_quantized = self.matrix.data.dtype != x.dtype
        if self.uses_skinny_gemm and is_quantized and 1 < len(x) <= MAX_ROWS:
            return self._skinny.gemm(x, residual)
        if residual is not None and self.bias is None and not is_quantized:
            return residual.addmm_(x, self.matrix.data.T)
        out = self._library_gemm(x)
        if self.activation:
            out = activate_and_multiply(out, self.activation, self.gated, self.pdl)
        return out if residual is None else residual.add_(out)

    @cached_property
    def _skinny(self) -> SkinnyGEMM:
        return SkinnyGEMM(self.matrix, self.bias, self.activation, self.gated, self.pdl)

    def _library_gemm(self, x: Tensor) -> Tensor:
        data, scales = self.matrix.data, self.matrix.channel_scales
        if data.dtype == x.dtype:
            return functional.linear(x, data, self.bias)
        if self.uses_w8a8 and len(x) > MAX_ROWS and scales is not None and w8a8.supports(data):
            return w8a8.w8a8_gemm(x, data, scales, self.bias)
        out = x.new_empty(len(x), len(data))
        if len(x):
            slice_rows = triton.next_power_of_2(_SLICE_ELEMENTS // x.shape[1])
            row_ids = torch.arange(len(data), dtype=torch.int32, device=x.device)
            for ids, target in zip(row_ids.split(slice_rows), out.split(slice_rows, dim=1), strict=True):
                torch.mm(x, widen_rows(self.matrix, x.dtype, ids).T, out=target)
        return out if self.bias is None else out.add_(self.bias)
