"""The same kernel tests again, compiled for lesser CPUs that this one can stand in for."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding


@pytest.mark.parametrize(
    ("cpu", "needs", "vectors"),
    [("haswell", "avx2", "False False"), ("skylake-avx512", "avx512vl", "True False")],
)
def test_the_kernels_pass_on(cpu, needs, vectors):
    if not binding.get_host_cpu_features().get(needs):
        pytest.skip(f"this CPU has no {needs}")
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).with_name("test_numba.py"))]
    env = os.environ | {"NUMBA_CPU_NAME": cpu, "EXPECTED_VECTORS": vectors}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
