"""RMSNorm, optionally fused with the residual add.

    x, out  [tokens, row size]
    weight  [segments, width] in float32

Each of a row's first segments is normalized by itself. QK-norm has a segment for each query and key head,
and any other norm has one, the whole row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach_engine.kernels.gpu.dependent_launch import wait_for_inputs
from longreach_engine.kernels.interface import NormWeights


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, EPSILON: tl.constexpr, ADD: tl.constexpr,
    ROW_SIZE: tl.constexpr, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    offsets = tl.arange(0, PADDED_WIDTH)
    columns, mask = tl.program_id(1) * WIDTH + offsets, offsets < WIDTH
    elements = tl.program_id(0) * ROW_SIZE + columns
    wait_for_inputs()
    segment = tl.load(x + elements, mask, 0.0).to(tl.float32)
    segment *= tl.rsqrt(tl.sum(segment * segment) / WIDTH + EPSILON) * tl.load(weight + columns, mask, 0.0)
    if ADD:
        segment += tl.load(out + elements, mask, 0.0).to(tl.float32)
    tl.debug_barrier()  # several threads may hold one element, and all must read it before any writes it
    tl.store(out + elements, segment, mask)


def rms_norm(
    norm: NormWeights, x: Tensor, out: Tensor | None = None, add: bool = False, *, pdl: bool
) -> Tensor:
    """Store the result in `out`, which may be `x`, or add it to `out`."""
    out = torch.empty_like(x) if out is None else out
    segments, width = norm.weight.shape
    num_warps = 8 if segments == 1 else 1
    _rms_norm[len(x), segments](
        x, norm.weight, out, norm.epsilon, add, x.shape[1], width, triton.next_power_of_2(width),
        num_warps=num_warps, launch_pdl=pdl,
    )  # fmt: skip
    return out
