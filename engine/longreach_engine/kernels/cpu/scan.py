"""The recurrence of one head over a block of tokens, in float32.

    record    [key size][value size]                     S in the pool
    matrix    [slice][key size][columns of the slice]    a thread's working copy of S

The columns of S are independent, so a *slice* of them stays in the L1 cache for a whole block. Each token is
one pass over the slice, which decays it, updates it, and multiplies it by q and by the next token's k. Every
sum runs in the order of S's rows, so the bits do not depend on where a block or a slice ends.

A decode is bound by memory, so its one pass goes from record to record, and prefetches the next head's.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from longreach_engine.kernels.cpu.compiler import AVX512, routine
from longreach_engine.kernels.cpu.instructions import LANES
from longreach_engine.kernels.cpu.vectors import (
    Pointer,
    as_int,
    fma,
    load,
    prefetch,
    splat,
    stack_array,
    store,
    stream,
)

_WIDE = 4 * LANES if AVX512 else LANES  # a slice needs three vectors of registers for each vector of columns


class Head(NamedTuple):
    """Where S is before a block, and where it goes afterwards."""

    key_size: int
    value_size: int
    matrix: Pointer
    loads: bool  # whether S is in `source`, or else in `matrix`
    source: Pointer
    stores: bool  # whether S goes to `target`
    target: Pointer
    keeps: bool  # whether S goes to `matrix`
    next_source: Pointer  # prefetched while `target` is written


class Tokens(NamedTuple):
    """Of the first token. Those of the next are `stride` further on, and its output `out_stride`."""

    rows: int
    q: Pointer
    k: Pointer
    v: Pointer
    stride: int
    decay: Pointer  # [rows]
    beta: Pointer  # [rows]
    out: Pointer
    out_stride: int


def _define_scan(width: int, delta_rule: bool) -> Callable[[Head, Tokens, int], None]:
    """With a constant width, LLVM unrolls the loops over columns and keeps the stack arrays in registers."""

    @routine
    def scan_slice(head: Head, tokens: Tokens, column: int) -> None:
        recalled = stack_array(width, np.float32)  # k @ S, before the decay
        update = stack_array(width, np.float32)
        out = stack_array(width, np.float32)
        matrix, ahead = head.matrix + column * head.key_size, head.next_source + column * head.key_size
        source, stride = (head.source + column, head.value_size) if head.loads else (matrix, as_int(width))

        for i in range(0, width, LANES):
            store(recalled + i, splat(0.0))
        for row in range(head.key_size if delta_rule else 0):
            for i in range(0, width, LANES):
                entries = load(source + (row * stride + i))
                store(recalled + i, fma(splat(tokens.k[row]), entries, load(recalled + i)))

        for token in range(tokens.rows):
            offset, is_last = token * tokens.stride, token + 1 == tokens.rows
            q, k, v = tokens.q + offset, tokens.k + offset, tokens.v + (offset + column)
            next_k = k if is_last else k + tokens.stride
            decay, own_out = splat(tokens.decay[token]), tokens.out + (token * tokens.out_stride + column)
            for i in range(0, width, LANES):
                error = load(v + i) - decay * load(recalled + i) if delta_rule else load(v + i)
                store(update + i, error * tokens.beta[token])
                store(recalled + i, splat(0.0))
                store(out + i, splat(0.0))
                prefetch(own_out + i)  # a store that missed the cache would hold up all those after it

            if is_last and head.stores:
                for row in range(head.key_size):
                    query, key = splat(q[row]), splat(k[row])
                    for i in range(0, width, LANES):
                        entries = fma(key, load(update + i), decay * load(source + (row * stride + i)))
                        store(out + i, fma(query, entries, load(out + i)))
                        stream(head.target + (row * head.value_size + column + i), entries)
                        prefetch(ahead + (row * width + i))
                        if head.keeps:
                            store(matrix + (row * width + i), entries)
            else:
                for row in range(head.key_size):
                    query, key, next_key = splat(q[row]), splat(k[row]), splat(next_k[row])
                    for i in range(0, width, LANES):
                        entries = fma(key, load(update + i), decay * load(source + (row * stride + i)))
                        store(out + i, fma(query, entries, load(out + i)))
                        store(matrix + (row * width + i), entries)
                        if delta_rule:
                            store(recalled + i, fma(next_key, entries, load(recalled + i)))

            for i in range(0, width, LANES):
                store(own_out + i, load(out + i))
            source, stride = matrix, as_int(width)

    return scan_slice


_delta_narrow, _mamba_narrow = _define_scan(LANES, True), _define_scan(LANES, False)
_delta_wide, _mamba_wide = _define_scan(_WIDE, True), _define_scan(_WIDE, False)


@routine
def scan(head: Head, tokens: Tokens, delta_rule: bool) -> None:
    """There is at least one token."""
    wide = head.value_size % _WIDE == 0
    for column in range(0, head.value_size, _WIDE if wide else LANES):
        if delta_rule and wide:
            _delta_wide(head, tokens, column)
        elif delta_rule:
            _delta_narrow(head, tokens, column)
        elif wide:
            _mamba_wide(head, tokens, column)
        else:
            _mamba_narrow(head, tokens, column)
