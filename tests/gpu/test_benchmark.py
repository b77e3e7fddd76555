import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

RUN_WITHOUT_SERVER_PACKAGES = """
import runpy, sys
sys.modules.update(fastapi=None, pydantic=None)
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def test_the_gpu_benchmark_runs_as_a_toy_with_no_network_fastapi_or_pydantic():
    script = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
    env = os.environ | {"TRITON_INTERPRET": "1", "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        [sys.executable, "-c", RUN_WITHOUT_SERVER_PACKAGES, script, "--toy"],
        env=env,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("\n| ") == 10
