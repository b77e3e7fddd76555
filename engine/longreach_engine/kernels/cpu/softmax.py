"""The online softmax of FlashAttention, and the merging of attention states.

Scores and log-sum-exps (LSEs) are in base 2. Rescaling is lazy: a row's `row_max` is raised only when its
probabilities grow too large, since any offset that keeps them finite gives the same softmax.
"""

import math
from typing import NamedTuple

import numpy as np

from longreach_engine.config import PAGE_SIZE
from longreach_engine.kernels.cpu.compiler import kernel, routine
from longreach_engine.kernels.cpu.instructions import LANES
from longreach_engine.kernels.cpu.memory import Floats
from longreach_engine.kernels.cpu.parallel import for_each_row
from longreach_engine.kernels.cpu.vectors import (
    Pointer,
    Vector,
    address,
    any_above,
    as_float,
    exp2,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
    store_bfloat16,
)

EMPTY_LSE = -1e30  # the LSE of no keys; it is finite, so that the difference of two is not NaN
LOG2_E = math.log2(math.e)
_RESCALE_THRESHOLD = 2.0**32


class OnlineSoftmax(NamedTuple):
    """The running state of some query rows, in float32."""

    accumulator: Pointer  # [rows][head size] the values, weighted by unnormalized probabilities
    row_sum: Pointer  # [rows][LANES] the sum of those probabilities, not yet reduced across lanes
    row_max: Pointer  # [rows] what is subtracted from the scores; it may lag behind their true maximum
    head_size: int


class RowStates(NamedTuple):
    """The attention state of some rows over the keys merged so far, in float32."""

    out: Pointer  # [rows][head size]; undefined where the LSE is EMPTY_LSE
    lse: Pointer  # [rows]


@routine
def reset_softmax(softmax: OnlineSoftmax, rows: int) -> None:
    for row in range(rows):
        softmax.row_max[row] = EMPTY_LSE
        store(softmax.row_sum + row * LANES, splat(0.0))
    for i in range(0, rows * softmax.head_size, LANES):
        store(softmax.accumulator + i, splat(0.0))


@routine
def softmax_from_row(softmax: OnlineSoftmax, row: int) -> OnlineSoftmax:
    """A view of the state that begins at `row`."""
    accumulator, row_sum, row_max, head_size = softmax
    return OnlineSoftmax(accumulator + row * head_size, row_sum + row * LANES, row_max + row, head_size)


@routine
def _exponentiate(scores: Pointer, row_max: float, probabilities: Pointer) -> Vector:
    """Store 2**(score - row_max) for one row of a page, and return their sum in each lane."""
    total = exp2(load(scores) - row_max)
    store_bfloat16(probabilities, total)
    for i in range(LANES, PAGE_SIZE, LANES):
        powers = exp2(load(scores + i) - row_max)
        store_bfloat16(probabilities + i, powers)
        total = total + powers
    return total


@routine
def _rescale(softmax: OnlineSoftmax, row: int, scores: Pointer) -> None:
    """Raise a row's `row_max` to cover these scores, and scale down what it has accumulated."""
    accumulator, row_sum, row_max, head_size = softmax_from_row(softmax, row)
    largest = load(scores)
    for i in range(LANES, PAGE_SIZE, LANES):
        largest = maximum(largest, load(scores + i))
    new_max = np.ceil(reduce_max(largest))  # an integer, so that the correction is an exact power of two
    correction = exp2(splat(row_max[0] - new_max))
    row_max[0] = new_max
    store(row_sum, load(row_sum) * correction)
    for i in range(0, head_size, LANES):
        store(accumulator + i, load(accumulator + i) * correction)


@routine
def update_softmax(softmax: OnlineSoftmax, rows: int, scores: Pointer, probabilities: Pointer) -> None:
    """Turn one page's scores into bfloat16 probabilities, both [rows][PAGE_SIZE], and add up the latter."""
    for row in range(rows):
        row_scores, row_probabilities = scores + row * PAGE_SIZE, probabilities + row * PAGE_SIZE
        page_sum = _exponentiate(row_scores, softmax.row_max[row], row_probabilities)
        if any_above(page_sum, _RESCALE_THRESHOLD):
            _rescale(softmax, row, row_scores)
            page_sum = _exponentiate(row_scores, softmax.row_max[row], row_probabilities)
        row_sum = softmax.row_sum + row * LANES
        store(row_sum, load(row_sum) + page_sum)


@routine
def merge_state(state: RowStates, other: Pointer, other_scale: float, other_lse: float, size: int) -> None:
    """Merge attention over further keys into one row's state. Their output is `other * other_scale`."""
    out, lse = state
    if other_lse <= EMPTY_LSE:
        return
    if lse[0] <= EMPTY_LSE:
        for i in range(0, size, LANES):
            store(out + i, load(other + i) * other_scale)
        lse[0] = other_lse
        return
    ratio = np.exp2(-abs(lse[0] - other_lse))  # of the smaller sum of probabilities to the larger
    other_share = (ratio if other_lse < lse[0] else 1.0) / (1 + ratio)
    for i in range(0, size, LANES):
        store(out + i, load(out + i) * (1 - other_share) + load(other + i) * other_scale * other_share)
    lse[0] = max(lse[0], other_lse) + np.log2(1 + ratio)


@routine
def finish_softmax(softmax: OnlineSoftmax, rows: int, states: RowStates) -> None:
    """Normalize each row, and merge it into `states`."""
    size = softmax.head_size
    for row in range(rows):
        total = reduce_sum(load(softmax.row_sum + row * LANES))
        lse = as_float(softmax.row_max[row] + np.log2(total))
        state = RowStates(states.out + row * size, states.lse + row)
        merge_state(state, softmax.accumulator + row * size, as_float(1 / total), lse, size)


@routine
def _apply_sinks_to_token(out: Floats, lse: Floats, sinks: Floats, token: int) -> None:
    size = out.shape[1] // len(sinks)
    for head in range(len(sinks)):
        share = as_float(1 / (1 + np.exp2(sinks[head] * LOG2_E - lse[token, head])))
        values = address(out[token]) + head * size
        for i in range(0, size, LANES):
            store(values + i, load(values + i) * share)


@kernel
def apply_sinks(out: Floats, lse: Floats, sinks: Floats) -> None:
    """Scale each head of `out` to the share of the softmax that its sink leaves to the keys.

    out: [tokens][heads][head size]; lse: [tokens][heads]; sinks: [heads], as natural logarithms.
    """
    for_each_row(len(out), _apply_sinks_to_token, (out, lse, sinks))
