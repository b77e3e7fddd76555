"""W8A8 GEMMs: their results, and the rules that torch's ops have on a GPU alone."""

import pytest
import torch
from torch import _meta_registrations

from longreach_engine.config import ModelShape
from longreach_engine.kernels.gpu.backend import TritonKernels
from longreach_engine.model.quantization import quantize
from support.driving import TRITON_DEVICE
from support.kernels import dense

pytestmark = pytest.mark.slow

HAS_FP8 = TRITON_DEVICE == "cpu" or torch.cuda.get_device_capability() >= (8, 9)
FORMATS = ["int8", pytest.param("fp8", marks=pytest.mark.skipif(not HAS_FP8, reason="this GPU has no FP8"))]
# Rounding to steps of s leaves an RMS error of s / sqrt(12). For int8 and a row whose largest value is up to
# 5 standard deviations, that is 1.1%. E4M3's steps are at most an eighth of a value, which gives 3.6%.
TOLERANCES = {"int8": 0.015, "fp8": 0.04}


def multiply(weights, x):
    shape = ModelShape(1, 64, 64, 2, 2, 64, 100, True)
    kernels = TritonKernels(shape, torch.float16, torch.device(TRITON_DEVICE), 512)
    return kernels.linear(weights, None)(x.to(TRITON_DEVICE, torch.float16)).float().cpu()


@pytest.mark.parametrize("quantization", FORMATS)
@pytest.mark.filterwarnings("ignore:invalid value")  # NumPy's, in the interpreter
@pytest.mark.parametrize("biased", [False, True])
def test_each_row_is_right_to_8_bits_of_its_own_size_and_a_nan_stays_in_its_row(quantization, biased):
    torch.manual_seed(0)
    weights = quantize(dense(1040, 208, biased), quantization)
    x = torch.randn(70, 208) * torch.logspace(-2, 2, 70)[:, None]
    x[3], x[0, 5], x[1, 5] = 0, torch.nan, torch.inf
    exact = torch.nn.functional.linear(x, weights.weight.dequantize(), weights.bias)
    ours = multiply(weights, x)
    assert not ours[:2].isfinite().any()
    assert ((ours - exact)[2:].norm(dim=1) <= TOLERANCES[quantization] * exact[2:].norm(dim=1)).all()


@pytest.mark.parametrize("quantization", FORMATS)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "is_native"),
    [(65, 48, 32, True), (64, 48, 32, False), (65, 41, 32, False), (65, 48, 36, False)],
)
def test_torchs_ops_get_only_what_they_take_on_a_gpu(
    monkeypatch, quantization, rows, outputs, inputs, is_native
):
    calls, int_mm, scaled_mm = [], torch._int_mm, torch._scaled_mm

    def checked_int_mm(a, b):
        calls.append(_meta_registrations.meta__int_mm(a, b))
        assert len(a) > 16 and b.shape[0] % 8 == b.shape[1] % 8 == 0  # the CUDA kernel's own checks
        assert a.is_contiguous() and b.T.is_contiguous()
        return int_mm(a, b)

    def checked_scaled_mm(*operands, out_dtype):
        with monkeypatch.context() as patch:
            patch.setattr(_meta_registrations, "device_hint", lambda _: "cuda")
            calls.append(_meta_registrations.meta_scaled_mm(*operands, out_dtype=out_dtype))
        assert out_dtype == torch.bfloat16
        return scaled_mm(*operands, out_dtype=out_dtype)

    monkeypatch.setattr(torch, "_int_mm", checked_int_mm)
    monkeypatch.setattr(torch, "_scaled_mm", checked_scaled_mm)
    multiply(quantize(dense(outputs, inputs), quantization), torch.randn(rows, inputs))
    assert len(calls) == is_native
