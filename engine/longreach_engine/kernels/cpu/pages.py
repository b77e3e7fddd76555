"""The layout of the paged KV cache, and reading pages from it.

    a layer  [run][KV head][page in the run][keys, values][PAGE_SIZE * head size]    bfloat16
    keys     [dimension pair][token][2]
    values   [token pair][dimension][2]

Keys and values are thus each a GEMM's B as they are stored. A *run* is RUN_PAGES consecutive pages. Within
a run, one head's pages are one forward stream, while the memory in use still grows from one end.

With int8 KV, keys and values are int8 in the same order, and each is followed by a float32 scale per token.
"""

from typing import NamedTuple

import numpy as np

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.kernels.cpu.compiler import routine
from longreach_engine.kernels.cpu.instructions import CACHE_LINE, LANES
from longreach_engine.kernels.cpu.memory import BFloats, reserve
from longreach_engine.kernels.cpu.vectors import (
    Pointer,
    address,
    as_float_pointer,
    as_int8_pointer,
    load_alternating,
    load_doubled,
    load_int8,
    prefetch,
    store_bfloat16_x2,
)

MAX_HEAD_SIZE = 512
RUN_PAGES = 16

_SCALES_BYTES = 2 * PAGE_SIZE * 4  # of an int8 page's keys and values together


class Page(NamedTuple):
    """One KV head's part of a page."""

    keys: Pointer
    values: Pointer


@routine
def find_page(kv: BFloats, page_id: int, kv_head: int) -> Page:
    both = kv[page_id // RUN_PAGES, kv_head, page_id % RUN_PAGES]
    return Page(address(both[0]), address(both[1]))


@routine
def is_quantized(kv: BFloats, head_size: int) -> bool:
    return bool(kv.shape[4] != PAGE_SIZE * head_size)


@routine
def token_scales(quantized: Pointer, head_size: int) -> Pointer:
    """The scales that follow an int8 page's keys or values."""
    return as_float_pointer(as_int8_pointer(quantized) + PAGE_SIZE * head_size)


@routine
def _dequantize_keys(page: Page, out: Page, head_size: int, to_prefetch: Pointer) -> None:
    keys, scales = as_int8_pointer(page.keys), token_scales(page.keys, head_size)
    for dimension in range(0, head_size, 2):
        for token in range(0, PAGE_SIZE, LANES):
            i = dimension * PAGE_SIZE + 2 * token
            if 2 * token % CACHE_LINE == 0:
                prefetch(to_prefetch + i)
            first = load_int8(keys + i) * load_doubled(scales + token)
            second = load_int8(keys + (i + LANES)) * load_doubled(scales + (token + LANES // 2))
            store_bfloat16_x2(out.keys + i, first, second)


@routine
def _dequantize_values(page: Page, out: Page, head_size: int, to_prefetch: Pointer) -> None:
    values, scales = as_int8_pointer(page.values), token_scales(page.values, head_size)
    for token in range(0, PAGE_SIZE, 2):
        pair_scales = load_alternating(scales + token)
        for i in range(token * head_size, (token + 2) * head_size, 2 * LANES):
            if i % CACHE_LINE == 0:
                prefetch(to_prefetch + i)
            first = load_int8(values + i) * pair_scales
            second = load_int8(values + (i + LANES)) * pair_scales
            store_bfloat16_x2(out.values + i, first, second)


@routine
def dequantize_page(page: Page, out: Page, head_size: int, next_page: Page) -> None:
    """Convert an int8 page to bfloat16. Meanwhile prefetch the next page, a byte for each byte read."""
    next_bytes, elements = as_int8_pointer(next_page.keys), PAGE_SIZE * head_size
    for i in range(2 * elements, 2 * elements + _SCALES_BYTES, CACHE_LINE):  # the loops below stop short
        prefetch(next_bytes + i)
    _dequantize_keys(page, out, head_size, next_bytes)
    _dequantize_values(page, out, head_size, next_bytes + elements)


class ArrayPages:
    """`PageStorage` on one NumPy array, which holds every layer's KV."""

    def __init__(self, shape: ModelShape, pages: int, quantized: bool) -> None:
        self.size = shape.page_bytes(2, quantized)
        runs = -(-pages // RUN_PAGES)
        keys_bytes = self.size // (shape.layers * shape.kv_heads * 2)  # of one head in one layer
        self.kv = reserve(shape.layers, runs, shape.kv_heads, RUN_PAGES, 2, keys_bytes // 2)

    def copy(self, source: int, target: int) -> None:
        # Layer by layer: given all at once, NumPy could not rule out an overlap, and would copy twice.
        for source_layer, target_layer in zip(self._page(source), self._page(target), strict=True):
            target_layer[...] = source_layer

    def fence(self) -> None:
        """Nothing to wait for: steps on the CPU are synchronous."""

    def read(self, page: int) -> memoryview:
        return self._page(page).flatten().view(np.uint8).data

    def write(self, page: int, data: memoryview) -> None:
        target = self._page(page)
        target[...] = np.frombuffer(data, np.uint16).reshape(target.shape)

    def _page(self, page: int) -> BFloats:
        return self.kv[:, page // RUN_PAGES, :, page % RUN_PAGES]


def pool_layer(layer: np.ndarray, kv_heads: int) -> BFloats:
    """A layer's part of a pool of whole runs, [pages, bytes], as a strided array of the shape above."""
    elements = layer.view(np.uint16)
    by_head = elements.reshape(-1, RUN_PAGES, kv_heads, 2, elements.shape[1] // (2 * kv_heads))
    return by_head.swapaxes(1, 2)
