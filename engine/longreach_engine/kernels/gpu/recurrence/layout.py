"""What the recurrent kernels share: a layer's sizes, its gates, and the addresses of its state."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longreach_engine.kernels.recurrence import NO_STATE

_NO_STATE = tl.constexpr(NO_STATE)


class Sizes(NamedTuple):
    """Compile-time constants. The padded ones are powers of two."""

    delta_rule: tl.constexpr
    heads: tl.constexpr
    key_heads: tl.constexpr
    key_size: tl.constexpr
    padded_key_size: tl.constexpr
    value_size: tl.constexpr
    channels: tl.constexpr  # of qkv
    projected_width: tl.constexpr


class Gates(NamedTuple):
    """The weights that give a row's decay and beta."""

    decay_rate: Tensor
    dt_bias: Tensor
    min_dt: tl.constexpr
    max_dt: tl.constexpr


class States(NamedTuple):
    """Element e of a state is element e % `page_elements` of its page number e // `page_elements`."""

    pool: Tensor
    sources: Tensor  # [segments, pages]
    targets: Tensor
    pages: tl.constexpr  # of one state
    page_elements: tl.constexpr
    page_stride: tl.constexpr


@triton.jit
def _locate(states: States, table: tl.tensor, segment: tl.tensor, element: tl.tensor) -> tl.tuple:
    """An element's page and its address."""
    index = tl.minimum(element // states.page_elements, states.pages - 1)  # a masked one may lie past the end
    page = tl.load(table + segment * states.pages + index)
    # With a remainder here, Triton would lose the alignment that it needs for vector loads.
    return page, states.pool + page.to(tl.int64) * states.page_stride + (
        element - index * states.page_elements
    )


@triton.jit
def load_state(
    states: States, segment: tl.tensor, start: tl.tensor, offsets: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Of a segment's source, elements `start + offsets`, which must lie in the same page as `start`."""
    page, first = _locate(states, states.sources, segment, start)
    return tl.load(first + offsets, mask & (page != _NO_STATE), 0.0)


@triton.jit
def store_state(
    states: States, segment: tl.tensor, start: tl.tensor, offsets: tl.tensor, values: tl.tensor,
    mask: tl.tensor,
) -> None:  # fmt: skip
    """As `load_state`, to its target."""
    _, first = _locate(states, states.targets, segment, start)
    tl.store(first + offsets, values, mask)


@triton.jit
def load_gates(
    projected: tl.tensor, rows: tl.tensor, head: tl.tensor, gates: Gates, sizes: Sizes
) -> tl.tuple:
    """The logarithm of each row's decay, and its beta."""
    a_column = sizes.channels + sizes.heads * sizes.value_size + head
    source = projected + rows.to(tl.int64) * sizes.projected_width + a_column
    a = tl.load(source).to(tl.float32) + tl.load(gates.dt_bias + head)
    softplus = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
    dt = tl.clamp(softplus, gates.min_dt, gates.max_dt, tl.PropagateNan.ALL)
    beta = tl.sigmoid(tl.load(source + sizes.heads).to(tl.float32)) if sizes.delta_rule else dt
    return dt * tl.load(gates.decay_rate + head), beta


@triton.jit
def qkv_columns(head: tl.tensor, sizes: Sizes) -> tl.tuple:
    """Where a head's q, k and v begin in a row of `qkv`."""
    KEYS_WIDTH: tl.constexpr = sizes.key_heads * sizes.key_size
    q_column = head // (sizes.heads // sizes.key_heads) * sizes.key_size
    return q_column, KEYS_WIDTH + q_column, 2 * KEYS_WIDTH + head * sizes.value_size
