"""Moving a step's small arrays to and from the device without waiting for it."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT = 16  # Triton compiles another variant of a kernel for a pointer that is less aligned


def upload(arrays: list[NDArray[Any]], device: torch.device, into: Tensor | None = None) -> list[Tensor]:
    """Send all the arrays in one copy, and return them flat. They lie in order, in `into` if given."""
    *starts, size = accumulate((array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays), initial=0)
    # torch does not hand pinned memory out again until the copies from it have run.
    staging = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    target = torch.empty(size, dtype=torch.uint8, device=device) if into is None else into[:size]
    views, staged = [], staging.numpy()
    for start, array in zip(starts, arrays, strict=True):
        staged[start : start + array.nbytes] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        views.append(target[start : start + array.nbytes].view(getattr(torch, array.dtype.name)))
    target.copy_(staging, non_blocking=True)
    return views


def download(tensors: list[Tensor]) -> Callable[[], list[Any]]:
    """Queue the copies. The result waits for them alone, not for work that is queued later."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    copied = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def wait() -> list[Any]:
        if copied is not None:
            copied.synchronize()
        return [copy.tolist() for copy in copies]

    return wait
