"""The host's memory and cores, within a container's limits, and the settings of malloc and OpenMP."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

STEP_BLOCK_BYTES = 32 << 20  # covers an inference step's activations, and is the most that glibc takes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # mallopt's parameters, from malloc.h


def _cgroups(root: Path) -> Iterator[Path]:
    """This process's cgroup (version 2) and its ancestors, any of which may set a limit."""
    for line in _read_words(root / "proc/self/cgroup"):
        if line.startswith("0::/"):
            own = Path(line.removeprefix("0::/"))
            yield from (root / "sys/fs/cgroup" / folder for folder in (own, *own.parents))


def _read_words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []


def free_memory(root: Path = Path("/")) -> int:
    """In bytes. The file cache counts as free, since the system gives it up on demand."""
    free = psutil.virtual_memory().available
    layouts = [(group, "memory.max", "anon") for group in _cgroups(root)]
    layouts.append((root / "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"))  # version 1
    for group, limit_file, used_key in layouts:
        limit, statistics = _read_words(group / limit_file), _read_words(group / "memory.stat")
        if limit and limit[0].isdigit():
            used = int(statistics[statistics.index(used_key) + 1]) if used_key in statistics else 0
            free = min(free, int(limit[0]) - used)
    return max(free, 0)


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.4g} MiB"


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores. A hyperthread shares its core's vector units, and would only contend for them."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    quotas = [_read_words(group / "cpu.max") for group in _cgroups(root)]
    version_1 = root / "sys/fs/cgroup/cpu"
    quotas.append(_read_words(version_1 / "cpu.cfs_quota_us") + _read_words(version_1 / "cpu.cfs_period_us"))
    for quota in quotas:
        if quota and quota[0].isdigit():
            cores = min(cores, max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return cores


def shorten_openmp_spinning() -> None:
    """Unless the user has chosen otherwise. It takes effect only if torch is not yet imported.

    By default torch's threads spin for milliseconds at each barrier, on the core that a late one needs.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def return_freed_memory() -> None:
    """Give the system what malloc has kept, such as the temporaries of loading a model."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory(max_block_bytes: int | None = None) -> None:
    """Make malloc keep freed blocks of up to that size, or of any size, for reuse.

    By default glibc returns each large block to the system, and every step then faults its activations in
    again. A server sets a bound, so that the large tensors which it frees after loading are still returned.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    if max_block_bytes is None:
        settings = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
    else:
        settings = {_M_MMAP_THRESHOLD: max_block_bytes, _M_TRIM_THRESHOLD: 3 * max_block_bytes}
    for parameter, value in settings.items():
        ctypes.CDLL(None).mallopt(parameter, value)
