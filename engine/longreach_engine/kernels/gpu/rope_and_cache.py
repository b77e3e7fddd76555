"""RoPE fused with the KV cache write (vLLM's `rotary_embedding` and `reshape_and_cache`).

    qkv    [tokens, heads + 2 * KV heads, head size]; the queries are rotated in place
    slots  [tokens] the slot mapping, with any stride
    kv     as in `layout.py`. A layer that shares KV has none, and only queries in `qkv`.

RoPE pairs element i of a head's first half, `x`, with element i of its second half, `y`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.kernels.gpu.dependent_launch import wait_for_inputs
from longreach_engine.kernels.gpu.layout import LayerKV
from longreach_engine.kernels.interface import MIN_AMAX

_TILE_HEADS = 8
_MIN_AMAX = tl.constexpr(MIN_AMAX)
_PAGE_SIZE = tl.constexpr(PAGE_SIZE)


class Rotation(NamedTuple):
    cos: Tensor  # [tokens, head size / 2]
    sin: Tensor
    query_scales: Tensor | None = None  # [tokens]


@triton.jit
def _load_halves(source: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    return tl.load(source, mask, 0.0).to(tl.float32), tl.load(source + HALF, mask, 0.0).to(tl.float32)


@triton.jit
def _write_to_cache(
    cache: tl.tensor, scales: tl.tensor, kv: LayerKV, page: tl.tensor, heads: tl.tensor, pairs: tl.tensor,
    x: tl.tensor, y: tl.tensor, mask: tl.tensor, HALF: tl.constexpr,
) -> None:  # fmt: skip
    """`heads` counts from the page's first. With `scales`, each head is quantized to int8."""
    if scales is not None:
        amax = tl.max(tl.maximum(tl.abs(x), tl.abs(y)), 1)
        scale = tl.maximum(amax, _MIN_AMAX)[:, None] / 127
        own_scales = scales + page * kv.scales_page_stride + heads
        tl.store(own_scales + tl.zeros_like(pairs), scale, mask & (pairs == 0))
        x, y = tl.floor(x / scale + 0.5), tl.floor(y / scale + 0.5)
    target = cache + page * kv.page_stride + (heads * 2 * HALF + pairs)
    tl.store(target, x, mask)
    tl.store(target + HALF, y, mask)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _rotate_and_store(
    qkv: tl.tensor, rotation: Rotation, slots: tl.tensor, kv: LayerKV, SLOTS_STRIDE: tl.constexpr,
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
    wait_for_inputs()
    x, y = _load_halves(source, is_query | is_key, HALF)
    angles = token * HALF + pairs
    cos, sin = tl.load(rotation.cos + angles, is_pair, 0.0), tl.load(rotation.sin + angles, is_pair, 0.0)
    x, y = x * cos - y * sin, y * cos + x * sin
    query_scale = 1.0 if rotation.query_scales is None else tl.load(rotation.query_scales + token)
    tl.debug_barrier()  # several threads may hold one element, and all must read it before any writes it
    tl.store(source, x * query_scale, is_query)
    tl.store(source + HALF, y * query_scale, is_query)

    if kv is not None:
        slot = tl.load(slots + token * SLOTS_STRIDE)
        page, page_heads = (slot // _PAGE_SIZE).to(tl.int64), slot % _PAGE_SIZE * KV_HEADS + heads - HEADS
        _write_to_cache(kv.k_cache, kv.k_scales, kv, page, page_heads, pairs, x, y, is_key, HALF)
        x, y = _load_halves(source + KV_HEADS * 2 * HALF, is_key, HALF)  # each key head's value head
        _write_to_cache(kv.v_cache, kv.v_scales, kv, page, page_heads, pairs, x, y, is_key, HALF)


def rotate_and_store(
    qkv: Tensor, rotation: Rotation, slots: Tensor | None, kv: LayerKV | None, shape: ModelShape, pdl: bool
) -> None:
    half, kv_heads = shape.head_size // 2, shape.kv_heads if kv else 0
    _rotate_and_store[len(qkv), triton.cdiv(shape.heads + kv_heads, _TILE_HEADS)](
        qkv, rotation, slots, kv, 0 if slots is None else slots.stride(0),
        shape.heads, kv_heads, half, triton.next_power_of_2(half), _TILE_HEADS,
        launch_pdl=pdl,
    )  # fmt: skip
