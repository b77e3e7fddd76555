"""Pinned host memory for pages, which a GPU reads and writes by DMA with no staging copy."""

import logging
import weakref
from queue import Empty, SimpleQueue

import torch
from torch import Tensor

_MIN_SLAB_BUFFERS = 16

_log = logging.getLogger(__name__)


class PinnedPool:
    """Buffers of one size. Each returns to the pool when the last view of it is dropped.

    Pinning is slow, and torch rounds each pinned allocation up to a power of two, which could double the
    host cache. So buffers are cut from slabs of such a size.
    """

    def __init__(self, buffer_bytes: int, pinned: bool) -> None:
        self._buffer_bytes, self.pinned = buffer_bytes, pinned
        self._slab_bytes = 1 << (_MIN_SLAB_BUFFERS * buffer_bytes - 1).bit_length()
        self._free: SimpleQueue[Tensor] = SimpleQueue()  # its `put` is safe in a finalizer

    def take(self) -> memoryview:
        try:
            buffer = self._free.get_nowait()
        except Empty:
            buffer, *others = self._new_slab().unfold(0, self._buffer_bytes, self._buffer_bytes)
            for other in others:
                self._free.put(other)
        owner = buffer.numpy()
        weakref.finalize(owner, self._free.put, buffer)
        return owner.data

    def _new_slab(self) -> Tensor:
        if self.pinned:
            try:
                return torch.empty(self._slab_bytes, dtype=torch.uint8, pin_memory=True)
            except RuntimeError as error:  # some systems limit pinned memory to less than they have
                self.pinned = False
                cause = str(error).partition("\n")[0]
                _log.warning("No more host memory can be pinned, so pages will move more slowly: %s", cause)
        return torch.empty(self._slab_bytes, dtype=torch.uint8)
