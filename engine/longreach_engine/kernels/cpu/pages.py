"""Rotating queries and keys, and writing keys and values into their pages.

A layer's KV is [run][KV head][page in the run][keys, values][PAGE_SIZE * head size] in bfloat16.
Within a run of consecutive pages a head reads one forward stream, while the memory in use still
grows from one end. Keys are [dimension pair][token][2] and values are [token pair][dimension][2]:
each is then the right-hand side of `multiply` as it lies. Quantized keys and values are int8 in the
same order, each followed by a float32 scale for each token.
"""

import numpy as np
from numba import prange

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.kernels.cpu.compiler import kernel, routine
from longreach_engine.kernels.cpu.instructions import LANES, LINE
from longreach_engine.kernels.cpu.linear import FEW_ROWS
from longreach_engine.kernels.cpu.memory import BFloats, Floats, Ints, reserve
from longreach_engine.kernels.cpu.vectors import (
    Pointer,
    address,
    as_bytes,
    as_floats,
    as_int,
    lane_max,
    load,
    load_alternating,
    load_doubled,
    load_int8,
    maximum,
    prefetch,
    scratch,
    splat,
    store,
    store_bfloat16,
    store_bfloat16_twice,
    store_int8,
)
from longreach_engine.kernels.interface import MIN_AMAX

MAX_HEAD_SIZE = 256
RUN_PAGES = 16


