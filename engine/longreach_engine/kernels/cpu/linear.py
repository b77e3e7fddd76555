"""Linear layers, fused with the norm before them and the activation or residual sum after.

Weights are [panel][input pair][PANEL outputs][2] in 12 bits or int8, so that a thread reads its
share as one forward stream. Widths are multiples of 16, and outputs are padded to whole panels. A gated
layer's panel holds 32 gate outputs and then their 32 up outputs.
"""

import math
from typing import TypeAlias

import numpy as np
from numba import prange
from numpy.typing import NDArray

from longreach_engine.kernels.cpu.compiler import kernel, routine
from longreach_engine.kernels.cpu.instructions import LANES, LINE
from longreach_engine.kernels.cpu.memory import BFloats, Floats
from longreach_engine.kernels.cpu.product import PANEL, TILE_ROWS, multiply, widen
from longreach_engine.kernels.cpu.vectors import (
    Pointer,
    address,
    as_int,
    exp2,
    fetch_add,
    lane_sum,
    load,
    scratch,
    splat,
    store,
    store_bfloat16,
)
from longreach_engine.kernels.interface import SIGMOID_TERMS

Weights: TypeAlias = NDArray[np.uint32] | NDArray[np.int8]

REPLACE, ADD, SILU, GELU = range(4)  # what becomes of the product; the last two gate it
FEW_ROWS = 16  # below this, waking the threads costs more than a pass over the rows

_BLOCK_ROWS = 16 * TILE_ROWS
_OWN_ROWS = 4 * TILE_ROWS
_BLOCK_STEPS = 96  # 24 KiB of weights, which stay in the first-level cache for a block's rows
_LEAD_STEPS = 48  # how far ahead to fetch weights that are read only once
_SHARES_TRIED = 4  # by each thread; with many threads, looking at all would cost more than it saves
_TOTALS, _BLOCK_WEIGHTS = _BLOCK_ROWS * PANEL, _BLOCK_STEPS * 2 * PANEL
_SILU, _GELU = (tuple(-math.log2(math.e) * term for term in SIGMOID_TERMS[name]) for name in ("silu", "gelu"))


@routine
def _norm_scale(source: Pointer, width: int, epsilon: float) -> float:
    squares = splat(0.0)
    for at in range(0, width, LANES):
        squares = squares + load(source + at) * load(source + at)
    return 1 / math.sqrt(lane_sum(squares) / width + epsilon)


@kernel
def normalize(x: Floats, gains: Floats, epsilon: float, out: Floats, add: bool) -> None:
    """Norm each row's first parts, one for each row of `gains`, and store or add them in `out`."""
    parts, width = gains.shape
    for row in prange(len(x)):
        for part in range(parts):
            source, target = address(x[row]) + part * width, address(out[row]) + part * width
            scale = _norm_scale(source, width, epsilon)
            for at in range(0, width, LANES):
                normed = load(source + at) * scale * load(address(gains) + (part * width + at))
                store(target + at, normed + load(target + at) if add else normed)


@routine
def _round_row(x: Floats, norm: Floats, epsilon: float, rounded: BFloats, row: int) -> None:
    """Round a row to bfloat16, after its RMS norm if `norm` has weights."""
    width = x.shape[1]
    source, target = address(x) + row * width, address(rounded) + row * width
    if len(norm) == 0:
        for at in range(0, width, LANES):
            store_bfloat16(target + at, load(source + at))
        return
    scale = _norm_scale(source, width, epsilon)
    for at in range(0, width, LANES):
        store_bfloat16(target + at, load(source + at) * scale * load(address(norm) + at))


@routine
def _finish_block(
    totals: Pointer, affine: Floats, ending: int, out: Floats, row: int, rows: int, panel: int
) -> None:
    width = out.shape[1]
    span = PANEL // 2 if ending >= SILU else PANEL
    slope, curve = _SILU if ending == SILU else _GELU
    scales, offsets = address(affine[0]) + panel * PANEL, address(affine[1]) + panel * PANEL
    for index in range(rows):
        source, target = totals + index * PANEL, address(out) + ((row + index) * width + panel * span)
        for at in range(0, min(span, width - panel * span), LANES):
            value = load(source + at) * load(scales + at) + load(offsets + at)
            if ending >= SILU:
                up = load(source + (span + at)) * load(scales + (span + at)) + load(offsets + (span + at))
                value = value * up / (exp2(value * (value * curve * value + slope)) + 1.0)
            elif ending == ADD:
                value = value + load(target + at)
            store(target + at, value)


@routine
def _multiply_block(
    x: BFloats, weights: Weights, affine: Floats, ending: int, out: Floats, row: int, rows: int, panel: int
) -> None:
    width, pairs = x.shape[1], x.shape[1] // 2
    stride, thin = weights.shape[1] // pairs, rows <= TILE_ROWS
    totals, widened = scratch(_TOTALS, np.float32), scratch(_BLOCK_WEIGHTS, np.uint16)
    for step in range(0, pairs, _BLOCK_STEPS):
        steps = min(_BLOCK_STEPS, pairs - step)
        left = address(x) + (row * width + 2 * step), width
        right = address(weights) + (panel * pairs + step) * stride, 2 * PANEL
        size, upcoming = (rows, PANEL, steps), right[0] + (_LEAD_STEPS if thin else steps) * stride
        if thin:
            multiply((totals, PANEL), left, right, size, step > 0, upcoming)
        else:  # once, and not for each strip of rows
            widen(right, widened, steps)
            multiply((totals, PANEL), left, (widened, 2 * PANEL), size, step > 0, upcoming)
    _finish_block(totals, affine, ending, out, row, rows, panel)


@routine
def _work(
    x: BFloats,
    weights: Weights,
    affine: Floats,
    ending: int,
    out: Floats,
    taken: NDArray[np.int64],
    thread: int,
) -> None:
    """Jobs are listed by block of rows, then by panel. A thread does its own share, and then helps."""
    rows, panels, threads = len(x), len(weights), len(taken)
    # With a block for each thread, threads keep to their own rows and trade no cache lines.
    blocks = 1 if rows < _OWN_ROWS * threads else threads * -(-rows // (_BLOCK_ROWS * threads))
    blocks = max(blocks, -(-rows // _BLOCK_ROWS))
    for turn in range(min(threads, _SHARES_TRIED)):
        owner = (thread + turn) % threads
        first, stop = owner * blocks * panels // threads, (owner + 1) * blocks * panels // threads
        for _ in range(first, stop):
            job = first + fetch_add(address(taken[owner]), 1)
            if job >= stop:
                break
            block, panel = divmod(job, panels)
            row = block * rows // blocks
            _multiply_block(x, weights, affine, ending, out, row, (block + 1) * rows // blocks - row, panel)


@kernel
def linear(
    x: Floats,
    norm: Floats,
    epsilon: float,
    weights: Weights,
    affine: Floats,
    ending: int,
    out: Floats,
    threads: int,
) -> None:
    """x: [rows, inputs]; norm: [inputs] or empty; out: [rows, outputs].

    affine: [2, panels * PANEL], each output's scale and bias.
    """
    rounded = np.empty(x.shape, np.uint16)
    if len(x) < FEW_ROWS:
        for row in range(len(x)):
            _round_row(x, norm, epsilon, rounded, row)
    else:
        for row in prange(len(x)):
            _round_row(x, norm, epsilon, rounded, as_int(row))
    taken = np.empty((threads, LINE // 8), np.int64)  # each share's count of jobs has a line to itself
    for share in range(threads):
        taken[share, 0] = 0
    for thread in prange(threads):
        _work(rounded, weights, affine, ending, out, taken, as_int(thread))
