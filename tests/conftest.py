import os
import runpy
import sys
from pathlib import Path

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # test files run side by side, so torch must not spin

import pytest
import torch


def use_triton_interpreter():
    """Interpret Triton kernels in this process and its children. Call it before anything imports Triton."""
    folder = Path(__file__).parent / "support" / "interpreter"
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)]))
    sys.path.append(str(folder))
    runpy.run_path(str(folder / "sitecustomize.py"))


pytest.register_assert_rewrite("support")
if not torch.cuda.is_available():
    use_triton_interpreter()

from support.models import write_model  # noqa: E402


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))
