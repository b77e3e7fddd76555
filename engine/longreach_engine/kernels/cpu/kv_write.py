"""The kernel that applies RoPE, and writes new keys and values to their slots (vLLM's reshape_and_cache).

qkv       [tokens][query heads, key heads, value heads][head size]    float32
cos, sin  [tokens][head size / 2]                                     float32
kv        one layer, as `pages.py` states
"""

from typing import NamedTuple

import numpy as np

from longreach_engine.config import PAGE_SIZE
from longreach_engine.kernels.cpu.compiler import kernel, routine
from longreach_engine.kernels.cpu.instructions import LANES
from longreach_engine.kernels.cpu.memory import BFloats, Floats, Ints
from longreach_engine.kernels.cpu.pages import MAX_HEAD_SIZE, Page, find_page, is_quantized, token_scales
from longreach_engine.kernels.cpu.parallel import for_each_row
from longreach_engine.kernels.cpu.rope import apply_rope
from longreach_engine.kernels.cpu.vectors import (
    Pointer,
    address,
    as_int8_pointer,
    load,
    maximum,
    reduce_max,
    splat,
    stack_array,
    store_bfloat16,
    store_int8,
)
from longreach_engine.kernels.interface import MIN_AMAX


class _Slot(NamedTuple):
    """Where one head of one token is written."""

    page: Page
    token: int  # in the page
    # The GEMM reads values two tokens at a time. If the pair's second token is not written yet, it must be
    # zeroed: a NaN left by the page's last owner would survive multiplication by a probability of 0.
    clear_next: bool


@routine
def _quantize(head: Pointer, head_size: int, out: Pointer) -> float:
    """Symmetric int8 quantization. Returns the scale."""
    amax = splat(MIN_AMAX)
    for i in range(0, head_size, LANES):
        magnitudes = maximum(load(head + i), load(head + i) * -1.0)
        amax = maximum(magnitudes, amax)
    scale: float = reduce_max(amax) / 127
    for i in range(0, head_size, LANES):
        store_int8(out + i, load(head + i) / scale)
    return scale


@routine
def _scatter(key: Pointer, value: Pointer, head_size: int, slot: _Slot) -> None:
    """Copy a key and a value, which already have the page's element type, into its interleaved layout."""
    keys = slot.page.keys + 2 * slot.token
    values = slot.page.values + (slot.token // 2 * 2 * head_size + slot.token % 2)
    for i in range(0, head_size, 2):
        keys[i * PAGE_SIZE], keys[i * PAGE_SIZE + 1] = key[i], key[i + 1]
    for i in range(head_size):
        values[2 * i] = value[i]
    if slot.clear_next:
        for i in range(head_size):
            values[2 * i + 1] = 0


@routine
def _write_bfloat16(key: Pointer, value: Pointer, head_size: int, slot: _Slot) -> None:
    rounded_key, rounded_value = stack_array(MAX_HEAD_SIZE, np.uint16), stack_array(MAX_HEAD_SIZE, np.uint16)
    for i in range(0, head_size, LANES):
        store_bfloat16(rounded_key + i, load(key + i))
        store_bfloat16(rounded_value + i, load(value + i))
    _scatter(rounded_key, rounded_value, head_size, slot)


@routine
def _write_int8(key: Pointer, value: Pointer, head_size: int, slot: _Slot) -> None:
    int8_key, int8_value = stack_array(MAX_HEAD_SIZE, np.int8), stack_array(MAX_HEAD_SIZE, np.int8)
    key_scales = token_scales(slot.page.keys, head_size)
    value_scales = token_scales(slot.page.values, head_size)
    key_scales[slot.token] = _quantize(key, head_size, int8_key)
    value_scales[slot.token] = _quantize(value, head_size, int8_value)
    if slot.clear_next:
        value_scales[slot.token + 1] = 0
    int8_page = Page(as_int8_pointer(slot.page.keys), as_int8_pointer(slot.page.values))
    _scatter(int8_key, int8_value, head_size, _Slot(int8_page, slot.token, slot.clear_next))


@routine
def _store_token(qkv: Floats, cos: Floats, sin: Floats, slots: Ints, kv: BFloats, row: int) -> None:
    kv_heads, half = kv.shape[1], cos.shape[1]
    head_size = 2 * half
    query_heads = qkv.shape[1] // head_size - 2 * kv_heads
    heads = address(qkv[row])
    for head in range(query_heads + kv_heads):
        apply_rope(heads + head * head_size, address(cos[row]), address(sin[row]), half)

    page_id, token = slots[row] // PAGE_SIZE, slots[row] % PAGE_SIZE
    next_is_in_batch = row + 1 < len(slots) and slots[row + 1] == slots[row] + 1
    clear_next = token % 2 == 0 and not next_is_in_batch
    for kv_head in range(kv_heads):
        key = heads + (query_heads + kv_head) * head_size
        value = key + kv_heads * head_size
        slot = _Slot(find_page(kv, page_id, kv_head), token, clear_next)
        if is_quantized(kv, head_size):
            _write_int8(key, value, head_size, slot)
        else:
            _write_bfloat16(key, value, head_size, slot)


@kernel
def rotate_and_store(qkv: Floats, cos: Floats, sin: Floats, slots: Ints, kv: BFloats) -> None:
    """Rotate the queries and keys of `qkv` in place, and write its keys and values to `slots`."""
    for_each_row(len(qkv), _store_token, (qkv, cos, sin, slots, kv))


@routine
def _rotate_row(queries: Floats, cos: Floats, sin: Floats, row: int) -> None:
    half = cos.shape[1]
    for first in range(0, queries.shape[1], 2 * half):
        apply_rope(address(queries[row]) + first, address(cos[row]), address(sin[row]), half)


@kernel
def rotate_queries(queries: Floats, cos: Floats, sin: Floats) -> None:
    """In place, for a layer that stores no KV."""
    for_each_row(len(queries), _rotate_row, (queries, cos, sin))
