"""A linear layer with the ops around it. The number of rows decides which kernels run."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor
from torch.nn import functional

from longreach_engine.kernels.channel_scaled import ChannelScaled
from longreach_engine.kernels.gpu import skinny_gemm, w8a8
from longreach_engine.kernels.gpu.activation import activate_and_multiply
from longreach_engine.kernels.gpu.norm import rms_norm
from longreach_engine.kernels.interface import Activation, NormWeights


@dataclass(frozen=True)
class TritonLinear:
    """All its tensors are on the device."""

    weights: ChannelScaled  # if gated, the gate projection and then the up projection
    norm: NormWeights | None = None  # of the input
    activation: Activation | None = None
    gated: bool = False
    uses_skinny_gemm: bool = True
    uses_w8a8: bool = True

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """With a residual, the result is added to it in place."""
        if self.uses_skinny_gemm and len(x) == 1:
            return self._skinny.gemv(x, self.norm, residual)
        if self.norm:
            x = rms_norm(self.norm, x)
        if self.uses_skinny_gemm and 1 < len(x) <= self._skinny.max_rows:
            return self._skinny.gemm(x, residual)
        if residual is not None and self.weights.bias is None and self.weights.scales is None:
            return residual.addmm_(x, self.weights.weight.T)
        out = self._library_gemm(x)
        if self.activation:
            out = activate_and_multiply(out, self.activation, self.gated)
        return out if residual is None else residual.add_(out)

    @cached_property
    def _skinny(self) -> skinny_gemm.SkinnyGEMM:
        return skinny_gemm.SkinnyGEMM(self.weights, self.activation, self.gated)

    def _library_gemm(self, x: Tensor) -> Tensor:
        weight, bias, scales = self.weights.weight, self.weights.bias, self.weights.scales
        if scales is None:
            return functional.linear(x, weight, bias)
        if not len(x):
            return x.new_empty(0, len(weight))
        if self.uses_w8a8 and len(x) > skinny_gemm.MAX_ROWS and w8a8.supports(weight):
            return w8a8.w8a8_gemm(x, weight, scales, bias)
        return functional.linear(x, weight.to(x.dtype).mul_(scales[:, None]), bias)