@routine
def locate(kv: BFloats, page: int, head: int) -> tuple[Pointer, Pointer]:
    """A page's keys and values."""
    both = kv[page // RUN_PAGES, head, page % RUN_PAGES]
    return address(both[0]), address(both[1])


@routine
def rotate(head: Pointer, cos: Pointer, sin: Pointer, half: int) -> None:
    """Turn each (head[i], head[half + i]) by its angle."""
    whole = half - half % LANES
    for at in range(0, whole, LANES):
        x, y, c, s = load(head + at), load(head + (half + at)), load(cos + at), load(sin + at)
        store(head + at, x * c - y * s)
        store(head + (half + at), y * c + x * s)
    for at in range(whole, half):
        first, second = head[at], head[half + at]
        head[at], head[half + at] = first * cos[at] - second * sin[at], second * cos[at] + first * sin[at]


@routine
def is_quantized(kv: BFloats, size: int) -> bool:
    return bool(kv.shape[4] != PAGE_SIZE * size)


@routine
def expand(
    page: tuple[Pointer, Pointer], following: tuple[Pointer, Pointer], size: int, out: tuple[Pointer, Pointer]
) -> None:
    """Turn an int8 page into bfloat16, in the first-level cache, and fetch the following one meanwhile."""
    numbers, keys, values = PAGE_SIZE * size, as_bytes(page[0]), as_bytes(page[1])
    key_scales = as_floats(keys + numbers)
    value_scales = as_floats(values + numbers)
    ahead = as_bytes(following[0])
    for at in range(0, 8 * PAGE_SIZE, LINE):
        prefetch(ahead + (2 * numbers + at))
    for at in range(0, numbers, 2 * PAGE_SIZE):  # a pair of dimensions
        for place in range(0, 2 * PAGE_SIZE, 2 * LANES):
            if place % LINE == 0:
                prefetch(ahead + (at + place))
            first = load_int8(keys + (at + place)) * load_doubled(key_scales + place // 2)
            second = load_int8(keys + (at + place + LANES)) * load_doubled(key_scales + (place + LANES) // 2)
            store_bfloat16_twice(out[0] + (at + place), first, second)
    for token in range(0, PAGE_SIZE, 2):
        scales = load_alternating(value_scales + token)
        for at in range(token * size, (token + 2) * size, 2 * LANES):
            if at % LINE == 0:
                prefetch(ahead + (numbers + at))
            store_bfloat16_twice(
                out[1] + at, load_int8(values + at) * scales, load_int8(values + (at + LANES)) * scales
            )


@routine
def _quantize(head: Pointer, size: int, out: Pointer) -> float:
    """Returns the scale."""
    peak = splat(MIN_AMAX)
    for at in range(0, size, LANES):
        peak = maximum(maximum(load(head + at), load(head + at) * -1.0), peak)
    scale: float = lane_max(peak) / 127
    for at in range(0, size, LANES):
        store_int8(out + at, load(head + at) / scale)
    return scale


@routine
def _place(
    key: Pointer, value: Pointer, keys: Pointer, values: Pointer, token: int, size: int, unpaired: bool
) -> None:
    keys, values = keys + 2 * token, values + (token // 2 * 2 * size + token % 2)
    for at in range(0, size, 2):
        keys[at * PAGE_SIZE], keys[at * PAGE_SIZE + 1] = key[at], key[at + 1]
    for at in range(size):
        values[2 * at] = value[at]
    if unpaired:
        for at in range(size):
            values[2 * at + 1] = 0


@routine
def _store_token(qkv: Floats, cos: Floats, sin: Floats, slots: Ints, kv: BFloats, row: int) -> None:
    kv_heads, half = kv.shape[1], cos.shape[1]
    size, source = 2 * half, address(qkv) + row * qkv.shape[1]
    heads = qkv.shape[1] // size - 2 * kv_heads
    for head in range(heads + kv_heads):
        rotate(source + head * size, address(cos) + row * half, address(sin) + row * half, half)

    page, token = slots[row] // PAGE_SIZE, slots[row] % PAGE_SIZE
    # Values are read two tokens at a time, and an earlier owner's NaN would survive a weight of 0.
    unpaired = token % 2 == 0 and (row + 1 == len(slots) or slots[row + 1] != slots[row] + 1)
    key, value = scratch(MAX_HEAD_SIZE, np.uint16), scratch(MAX_HEAD_SIZE, np.uint16)
    for head in range(kv_heads):
        exact_key, exact_value = source + (heads + head) * size, source + (heads + kv_heads + head) * size
        keys, values = locate(kv, page, head)
        if is_quantized(kv, size):
            key_scales = as_floats(keys + PAGE_SIZE * half)
            value_scales = as_floats(values + PAGE_SIZE * half)
            key_scales[token] = _quantize(exact_key, size, as_bytes(key))
            value_scales[token] = _quantize(exact_value, size, as_bytes(value))
            if unpaired:
                value_scales[token + 1] = 0
            _place(as_bytes(key), as_bytes(value), as_bytes(keys), as_bytes(values), token, size, unpaired)
        else:
            for at in range(0, size, LANES):
                store_bfloat16(key + at, load(exact_key + at))
                store_bfloat16(value + at, load(exact_value + at))
            _place(key, value, keys, values, token, size, unpaired)


@kernel
def rotate_and_store(qkv: Floats, cos: Floats, sin: Floats, slots: Ints, kv: BFloats) -> None:
    """qkv: [tokens, (heads + 2 KV heads) * head size], rotated in place; cos, sin: [tokens, size / 2]."""
    if len(qkv) < FEW_ROWS:
        for row in range(len(qkv)):
            _store_token(qkv, cos, sin, slots, kv, row)
    else:
        for row in prange(len(qkv)):
            _store_token(qkv, cos, sin, slots, kv, as_int(row))


class Pages:
    """Every layer's KV, and its pages as bytes."""

    def __init__(self, shape: ModelShape, pages: int, quantized: bool) -> None:
        self.size = shape.page_bytes(2, quantized)
        runs, half = -(-pages // RUN_PAGES), self.size // (4 * shape.layers * shape.kv_heads)
        self.kv = reserve(shape.layers, runs, shape.kv_heads, RUN_PAGES, 2, half)

    def copy(self, source: int, target: int) -> None:
        # Given all layers at once, NumPy could not rule out an overlap, and would copy twice.
        for old, new in zip(self._page(source), self._page(target), strict=True):
            new[...] = old

    def fence(self) -> None:
        """No step is under way when the scheduler runs."""

    def read(self, page: int) -> memoryview:
        return self._page(page).flatten().view(np.uint8).data

    def write(self, page: int, data: memoryview) -> None:
        target = self._page(page)
        target[...] = np.frombuffer(data, np.uint16).reshape(target.shape)

    def _page(self, page: int) -> BFloats:
        return self.kv[:, page // RUN_PAGES, :, page % RUN_PAGES]
