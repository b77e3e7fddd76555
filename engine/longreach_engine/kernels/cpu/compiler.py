"""Numba's settings: the target instruction set, the decorators, and the disk cache of compiled kernels."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

import numba
import xxhash
from llvmlite import binding

Function = TypeVar("Function", bound=Callable[..., object])

MIN_PARALLEL_ROWS = 16  # for fewer rows, waking the threads costs more than one elementwise pass does

_PROBE = """
define void @probe(ptr %wide, ptr %narrow) {
  %x = load <16 x float>, ptr %wide
  %sum = fadd <16 x float> %x, %x
  %rounded = fptrunc <16 x float> %sum to <16 x bfloat>
  store <16 x bfloat> %rounded, ptr %narrow
  ret void
}
"""


def _probe_assembly() -> str:
    """Compile a sample for Numba's target, because only LLVM knows which features a CPU's name implies."""
    if numba.config.CPU_NAME:
        # By default, Numba would add the host's features to those of the named CPU.
        os.environ.setdefault("NUMBA_CPU_FEATURES", "")
        numba.config.reload_config()
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = numba.config.CPU_FEATURES
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=numba.config.CPU_NAME or binding.get_host_cpu_name(),
        features=binding.get_host_cpu_features().flatten() if features is None else features,
    )
    return str(machine.emit_assembly(binding.parse_assembly(_PROBE)))


def _cache_folder() -> str:
    """A folder named after the kernels' sources. Numba itself checks only the entry point's own file."""
    package = Path(__file__).parent
    paths = [*sorted(package.glob("*.py")), package.parent / "attention_options.py"]
    digest = xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in paths))
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return str(Path(numba.config.CACHE_DIR or home / "longreach") / digest)


_ASSEMBLY = _probe_assembly()
_CACHE_FOLDER = _cache_folder()
AVX512 = "zmm" in _ASSEMBLY
AVX512_BF16 = AVX512 and "vcvtneps2bf16" in _ASSEMBLY


def kernel(function: Function) -> Function:
    """Compile an entry point that Python calls, and cache it on disk. Its `prange` loops use all threads.

    It releases the GIL, so that the threads that save and load KV pages can run meanwhile.
    """
    previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _CACHE_FOLDER
    try:
        compiled = numba.njit(function, parallel=True, nogil=True, cache=True, error_model="numpy")
    finally:
        numba.config.CACHE_DIR = previous
    return cast(Function, compiled)


def routine(function: Function) -> Function:
    """Compile a function that only kernels call. It cannot allocate arrays, and so counts no references."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(Function, numba.njit(function, **options))
