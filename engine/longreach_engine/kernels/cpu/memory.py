"""Memory for weights and KV, on huge pages: streaming gigabytes through 4 KiB pages thrashes the TLB."""

import contextlib
import math
import mmap

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float32]
type BFloats = NDArray[np.uint16]  # NumPy has no bfloat16, so these are the raw bits
type Ints = NDArray[np.int32]

_SLAB_ELEMENTS = 1 << 27


def reserve(*shape: int) -> BFloats:
    """An array of zeros that takes no physical memory until it is written."""
    mapping = mmap.mmap(-1, 2 * math.prod(shape), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint16).reshape(shape)


def fault_in(array: BFloats) -> None:
    """Make the OS back an array with physical memory, by a write to each OS page that changes nothing."""
    array.reshape(-1)[:: mmap.PAGESIZE // array.itemsize] |= 0


class Arena:
    """A bump allocator. It lays arrays end to end, so that small ones share huge pages."""

    def __init__(self) -> None:
        self._free: BFloats = np.empty(0, np.uint16)

    def allocate(self, *shape: int) -> BFloats:
        size = math.prod(shape)
        if size > len(self._free):
            self._free = reserve(max(size, _SLAB_ELEMENTS))
        array, self._free = self._free[:size], self._free[size:]
        return array.reshape(shape)
