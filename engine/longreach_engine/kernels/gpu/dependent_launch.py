"""Programmatic dependent launch (PDL), on Hopper and later: a kernel starts while the one before it ends.

A decode is hundreds of kernels of a few microseconds each, so the gaps between them matter. A kernel that is
launched with `launch_pdl=supports_pdl(device)` may read only weights until it calls `wait_for_inputs`, and
every one of its programs must make that call.
"""

import os
from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

_MODE = tl.constexpr(int(os.environ.get("PDL", "1")))


@cache
def supports_pdl(device: torch.device) -> bool:
    return _MODE.value > 0 and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@triton.jit
def wait_for_inputs() -> None:
    """Wait until the kernel before this one has ended, and let the next one start."""
    if cuda_capability_geq(9, 0):
        if _MODE == 2:
            gdc_launch_dependents()
        gdc_wait()
        if _MODE == 1:
            gdc_launch_dependents()
