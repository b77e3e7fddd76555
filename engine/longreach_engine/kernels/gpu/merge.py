"""Split-K's reduction: merging each token's partial attention states by their log-sum-exp.

partials        as in `layout.py`
partial_starts  [tokens + 1]
out             [tokens, heads, head size]
lse             [tokens, heads], or None
sinks           [heads], or None. A sink is one more partial, whose output is 0.
"""

import triton
import triton.language as tl
from torch import Tensor

from longreach_engine.config import ModelShape
from longreach_engine.kernels.gpu.dependent_launch import wait_for_inputs
from longreach_engine.kernels.gpu.layout import Partials, padded_head_size

EMPTY_LSE = tl.constexpr(-1e30)  # the log-sum-exp of no keys. It is finite, so that differences are not NaN.
_SMALL_BATCH_TOKENS = 128
_FULL_TILE_HEAD_SIZE = 256  # a larger head needs smaller tiles


@triton.jit
def _merge_partials(
    partials: Partials, partial_starts: tl.tensor, out: tl.tensor, lse: tl.tensor, sinks: tl.tensor,
    HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, PADDED_HEAD_SIZE: tl.constexpr, TILE_PARTIALS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    heads, dims = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS), tl.arange(0, PADDED_HEAD_SIZE)
    wait_for_inputs()
    start, stop = tl.load(partial_starts + token), tl.load(partial_starts + token + 1)
    weighted = tl.zeros((TILE_HEADS, PADDED_HEAD_SIZE), tl.float32)
    max_lse, weight_sum = tl.full((TILE_HEADS,), EMPTY_LSE, tl.float32), tl.zeros((TILE_HEADS,), tl.float32)
    if sinks is not None:
        max_lse, weight_sum = tl.load(sinks + heads, heads < HEADS, 0.0), weight_sum + 1
    for first in range(start, stop, TILE_PARTIALS):
        partial = first + tl.arange(0, TILE_PARTIALS)[:, None]
        index, exists = partial * HEADS + heads[None, :], (partial < stop) & (heads[None, :] < HEADS)
        tile_lse = tl.load(partials.lse + index, exists, EMPTY_LSE)
        tile_mask = exists[:, :, None] & (dims < HEAD_SIZE)
        tile_out = tl.load(partials.out + index[:, :, None] * HEAD_SIZE + dims, tile_mask, 0.0)
        new_max = tl.maximum(max_lse, tl.max(tile_lse, 0))
        weights, rescale = tl.exp(tile_lse - new_max[None, :]), tl.exp(max_lse - new_max)
        weighted = weighted * rescale[:, None] + tl.sum(tile_out * weights[:, :, None], 0)
        max_lse, weight_sum = new_max, weight_sum * rescale + tl.sum(weights, 0)
    mask = (heads[:, None] < HEADS) & (dims < HEAD_SIZE)
    tl.store(out + (token * HEADS + heads[:, None]) * HEAD_SIZE + dims, weighted / weight_sum[:, None], mask)
    if lse is not None:
        tl.store(lse + token * HEADS + heads, max_lse + tl.log(weight_sum), heads < HEADS)


def merge_partials(
    partials: Partials, partial_starts: Tensor, out: Tensor, lse: Tensor | None, shape: ModelShape,
    pdl: bool, sinks: Tensor | None = None,
) -> None:  # fmt: skip
    padded_size = padded_head_size(shape.head_size)
    shrink = max(1, padded_size // _FULL_TILE_HEAD_SIZE)
    # Split-K gives each token of a small batch many partials, and each token of a large batch few.
    tile_partials, tile_heads = (32 // shrink, 1) if len(out) <= _SMALL_BATCH_TOKENS else (1, 16 // shrink)
    _merge_partials[len(out), triton.cdiv(shape.heads, tile_heads)](
        partials, partial_starts, out, lse, sinks,
        shape.heads, shape.head_size, padded_size, tile_partials, tile_heads,
        launch_pdl=pdl,
    )  # fmt: skip
