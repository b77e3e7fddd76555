"""The causal convolution of q, k and v, fused with SiLU and with the delta rule's L2 norm.

A row's earlier inputs are the rows before it, or else are in its chain's first source. So no row waits for
another, and a program takes a tile of any rows over as many channels as one key head has.
"""

import triton
import triton.language as tl
from torch import Tensor

from longreach_engine.kernels.gpu.recurrence.layout import Sizes, States, load_state, store_state
from longreach_engine.kernels.gpu.recurrence.plan import RecurrencePlan
from longreach_engine.kernels.recurrence import L2_EPSILON

_TILE_ROWS = 16
_L2_EPSILON = tl.constexpr(L2_EPSILON)


@triton.jit(do_not_specialize=["first_record", "num_rows"])
def _convolve(
    projected: tl.tensor, weight: tl.tensor, bias: tl.tensor, chain_offsets: tl.tensor,
    chain_sources: tl.tensor, ended_segments: tl.tensor, states: States, first_record: tl.tensor,
    qkv: tl.tensor, num_rows: tl.tensor, sizes: Sizes, WIDTH: tl.constexpr, TILE_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows, block = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None], tl.program_id(1)
    dims = tl.arange(0, sizes.padded_key_size)[None, :]
    channels = block * sizes.key_size + dims
    is_row, is_channel = rows < num_rows, (dims < sizes.key_size) & (channels < sizes.channels)
    mask = is_row & is_channel
    offsets, sources = tl.load(chain_offsets + rows, is_row, WIDTH), tl.load(chain_sources + rows, is_row, 0)
    ended = tl.load(ended_segments + rows, is_row, -1)
    # Most tiles of a prefill do neither.
    reads_state, writes_state = tl.min(offsets) < WIDTH - 1, tl.max(ended) >= 0
    own_start = (first_record + sizes.heads) * sizes.key_size * sizes.value_size + channels

    total = tl.zeros((TILE_ROWS, sizes.padded_key_size), tl.float32) + tl.load(
        bias + channels, is_channel, 0.0
    )
    for tap in tl.static_range(WIDTH):
        back = WIDTH - 1 - tap
        source = projected + (rows - back).to(tl.int64) * sizes.projected_width + channels
        inputs = tl.load(source, mask & (offsets >= back), 0.0).to(tl.float32)
        if tap < WIDTH - 1 and reads_state:
            stored = tl.minimum(offsets + tap, WIDTH - 2)
            inputs += load_state(
                states, sources, own_start + stored * sizes.channels, 0, mask & (offsets < back)
            )
        if tap > 0 and writes_state:
            start = own_start + (tap - 1) * sizes.channels
            store_state(states, tl.maximum(ended, 0), start, 0, inputs, mask & (ended >= 0))
        total += inputs * tl.load(weight + tap * sizes.channels + channels, is_channel, 0.0)

    total *= tl.sigmoid(total)
    if sizes.delta_rule and block < 2 * sizes.key_heads:
        scale = tl.where(block < sizes.key_heads, sizes.key_size**-0.5, 1.0)
        total *= scale * tl.rsqrt(tl.sum(total * total, 1) + _L2_EPSILON)[:, None]
    tl.store(qkv + rows.to(tl.int64) * sizes.channels + channels, total, mask)


def convolve(
    projected: Tensor, weight: Tensor, bias: Tensor, plan: RecurrencePlan, states: States, first_record: int,
    sizes: Sizes,
) -> Tensor:  # fmt: skip
    """Returns `qkv`, and stores the convolution's last inputs in each segment's target."""
    rows, (width, channels) = len(projected), weight.shape
    qkv = projected.new_empty(rows, channels)
    _convolve[triton.cdiv(rows, _TILE_ROWS), triton.cdiv(channels, sizes.key_size.value)](
        projected, weight, bias, plan.chain_offsets, plan.chain_sources, plan.ended_segments, states,
        first_record, qkv, rows, sizes, width, _TILE_ROWS,
    )  # fmt: skip
    return qkv
