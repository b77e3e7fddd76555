"""Adding one page to a running softmax, and merging such results. Scores and log-sum-exps are in base 2."""

from typing import TypeAlias

import numpy as np

from longreach_engine.config import PAGE_SIZE
from longreach_engine.kernels.cpu.compiler import routine
from longreach_engine.kernels.cpu.instructions import LANES
from longreach_engine.kernels.cpu.product import multiply
from longreach_engine.kernels.cpu.tasks import BLOCK_ROWS
from longreach_engine.kernels.cpu.vectors import (
    Pointer,
    Vector,
    any_above,
    as_bool,
    exp2,
    lane_max,
    load,
    maximum,
    scratch,
    splat,
    store,
    store_bfloat16,
)

NOTHING = -1e30  # the log-sum-exp of no keys; finite, so that differences of it are not NaN
_HEADROOM = 2.0**32  # how large weights may grow before their row is rescaled
_BLOCK_SCORES = BLOCK_ROWS * PAGE_SIZE

# A block's queries: rounded; all the step's, and where each row's lies in them; each row's position;
# and the shift that it was last turned by.
Queries: TypeAlias = tuple[Pointer, Pointer, Pointer, Pointer, Pointer]
# Each row's softmax so far: its mixed values, its total weight lane by lane, and its reference.
Sums: TypeAlias = tuple[Pointer, Pointer, Pointer]


@routine
def merge(
    out: Pointer, lse: Pointer, other: Pointer, other_scale: float, other_lse: float, size: int
) -> None:
    """Fold attention over further keys, whose output is `other * other_scale`, into (out, lse)."""
    if other_lse <= NOTHING:
        return
    if lse[0] <= NOTHING:
        for at in range(0, size, LANES):
            store(out + at, load(other + at) * other_scale)
        lse[0] = other_lse
        return
    lesser = np.exp2(-abs(lse[0] - other_lse))
    share = (lesser if other_lse < lse[0] else 1.0) / (1 + lesser)
    for at in range(0, size, LANES):
        store(out + at, load(out + at) * (1 - share) + load(other + at) * other_scale * share)
    lse[0] = max(lse[0], other_lse) + np.log2(1 + lesser)


@routine
def _weigh(scores: Pointer, reference: float, weights: Pointer) -> Vector:
    """Store 2**(score - reference) for one row of a page, and return their sum lane by lane."""
    total = exp2(load(scores) - reference)
    store_bfloat16(weights, total)
    for at in range(LANES, PAGE_SIZE, LANES):
        weight = exp2(load(scores + at) - reference)
        store_bfloat16(weights + at, weight)
        total = total + weight
    return total


@routine
def _raise_reference(scores: Pointer, reference: Pointer, total: Pointer, mixed: Pointer, size: int) -> None:
    peak = load(scores)
    for at in range(LANES, PAGE_SIZE, LANES):
        peak = maximum(peak, load(scores + at))
    raised = np.ceil(lane_max(peak))  # whole, so that rescaling is exact
    fade = exp2(splat(reference[0] - raised))
    reference[0] = raised
    store(total, load(total) * fade)
    for at in range(0, size, LANES):
        store(mixed + at, load(mixed + at) * fade)


@routine
def _hide_unseen(scores: Pointer, positions: Pointer, rows: int, start: int, sliding_window: int) -> None:
    for row in range(rows):
        own, place = scores + row * PAGE_SIZE, positions[row] + 1 - start
        for token in range(min(place - sliding_window, PAGE_SIZE)):
            own[token] = -np.inf
        for token in range(max(place, 0), PAGE_SIZE):
            own[token] = -np.inf


@routine
def attend_page(
    queries: Queries, sums: Sums, row: int, rows: int, size: int, page: tuple[Pointer, Pointer],
    ahead: tuple[Pointer, Pointer], start: int, extent: tuple[int, int], sliding_window: int,
) -> None:  # fmt: skip
    """Add a page to the sums of some rows, whose positions span `extent`. Fetches `ahead` meanwhile."""
    rounded, positions, (earliest, latest) = queries[0] + row * size, queries[3] + row, extent
    mixed, totals, references = sums[0] + row * size, sums[1] + row * LANES, sums[2] + row
    scores, weights = scratch(_BLOCK_SCORES, np.float32), scratch(_BLOCK_SCORES, np.uint16)
    shape = rows, PAGE_SIZE, size // 2
    multiply((scores, PAGE_SIZE), (rounded, size), (page[0], 2 * PAGE_SIZE), shape, as_bool(False), ahead[0])
    if earliest < start + PAGE_SIZE - 1 or latest - start >= sliding_window:
        _hide_unseen(scores, positions, rows, start, sliding_window)

    # A softmax needs no true maximum, only a reference that keeps the weights finite.
    for at in range(rows):
        own_scores, own_weights = scores + at * PAGE_SIZE, weights + at * PAGE_SIZE
        total = totals + at * LANES
        added = _weigh(own_scores, references[at], own_weights)
        if any_above(added, _HEADROOM):
            _raise_reference(own_scores, references + at, total, mixed + at * size, size)
            added = _weigh(own_scores, references[at], own_weights)
        store(total, load(total) + added)

    shape = rows, size, min(PAGE_SIZE, latest + 2 - start) // 2
    multiply((mixed, size), (weights, PAGE_SIZE), (page[1], 2 * size), shape, as_bool(True), ahead[1])
