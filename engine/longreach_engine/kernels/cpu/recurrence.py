"""The kernel for recurrent layers. `kernels/recurrence.py` states the op and the layout of a state.

A *chain* is a segment and those that continue it. A *job* is one chain for some heads of one key head. It
loads their state once, works through the rows a block at a time, and stores the state after each segment.
Each thread has these arrays for that:

    window      [conv width - 1 + block's rows][q, k, each head's v]    the convolution's inputs
    matrices    [head][key size * value size]                           as `scan.py` lays them out

The convolution's output for a row replaces its oldest input, which no later row needs.
"""

import math
from collections.abc import Callable
from dataclasses import astuple
from typing import NamedTuple

import numpy as np
from numba import prange
from torch import Tensor

from longreach_engine.kernels.cpu.compiler import MIN_PARALLEL_ROWS, kernel, routine
from longreach_engine.kernels.cpu.instructions import LANES
from longreach_engine.kernels.cpu.memory import Floats, Ints
from longreach_engine.kernels.cpu.norm import inverse_rms
from longreach_engine.kernels.cpu.scan import Head, Tokens, load_matrix, scan, store_matrix
from longreach_engine.kernels.cpu.vectors import (
    Pointer,
    Vector,
    address,
    as_bool,
    as_float,
    as_int,
    exp2,
    fence,
    fetch_add,
    flush_denormals,
    fma,
    load,
    prefetch,
    set_float_mode,
    splat,
    stack_array,
    store,
)
from longreach_engine.kernels.recurrence import L2_EPSILON, NO_STATE, LayerState, RecurrentWeights

_BLOCK_ROWS = 32
_MINUS_LOG2_E = -math.log2(math.e)


class _Layer(NamedTuple):
    """`RecurrentWeights` as one flat tuple, because a `prange` loop cannot take nested ones."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    conv_width: int
    delta_rule: bool
    conv: Floats
    conv_bias: Floats
    decay_rate: Floats
    dt_bias: Floats
    norm: Floats
    skip: Floats  # empty if there is none
    norm_epsilon: float
    min_dt: float
    max_dt: float


class _States(NamedTuple):
    """A flat `LayerState`."""

    pool: Floats
    row_starts: Ints
    sources: Ints
    targets: Ints
    continues: Ints
    first_record: int
    records_per_page: int


class _Job(NamedTuple):
    first_head: int
    heads: int
    window: Pointer
    width: int  # of a row of the window
    matrices: Pointer


def numba_recurrence(weights: RecurrentWeights, threads: int) -> Callable[[Floats, LayerState], Floats]:
    def as_array(tensor: Tensor | None) -> Floats:
        return np.empty(0, np.float32) if tensor is None else tensor.contiguous().numpy()

    tensors = weights.conv, weights.conv_bias, weights.decay_rate, weights.dt_bias, weights.norm, weights.skip
    scalars = weights.norm_epsilon, *weights.dt_limits
    layer = _Layer._make([*astuple(weights.shape), *map(as_array, tensors), *map(float, scalars)])

    def forward(projected: Floats, state: LayerState) -> Floats:
        out = np.empty((len(projected), layer.heads * layer.value_size), np.float32)
        states = _States(state.pool, *state.segments, state.first_record, state.records_per_page)
        _recurrence(layer, states, projected, out, threads)
        return out

    return forward


@routine
def _silu(x: Vector) -> Vector:
    return x / (exp2(x * _MINUS_LOG2_E) + 1.0)


@routine
def _copy(source: Pointer, target: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store(target + i, load(source + i))


@routine
def _channel_ranges(layer: _Layer, job: _Job) -> tuple[tuple[int, int, int], ...]:
    """For the job's q, k and v: the first channel, its column in the window, and how many there are."""
    size = layer.key_size
    q, keys_width = job.first_head * layer.key_heads // layer.heads * size, layer.key_heads * size
    v = 2 * keys_width + job.first_head * layer.value_size
    return (q, as_int(0), size), (keys_width + q, size, size), (v, 2 * size, job.heads * layer.value_size)


@routine
def _head(layer: _Layer, job: _Job, index: int) -> Head:
    matrix = job.matrices + index * layer.key_size * layer.value_size
    return Head(matrix, layer.key_size, layer.value_size, layer.delta_rule)


