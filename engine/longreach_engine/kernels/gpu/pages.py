"""Rotating queries and keys, and writing keys and values into their pages.

In the layout of `slots.py`, consecutive pages form an ordinary tensor, which a library's attention can
read in place.
"""

import triton
import triton.language as tl
from torch import Tensor

from longreach_engine.config import ModelShape
from longreach_engine.kernels.interface import MIN_AMAX

_HEAD_BLOCK = 8
_LEAST_PEAK = tl.constexpr(MIN_AMAX)


@triton.jit
def _store_heads(
    target: tl.tensor, scales: tl.tensor, heads: tl.tensor, pairs: tl.tensor, x: tl.tensor, y: tl.tensor,
    inside: tl.tensor, HALF: tl.constexpr,
) -> None:  # fmt: skip
    """x and y are the heads' halves."""
    if scales is not None:
        scale = tl.maximum(tl.max(tl.maximum(tl.abs(x), tl.abs(y)), 1), _LEAST_PEAK)[:, None] / 127
        tl.store(scales + heads + 0 * pairs, scale, inside & (pairs == 0))
        x, y = tl.floor(x / scale + 0.5), tl.floor(y / scale + 0.5)
    tl.store(target + heads * 2 * HALF + pairs, x, inside)
    tl.store(target + heads * 2 * HALF + HALF + pairs, y, inside)


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor, cos: tl.tensor, sin: tl.tensor, slots: tl.tensor, keys: tl.tensor, values: tl.tensor,
    key_scales: tl.tensor, value_scales: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    HALF: tl.constexpr, HALF_BLOCK: tl.constexpr, HEAD_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]  # queries, then keys
    pairs = tl.arange(0, HALF_BLOCK)[None, :]
    is_query = (heads < HEADS) & (pairs < HALF)
    is_key = (heads >= HEADS) & (heads < HEADS + KV_HEADS) & (pairs < HALF)

    source = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * 2 * HALF + pairs
    x = tl.load(source, is_query | is_key, 0.0).to(tl.float32)
    y = tl.load(source + HALF, is_query | is_key, 0.0).to(tl.float32)
    c = tl.load(cos + row * HALF + pairs, pairs < HALF, 0.0)
    s = tl.load(sin + row * HALF + pairs, pairs < HALF, 0.0)
    x, y = x * c - y * s, y * c + x * s
    tl.debug_barrier()  # several threads may hold one element, and all must read it before any writes
    tl.store(source, x, is_query)
    tl.store(source + HALF, y, is_query)

    stored = tl.load(slots + row).to(tl.int64) * KV_HEADS + heads - HEADS
    _store_heads(keys, key_scales, stored, pairs, x, y, is_key, HALF)
    value = source + KV_HEADS * 2 * HALF
    x, y = tl.load(value, is_key, 0.0).to(tl.float32), tl.load(value + HALF, is_key, 0.0).to(tl.float32)
    _store_heads(values, value_scales, stored, pairs, x, y, is_key, HALF)


def rotate_and_store(
    qkv: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, kv: list[Tensor], shape: ModelShape
) -> None:
    """qkv: [rows, (heads + 2 KV heads) * size], whose queries turn in place; cos, sin: [rows * size / 2]."""
    half = shape.head_size // 2
    _rotate_and_store[len(qkv), triton.cdiv(shape.heads + shape.kv_heads, _HEAD_BLOCK)](
        qkv, cos, sin, slots, *kv[0], *(kv[1] if len(kv) > 1 else (None, None)),
        shape.heads, shape.kv_heads, half, triton.next_power_of_2(half), _HEAD_BLOCK,
    )  # fmt: skip
