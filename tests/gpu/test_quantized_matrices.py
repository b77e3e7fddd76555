"""Each quantized format on the Triton kernels, against the reference backend on the same weights."""

import pytest
import torch

from longreach_engine.config import ModelShape
from longreach_engine.kernels.gpu import linear
from longreach_engine.kernels.gpu.backend import TritonKernels
from longreach_engine.kernels.gpu.device_matrix import place_matrix
from longreach_engine.kernels.gpu.moe import ExpertAssignments
from longreach_engine.kernels.interface import LinearWeights
from support.driving import TRITON_DEVICE
from support.quantized_formats import FORMATS, random_weight

pytestmark = pytest.mark.slow

DEVICE = torch.device(TRITON_DEVICE)
DTYPE, TOLERANCE = (torch.bfloat16, 0.01) if DEVICE.type == "cuda" else (torch.float16, 2e-3)
OUTPUTS, INPUTS = 44, 768  # neither fills its last tile


def assert_close(ours, exact):
    assert ((ours.float().cpu() - exact).norm(dim=1) <= TOLERANCE * exact.norm(dim=1)).all()


@pytest.fixture(params=FORMATS)
def weight(request):
    torch.manual_seed(0)
    return random_weight(request.param, OUTPUTS, INPUTS)


@pytest.fixture
def kernels():
    return TritonKernels(ModelShape(1, 64, 64, 2, 2, 64, 100, True), DTYPE, DEVICE, 512)


def test_a_gemv_a_skinny_gemm_and_slices_for_cublas_match(weight, kernels, monkeypatch):
    monkeypatch.setattr(linear, "_SLICE_ELEMENTS", 16 * INPUTS)
    layer, x = kernels.linear(LinearWeights(weight), None), torch.randn(70, INPUTS).to(DTYPE)
    for rows in (1, 5, 70):
        assert_close(layer(x[:rows].to(DEVICE)), x[:rows].float() @ weight.dequantize().T)


def test_an_embedding_gives_the_exact_values(weight):
    kernels = TritonKernels(ModelShape(1, 64, 64, 2, 2, 64, 100, True), torch.float32, DEVICE, 512)
    tokens = torch.tensor([43, 0, 7], dtype=torch.int32)
    torch.testing.assert_close(
        kernels.embedding(weight)(tokens.to(DEVICE)).cpu(), weight.dequantize()[tokens]
    )


def test_experts_match(weight):
    x, expert_ids = torch.randn(3, INPUTS).to(DTYPE), torch.tensor([[3], [0], [3]])
    assignments = ExpertAssignments(expert_ids.to(DEVICE), num_experts=4)
    ours = assignments.grouped_gemm(x.to(DEVICE), place_matrix(weight, DTYPE, DEVICE), None)
    chosen = weight.dequantize().unflatten(0, (4, -1))[expert_ids[:, 0]]
    assert_close(ours, (chosen @ x.float()[..., None])[..., 0])


@pytest.mark.parametrize(
    ("name", "bits"), [("Q4_0", 4.5), ("Q4_K", 4.625), ("MXFP4", 4.5), ("fp8-block", 8.25)]
)
def test_a_matrix_stays_small_on_the_device(name, bits):
    placed = place_matrix(random_weight(name, OUTPUTS, INPUTS), DTYPE, DEVICE)
    assert (
        8 * sum(each.nbytes for each in placed if isinstance(each, torch.Tensor)) == bits * OUTPUTS * INPUTS
    )
