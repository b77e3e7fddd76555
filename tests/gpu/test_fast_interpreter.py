"""The tests' patches to Triton's interpreter change no result. As a script, this file runs without them."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from longreach_engine import Sampling
from longreach_engine.kernels.gpu.backend import TritonKernels
from longreach_engine.kernels.gpu.device_matrix import place_matrix
from longreach_engine.kernels.gpu.moe import ExpertAssignments
from longreach_engine.kernels.gpu.sampling import sample
from longreach_engine.plan import SamplingMetadata
from support.kernels import Subject

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="no interpreter on a GPU"),
]


def digest_of_every_kernels_results():
    digest = hashlib.sha256()

    class Recorder(Subject):
        def assert_close(self, ours, exact, slack=1.0):
            digest.update(ours.numpy().tobytes())

    def recorder(dtype, quantized_kv):
        return Recorder(
            lambda shape: TritonKernels(shape, dtype, torch.device("cpu"), 64, quantized_kv),
            lambda x: x.to(dtype, copy=True),
            tolerance=0,
        )

    recorder(torch.float16, False).check_linear_layers(2, 40, 300, quantization="int8")
    recorder(torch.float16, True).check_attention(24, 2, [(9, 1)], rule="grouped")
    recorder(torch.float32, False).check_attention(16, 1, [(3,), (1,)], shards=2)
    assignments = ExpertAssignments(torch.tensor([[0, 2], [2, 1]]), num_experts=3)
    experts = place_matrix(torch.randn(60, 40), torch.float32, torch.device("cpu"))
    digest.update(assignments.grouped_gemm(torch.randn(2, 40), experts, None).numpy())
    logits = torch.randn(8, 50)
    metadata = [SamplingMetadata(Sampling(top_p=0.5), seed) for seed in range(len(logits))]
    digest.update(sample(logits, logits, metadata).tokens.numpy())
    return digest.hexdigest()


def test_the_patched_interpreter_gives_the_same_bits_as_tritons_own():
    import fast_interpreter

    paths = [path for path in sys.path if Path(path) != Path(fast_interpreter.__file__).parent]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    unpatched = subprocess.run([sys.executable, __file__], env=env, capture_output=True, text=True)
    assert unpatched.returncode == 0, unpatched.stderr
    assert unpatched.stdout.strip() == digest_of_every_kernels_results()


if __name__ == "__main__":
    assert "fast_interpreter" not in sys.modules
    print(digest_of_every_kernels_results())
