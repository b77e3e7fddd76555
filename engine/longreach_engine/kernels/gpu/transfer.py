"""Asynchronous copies of a step's small arrays between the host and the device."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT = 16  # Triton compiles another variant of a kernel for a pointer that is less aligned
_MAX_ARRAYS = 64  # in one upload


def static_buffer(elements: int, device: torch.device) -> Tensor:
    """A `buffer` for uploads of arrays that have that many 32-bit elements between them."""
    return torch.empty(4 * elements + _MAX_ARRAYS * _ALIGNMENT, dtype=torch.uint8, device=device)


def upload(arrays: list[NDArray[Any]], device: torch.device, buffer: Tensor | None = None) -> list[Tensor]:
    """Send all the arrays in one copy, and return them flattened. They lie in order, in `buffer` if given."""
    padded_sizes = (array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays)
    *starts, size = accumulate(padded_sizes, initial=0)
    # This can go out of scope at once: torch does not reuse pinned memory until the copies from it have run.
    staging = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    target = torch.empty(size, dtype=torch.uint8, device=device) if buffer is None else buffer[:size]
    views, staging_bytes = [], staging.numpy()
    for start, array in zip(starts, arrays, strict=True):
        stop = start + array.nbytes
        staging_bytes[start:stop] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        views.append(target[start:stop].view(getattr(torch, array.dtype.name)))
    target.copy_(staging, non_blocking=True)
    return views


def download(tensors: list[Tensor]) -> Callable[[], list[Any]]:
    """Queue the copies. The returned function waits for them, but not for work that is queued later."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    copied = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def wait() -> list[Any]:
        if copied is not None:
            copied.synchronize()
        return [copy.tolist() for copy in copies]

    return wait
