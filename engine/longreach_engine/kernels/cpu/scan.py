"""The recurrence of one head over a block of tokens, in float32.

    matrix    [slice][key size][columns of the slice]    a thread's working copy of S

The columns of S are independent, so a *slice* of them stays in the L1 cache for a whole block. Each token is
one pass over the slice, which decays it, updates it, and multiplies it by q and by the next token's k. Every
sum runs in the order of S's rows, so the bits do not depend on where a block or a slice ends.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from longreach_engine.kernels.cpu.compiler import AVX512, routine
from longreach_engine.kernels.cpu.instructions import LANES
from longreach_engine.kernels.cpu.vectors import Pointer, fma, load, splat, stack_array, store, stream

_WIDE = 4 * LANES if AVX512 else LANES  # a slice needs three vectors of registers for each vector of columns


class Head(NamedTuple):
    matrix: Pointer
    key_size: int
    value_size: int
    delta_rule: bool


class Tokens(NamedTuple):
    """Of the first token. Those of the next are `stride` further on, and its output `out_stride`."""

    count: int
    q: Pointer
    k: Pointer
    v: Pointer
    stride: int
    decay: Pointer  # [count]
    beta: Pointer  # [count]
    out: Pointer
    out_stride: int


@routine
def _slice_width(head: Head) -> int:
    return LANES if head.value_size % _WIDE else _WIDE


@routine
def load_matrix(head: Head, record: Pointer) -> None:
    width = _slice_width(head)
    for row in range(head.key_size):
        for first in range(0, head.value_size, width):
            source = record + (row * head.value_size + first)
            target = head.matrix + (first * head.key_size + row * width)
            for i in range(0, width, LANES):
                store(target + i, load(source + i))


@routine
def store_matrix(head: Head, record: Pointer) -> None:
    """It bypasses the caches: a step's weights would evict the record before it is read again."""
    width = _slice_width(head)
    for row in range(head.key_size):
        for first in range(0, head.value_size, width):
            source = head.matrix + (first * head.key_size + row * width)
            target = record + (row * head.value_size + first)
            for i in range(0, width, LANES):
                stream(target + i, load(source + i))


def _define_scan(width: int, delta_rule: bool) -> Callable[[Head, Tokens], None]:
    """With a constant width, LLVM unrolls the loops over columns and keeps the stack arrays in registers."""

    @routine
    def scan_slices(head: Head, tokens: Tokens) -> None:
        recalled = stack_array(width, np.float32)  # k @ S, before the decay
        update = stack_array(width, np.float32)
        out = stack_array(width, np.float32)
        for first in range(0, head.value_size, width):
            matrix = head.matrix + first * head.key_size
            for i in range(0, width, LANES):
                store(recalled + i, splat(0.0))
            for row in range(head.key_size if delta_rule else 0):
                for i in range(0, width, LANES):
                    entries = load(matrix + (row * width + i))
                    store(recalled + i, fma(splat(tokens.k[row]), entries, load(recalled + i)))

            for token in range(tokens.count):
                offset = token * tokens.stride
                q, k, v = tokens.q + offset, tokens.k + offset, tokens.v + (offset + first)
                next_k = k + (tokens.stride if token + 1 < tokens.count else 0)
                decay = splat(tokens.decay[token])
                for i in range(0, width, LANES):
                    error = load(v + i) - decay * load(recalled + i) if delta_rule else load(v + i)
                    store(update + i, error * tokens.beta[token])
                    store(recalled + i, splat(0.0))
                    store(out + i, splat(0.0))
                for row in range(head.key_size):
                    query, key, next_key = splat(q[row]), splat(k[row]), splat(next_k[row])
                    for i in range(0, width, LANES):
                        entries = fma(key, load(update + i), decay * load(matrix + (row * width + i)))
                        store(matrix + (row * width + i), entries)
                        store(out + i, fma(query, entries, load(out + i)))
                        if delta_rule:
                            store(recalled + i, fma(next_key, entries, load(recalled + i)))
                for i in range(0, width, LANES):
                    store(tokens.out + (token * tokens.out_stride + first + i), load(out + i))

    return scan_slices


_delta_narrow, _mamba_narrow = _define_scan(LANES, True), _define_scan(LANES, False)
_delta_wide, _mamba_wide = _define_scan(_WIDE, True), _define_scan(_WIDE, False)


@routine
def scan(head: Head, tokens: Tokens) -> None:
    wide = _slice_width(head) == _WIDE
    if head.delta_rule and wide:
        _delta_wide(head, tokens)
    elif head.delta_rule:
        _delta_narrow(head, tokens)
    elif wide:
        _mamba_wide(head, tokens)
    else:
        _mamba_narrow(head, tokens)
