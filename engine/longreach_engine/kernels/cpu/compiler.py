"""Numba's settings: the target instruction set, the decorators, and the disk cache of compiled kernels."""

import contextlib
import errno
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
import xxhash
from llvmlite import binding
from numba.core.caching import FunctionCache

_log = logging.getLogger(__name__)
_warned: set[str] = set()  # each cause is logged once, not for each kernel

_PROBE = """
define void @probe(ptr %wide, ptr %narrow) {
  %x = load <16 x float>, ptr %wide
  %sum = fadd <16 x float> %x, %x
  %rounded = fptrunc <16 x float> %sum to <16 x bfloat>
  store <16 x bfloat> %rounded, ptr %narrow
  ret void
}
"""


def _target() -> tuple[str, str]:
    """The CPU that Numba compiles for, and its features."""
    if numba.config.CPU_NAME:
        # By default, Numba would add the host's features to those of the named CPU.
        os.environ.setdefault("NUMBA_CPU_FEATURES", "")
        numba.config.reload_config()
    features = numba.config.CPU_FEATURES
    name = numba.config.CPU_NAME or binding.get_host_cpu_name()
    return name, binding.get_host_cpu_features().flatten() if features is None else features


def target_machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(cpu=CPU_NAME, features=CPU_FEATURES, jit=True)


def _cache_folder() -> str:
    """A folder named after the kernels' sources. Numba itself checks only the entry point's own file."""
    package = Path(__file__).parent
    paths = [*sorted(package.rglob("*.py")), package.parent / "attention_options.py"]
    digest = xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in paths))
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    with contextlib.suppress(RuntimeError):  # the user has no home, which `_open_cache` reports
        home = home.expanduser()
    return str(Path(numba.config.CACHE_DIR or home / "longreach") / digest)


CPU_NAME, CPU_FEATURES = _target()
# A sample is compiled, because only LLVM knows which features a CPU's name implies.
_ASSEMBLY = str(target_machine().emit_assembly(binding.parse_assembly(_PROBE)))
CACHE_FOLDER = _cache_folder()
AVX512 = "zmm" in _ASSEMBLY
AVX512_BF16 = AVX512 and "vcvtneps2bf16" in _ASSEMBLY


def warn_uncached(error: Exception) -> None:
    cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    if cause not in _warned:
        _warned.add(cause)
        _log.warning(
            "The CPU kernels cannot be cached in %s: %s. They are compiled at every start. "
            "Set NUMBA_CACHE_DIR to a folder that can be written.",
            CACHE_FOLDER,
            cause,
        )


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache of one function, in which a fault costs only a compilation."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # unpickling a damaged file can raise anything
            with contextlib.suppress(OSError):
                self.flush()  # empties the index, so that the kernel is saved anew
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except Exception as error:
            warn_uncached(error)


def _open_cache(function: Callable[..., object]) -> _KernelCache:
    """Raises `OSError` if the folder cannot be written.

    Numba would then cache beside the sources, where it would miss a change to any file but the kernel's own.
    """
    if CACHE_FOLDER.startswith("~"):
        raise FileNotFoundError(errno.ENOENT, "the user has no home folder")
    Path(CACHE_FOLDER).mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=CACHE_FOLDER).close()
    previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, CACHE_FOLDER
    try:
        return _KernelCache(function)
    except RuntimeError as error:  # Numba can write neither its own subfolder nor anywhere else
        raise PermissionError(errno.EACCES, "a folder inside it cannot be written") from error
    finally:
        numba.config.CACHE_DIR = previous


def kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile an entry point that Python calls, and cache it if possible. For loops, see `parallel.py`.

    It releases the GIL, so that the threads that save and load KV pages can run meanwhile.
    """
    compiled = numba.njit(function, nogil=True, error_model="numpy")
    try:
        compiled._cache = _open_cache(function)  # what `cache=True` does, with a cache of our own
    except OSError as error:
        warn_uncached(error)
    return cast(Function, compiled)


def routine[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a function that only kernels call. It cannot allocate arrays, and so counts no references."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(Function, numba.njit(function, **options))
