"""How much of this machine the process may use, counting a container's limits."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil


def _cgroups(root: Path) -> Iterator[Path]:
    """This process's cgroup (version 2) and its ancestors, any of which may set a limit."""
    for line in _words(root / "proc/self/cgroup"):
        if line.startswith("0::/"):
            own = Path(line.removeprefix("0::/"))
            yield from (root / "sys/fs/cgroup" / folder for folder in (own, *own.parents))


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []


def free_memory(root: Path = Path("/")) -> int:
    """In bytes. Cached files count as free, since the system gives them up on demand."""
    free = psutil.virtual_memory().available
    layouts = [(group, "memory.max", "anon") for group in _cgroups(root)]
    layouts.append((root / "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"))  # version 1
    for group, limit_file, used_key in layouts:
        limit, statistics = _words(group / limit_file), _words(group / "memory.stat")
        if limit and limit[0].isdigit():
            used = int(statistics[statistics.index(used_key) + 1]) if used_key in statistics else 0
            free = min(free, int(limit[0]) - used)
    return max(free, 0)


def keep_freed_memory() -> None:
    """glibc hands each large block back to the system, and faulting it in again halves training's speed."""
    if platform.libc_ver()[0] == "glibc":
        libc, trim_threshold, most_mappings = ctypes.CDLL(None), -1, -4
        libc.mallopt(most_mappings, 0)
        libc.mallopt(trim_threshold, -1)


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores: a core's second thread shares its vector units, and would only contend."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    quotas = [_words(group / "cpu.max") for group in _cgroups(root)]
    old = root / "sys/fs/cgroup/cpu"  # version 1
    quotas.append(_words(old / "cpu.cfs_quota_us") + _words(old / "cpu.cfs_period_us"))
    for quota in quotas:
        if quota and quota[0].isdigit():
            cores = min(cores, max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return cores
