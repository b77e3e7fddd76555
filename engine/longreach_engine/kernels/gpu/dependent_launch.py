"""Programmatic dependent launch (PDL), on Hopper and later: a kernel starts while the one before it ends.

A decode is hundreds of kernels of a few microseconds each, so the gaps between them matter. A kernel that is
launched with `launch_pdl` may read only weights until it calls `wait_for_inputs`, and every one of its
programs must make that call. Without `launch_pdl` it has nothing to wait for.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq


@triton.jit
def wait_for_inputs() -> None:
    """Wait until the kernel before this one has ended, and let the next one start."""
    if cuda_capability_geq(9, 0):
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
