"""`test_numba.py` again, compiled for older instruction sets that this CPU can also run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("cpu", "feature", "avx512_and_bf16"),
    [("haswell", "avx2", "False False"), ("skylake-avx512", "avx512vl", "True False")],
)
def test_the_kernel_tests_pass_on_an_older_cpu(cpu, feature, avx512_and_bf16):
    if not binding.get_host_cpu_features().get(feature):
        pytest.skip(f"this CPU has no {feature}")
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).with_name("test_numba.py"))]
    env = os.environ | {"NUMBA_CPU_NAME": cpu, "EXPECTED_VECTORS": avx512_and_bf16}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
