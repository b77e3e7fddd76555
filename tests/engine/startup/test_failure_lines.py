"""An unexpected error ends start-up with one line that names it."""

import sysconfig

import pytest
from triton.compiler.errors import CompilationError
from triton.runtime import build

from longreach_engine import StartupError
from longreach_engine.execution.backend import CPUBackend
from support.driving import Driver

pytestmark = pytest.mark.slow


@pytest.fixture
def line_for(tiny, monkeypatch):
    def start(fail):
        monkeypatch.setattr(CPUBackend, "build_runner", lambda *_: fail())
        with pytest.raises(StartupError) as caught:
            Driver.load(tiny)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return start


@pytest.fixture
def build_launcher(tmp_path, monkeypatch):
    """Triton's own build of a C module, as at its first launch."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    return lambda: build.compile_module_from_src("#include <Python.h>\n#error no good", "launcher")


def test_a_missing_c_compiler(line_for, build_launcher, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "needs a C compiler" in line_for(build_launcher)


def test_missing_python_headers(line_for, build_launcher, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "false")
    assert "Python.h" not in line_for(build_launcher)  # they are there, so the compiler is at fault
    paths = sysconfig.get_paths() | {"include": str(tmp_path)}
    monkeypatch.setattr(sysconfig, "get_paths", lambda *_, **__: paths)
    assert f"{tmp_path} has no Python.h" in line_for(build_launcher)


def test_a_compilation_error_is_named_without_the_source_of_each_caller(line_for):
    def compile_kernel():
        inner = CompilationError("def inner():\n  pass", None, "type fp8e4nv not supported")
        raise CompilationError("def outer():\n  inner()", None) from inner

    assert line_for(compile_kernel).endswith("CompilationError: type fp8e4nv not supported.")


def test_a_failed_capture_is_named_by_its_first_error(line_for):
    def capture():
        try:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nSee the docs.")
        finally:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    assert "not permitted when stream is capturing" in line_for(capture)
