"""Arrays for weights and KV, on huge pages: streaming gigabytes through 4 KiB pages starves the TLB."""

import contextlib
import math
import mmap
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
BFloats: TypeAlias = NDArray[np.uint16]
Ints: TypeAlias = NDArray[np.int32]

_SLAB = 1 << 27  # elements


def reserve(*shape: int) -> BFloats:
    """Zeros that take no memory until they are written."""
    space = mmap.mmap(-1, 2 * math.prod(shape), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        space.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(space, np.uint16).reshape(shape)


def make_resident(array: BFloats) -> None:
    """Write to each of the system's pages, and change nothing."""
    array.reshape(-1)[:: mmap.PAGESIZE // array.itemsize] |= 0


class Arena:
    """Lays arrays end to end, so that small ones share huge pages."""

    def __init__(self) -> None:
        self._rest: BFloats = np.empty(0, np.uint16)

    def take(self, *shape: int) -> BFloats:
        size = math.prod(shape)
        if size > len(self._rest):
            self._rest = reserve(max(size, _SLAB))
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken.reshape(shape)
