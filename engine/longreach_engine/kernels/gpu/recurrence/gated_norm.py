"""The recurrence's output gate and RMSNorm. A *group* is the columns that are normalized together."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach_engine.kernels.gpu.recurrence.layout import Sizes

_TILE_ELEMENTS = 1024


@triton.jit
def _gated_norm(
    mixed: tl.tensor, projected: tl.tensor, qkv: tl.tensor, weight: tl.tensor, skip: tl.tensor,
    out: tl.tensor, sizes: Sizes, EPSILON: tl.constexpr, GROUP_SIZE: tl.constexpr,
    PADDED_GROUP_SIZE: tl.constexpr, TILE_GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = sizes.heads * sizes.value_size
    row, offsets = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_GROUP_SIZE)[None, :]
    columns = (tl.program_id(1) * TILE_GROUPS + tl.arange(0, TILE_GROUPS)[:, None]) * GROUP_SIZE + offsets
    mask = (offsets < GROUP_SIZE) & (columns < WIDTH)
    x = tl.load(mixed + row * WIDTH + columns, mask, 0.0)
    z = tl.load(projected + row * sizes.projected_width + sizes.channels + columns, mask, 0.0).to(tl.float32)
    if skip is not None:
        v = tl.load(qkv + (row + 1) * sizes.channels - WIDTH + columns, mask, 0.0).to(tl.float32)
        x = (x + tl.load(skip + columns // sizes.value_size, mask, 0.0) * v) * z * tl.sigmoid(z)
    x *= tl.rsqrt(tl.sum(x * x, 1) / GROUP_SIZE + EPSILON)[:, None] * tl.load(weight + columns, mask, 0.0)
    if skip is None:
        x *= z * tl.sigmoid(z)
    tl.store(out + row * WIDTH + columns, x, mask)


def gated_norm(
    mixed: Tensor, projected: Tensor, qkv: Tensor, weight: Tensor, epsilon: float, skip: Tensor | None,
    sizes: Sizes,
) -> Tensor:  # fmt: skip
    """`skip` is Mamba-2's, which gates before the norm. The delta rule gates after it."""
    out = torch.empty_like(mixed, dtype=qkv.dtype).flatten(1)
    groups = (sizes.heads if skip is None else sizes.key_heads).value
    group_size = out.shape[1] // groups
    padded_size = triton.next_power_of_2(group_size)
    tile_groups = max(1, _TILE_ELEMENTS // padded_size)
    _gated_norm[len(out), triton.cdiv(groups, tile_groups)](
        mixed, projected, qkv, weight, skip, out, sizes, epsilon, group_size, padded_size, tile_groups
    )
    return out
