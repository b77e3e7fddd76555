"""RoPE fused with the KV cache write (vLLM's `rotary_embedding` and `reshape_and_cache`).

    qkv       [tokens, heads + 2 * KV heads, head size]; the queries are rotated in place
    cos, sin  [tokens, head size / 2]
    slots     [tokens] the slot mapping
    kv        as in `layout.py`

RoPE pairs element i of a head's first half, `x`, with element i of its second half, `y`.
"""

import triton
import triton.language as tl
from torch import Tensor

from longreach_engine.config import ModelShape
from longreach_engine.kernels.gpu.layout import LayerKV
from longreach_engine.kernels.interface import MIN_AMAX

_TILE_HEADS = 8
_MIN_AMAX = tl.constexpr(MIN_AMAX)


@triton.jit
def _load_halves(source: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    return tl.load(source, mask, 0.0).to(tl.float32), tl.load(source + HALF, mask, 0.0).to(tl.float32)


@triton.jit
def _write_to_cache(
    cache: tl.tensor, scales: tl.tensor, heads: tl.tensor, pairs: tl.tensor, x: tl.tensor, y: tl.tensor,
    mask: tl.tensor, HALF: tl.constexpr,
) -> None:  # fmt: skip
    """`heads` counts from the first head of slot 0. With `scales`, each head is quantized to int8."""
    if scales is not None:
        amax = tl.max(tl.maximum(tl.abs(x), tl.abs(y)), 1)
        scale = tl.maximum(amax, _MIN_AMAX)[:, None] / 127
        tl.store(scales + heads + tl.zeros_like(pairs), scale, mask & (pairs == 0))
        x, y = tl.floor(x / scale + 0.5), tl.floor(y / scale + 0.5)
    target = cache + heads * 2 * HALF + pairs
    tl.store(target, x, mask)
    tl.store(target + HALF, y, mask)


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor, cos_table: tl.tensor, sin_table: tl.tensor, slots: tl.tensor, kv: LayerKV,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, PADDED_HALF: tl.constexpr,
    TILE_HEADS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]  # queries, then keys
    pairs = tl.arange(0, PADDED_HALF)[None, :]
    is_pair = pairs < HALF
    is_query = (heads < HEADS) & is_pair
    is_key = (heads >= HEADS) & (heads < HEADS + KV_HEADS) & is_pair

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * 2 * HALF + pairs
    x, y = _load_halves(source, is_query | is_key, HALF)
    angles = token * HALF + pairs
    cos, sin = tl.load(cos_table + angles, is_pair, 0.0), tl.load(sin_table + angles, is_pair, 0.0)
    x, y = x * cos - y * sin, y * cos + x * sin
    tl.debug_barrier()  # several threads may hold one element, and all must read it before any writes it
    tl.store(source, x, is_query)
    tl.store(source + HALF, y, is_query)

    cache_heads = tl.load(slots + token).to(tl.int64) * KV_HEADS + heads - HEADS
    _write_to_cache(kv.k_cache, kv.k_scales, cache_heads, pairs, x, y, is_key, HALF)
    x, y = _load_halves(source + KV_HEADS * 2 * HALF, is_key, HALF)  # each key head's value head
    _write_to_cache(kv.v_cache, kv.v_scales, cache_heads, pairs, x, y, is_key, HALF)


def rotate_and_store(
    qkv: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, kv: LayerKV, shape: ModelShape
) -> None:
    half = shape.head_size // 2
    _rotate_and_store[len(qkv), triton.cdiv(shape.heads + shape.kv_heads, _TILE_HEADS)](
        qkv, cos, sin, slots, kv, shape.heads, shape.kv_heads, half, triton.next_power_of_2(half), _TILE_HEADS
    )
