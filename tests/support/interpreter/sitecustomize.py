"""Applies `fast_interpreter` when Triton is imported, so that a process without Triton pays nothing.

conftest.py runs this file, and puts its folder on PYTHONPATH so that every child process runs it too.
"""

import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader


class TritonLoader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        if os.environ.get("TRITON_INTERPRET") == "1":
            from fast_interpreter import speed_up

            speed_up()


class TritonFinder:
    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name) if name == "triton" else None
        if spec:
            spec.loader = TritonLoader(name, spec.origin)
        return spec


if not any(type(finder).__name__ == "TritonFinder" for finder in sys.meta_path):  # an xdist worker is a child
    sys.meta_path.insert(0, TritonFinder())