# States in the pool


@routine
def _record(layer: _Layer, states: _States, pages: Ints, index: int) -> Pointer:
    page, place = divmod(states.first_record + index, states.records_per_page)
    return address(states.pool[pages[page]]) + place * layer.key_size * layer.value_size


@routine
def _move_conv_inputs(layer: _Layer, states: _States, pages: Ints, job: _Job, storing: bool) -> None:
    """Between a state and the window's first rows. Of the jobs that share q and k, the first stores them."""
    record_size = layer.key_size * layer.value_size
    shared = storing and job.first_head % (layer.heads // layer.key_heads) > 0
    for channel, column, count in _channel_ranges(layer, job):
        if shared and column < 2 * layer.key_size:
            continue
        for row in range(layer.conv_width - 1):
            done = 0
            while done < count:  # the channels may run on into the next record
                index, offset = divmod(row * len(layer.conv_bias) + channel + done, record_size)
                stored = _record(layer, states, pages, layer.heads + index) + offset
                own, run = (
                    job.window + (row * job.width + column + done),
                    min(count - done, record_size - offset),
                )
                _copy(own if storing else stored, stored if storing else own, run)
                done += run


@routine
def _load_state(layer: _Layer, states: _States, pages: Ints, job: _Job) -> None:
    if pages[0] == NO_STATE:
        for i in range((layer.conv_width - 1) * job.width):
            job.window[i] = 0
        for i in range(job.heads * layer.key_size * layer.value_size):
            job.matrices[i] = 0
        return
    _move_conv_inputs(layer, states, pages, job, as_bool(False))
    for index in range(job.heads):
        load_matrix(_head(layer, job, index), _record(layer, states, pages, job.first_head + index))


@routine
def _store_state(layer: _Layer, states: _States, pages: Ints, job: _Job) -> None:
    _move_conv_inputs(layer, states, pages, job, as_bool(True))
    for index in range(job.heads):
        store_matrix(_head(layer, job, index), _record(layer, states, pages, job.first_head + index))


# One block of rows


@routine
def _convolve(layer: _Layer, job: _Job, projected: Floats) -> None:
    channels, history = len(layer.conv_bias), layer.conv_width - 1
    for channel, column, count in _channel_ranges(layer, job):
        weights, bias = address(layer.conv) + channel, address(layer.conv_bias) + channel
        for row in range(len(projected)):
            oldest = job.window + (row * job.width + column)
            _copy(address(projected[row]) + channel, oldest + history * job.width, count)
        for row in range(len(projected)):
            oldest = job.window + (row * job.width + column)
            for i in range(0, count, LANES):
                total = load(bias + i)
                for tap in range(layer.conv_width):
                    total = fma(
                        load(oldest + (tap * job.width + i)), load(weights + (tap * channels + i)), total
                    )
                store(oldest + i, _silu(total))


@routine
def _normalize_queries_and_keys(layer: _Layer, job: _Job, rows: int) -> None:
    """The L2 norm is the RMS times the square root of the size."""
    size = layer.key_size
    for row in range(rows):
        for column, factor in ((as_int(0), 1 / size), (size, 1 / math.sqrt(size))):
            x = job.window + (row * job.width + column)
            scale = factor * inverse_rms(x, size, L2_EPSILON / size)
            for i in range(0, size, LANES):
                store(x + i, load(x + i) * scale)


@routine
def _compute_gates(layer: _Layer, head: int, projected: Floats, decay: Pointer, beta: Pointer) -> None:
    """With the C library's `exp`, because an error in the decay compounds from token to token."""
    a = len(layer.conv_bias) + layer.heads * layer.value_size + head
    for row in range(len(projected)):
        x = projected[row, a] + layer.dt_bias[head]
        softplus = max(x, as_float(0)) + math.log1p(math.exp(-abs(x)))
        dt = as_float(min(max(softplus, layer.min_dt), layer.max_dt))
        decay[row] = math.exp(dt * layer.decay_rate[head])
        beta[row] = 1 / (1 + math.exp(-projected[row, a + layer.heads])) if layer.delta_rule else dt


@routine
def _run_block(layer: _Layer, job: _Job, projected: Floats, out: Floats) -> None:
    """`projected` and `out` are the block's rows."""
    rows, size = len(projected), layer.value_size
    decay, beta = stack_array(_BLOCK_ROWS, np.float32), stack_array(_BLOCK_ROWS, np.float32)
    _convolve(layer, job, projected)
    if layer.delta_rule:
        _normalize_queries_and_keys(layer, job, rows)
    q, k = job.window, job.window + layer.key_size
    for index in range(job.heads):
        head = job.first_head + index
        v, own_out = k + (layer.key_size + index * size), address(out) + head * size
        _compute_gates(layer, head, projected, decay, beta)
        scan(_head(layer, job, index), Tokens(rows, q, k, v, job.width, decay, beta, own_out, out.shape[1]))
        for row in range(rows if len(layer.skip) else 0):
            source, target = v + row * job.width, own_out + row * out.shape[1]
            for i in range(0, size, LANES):
                store(target + i, fma(load(source + i), splat(layer.skip[head]), load(target + i)))
    _copy(job.window + rows * job.width, job.window, (layer.conv_width - 1) * job.width)


@routine
def _run_chain(
    layer: _Layer, states: _States, segment: int, job: _Job, projected: Floats, out: Floats
) -> None:
    _load_state(layer, states, states.sources[segment], job)
    while True:
        stop = states.row_starts[segment + 1]
        for first in range(states.row_starts[segment], stop, _BLOCK_ROWS):
            last = min(first + _BLOCK_ROWS, stop)
            _run_block(layer, job, projected[first:last], out[first:last])
        _store_state(layer, states, states.targets[segment], job)
        segment += 1
        if segment == len(states.continues) or not states.continues[segment]:
            return


@routine
def _gate_and_normalize(layer: _Layer, projected: Floats, out: Floats, row: int) -> None:
    x, z, width = address(out[row]), address(projected[row]) + len(layer.conv_bias), out.shape[1]
    gate_first = len(layer.skip) > 0
    if gate_first:
        for i in range(0, width, LANES):
            store(x + i, load(x + i) * _silu(load(z + i)))
    group = width // layer.key_heads if gate_first else layer.value_size
    for first in range(0, width, group):
        scale = inverse_rms(x + first, group, layer.norm_epsilon)
        for i in range(first, first + group, LANES):
            normed = load(x + i) * scale * load(address(layer.norm) + i)
            store(x + i, normed if gate_first else normed * _silu(load(z + i)))


@routine
def _run_thread(
    layer: _Layer, states: _States, job: _Job, jobs_taken: Pointer, projected: Floats, out: Floats
) -> None:
    """Take jobs until none is left. `job` has the thread's arrays."""
    float_mode = flush_denormals()  # entries of S that get no more updates decay through them
    while True:
        segment, first_head = divmod(fetch_add(jobs_taken, job.heads), layer.heads)
        if segment >= len(states.continues):
            break
        if not states.continues[segment]:
            own = _Job(first_head, job.heads, job.window, job.width, job.matrices)
            _run_chain(layer, states, segment, own, projected, out)
    set_float_mode(float_mode)
    fence()


@routine
def _heads_per_job(layer: _Layer, states: _States, threads: int) -> int:
    """Heads in one job share the work on q and k, but every thread should have a job."""
    return layer.heads // layer.key_heads if layer.key_heads >= threads else 1


@kernel
def _recurrence(layer: _Layer, states: _States, projected: Floats, out: Floats, threads: int) -> None:
    heads = _heads_per_job(layer, states, threads)
    width = 2 * layer.key_size + heads * layer.value_size
    window_size = (layer.conv_width - 1 + _BLOCK_ROWS) * width
    scratch = np.empty((threads, window_size + heads * layer.key_size * layer.value_size + LANES), np.float32)
    aligned = -as_int(scratch.ctypes.data) // 4 % LANES
    jobs_taken = np.empty(1, np.int64)
    jobs_taken[0] = 0
    for thread in prange(threads):
        window = address(scratch[thread]) + as_int(aligned)
        job = _Job(as_int(0), heads, window, width, window + window_size)
        _run_thread(layer, states, job, address(jobs_taken), projected, out)

    if len(out) < MIN_PARALLEL_ROWS:
        for row in range(len(out)):
            _gate_and_normalize(layer, projected, out, row)
    else:
        for row in prange(len(out)):
            _gate_and_normalize(layer, projected, out, as_int(row))
