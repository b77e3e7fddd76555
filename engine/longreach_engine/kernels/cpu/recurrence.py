"""The kernel for recurrent layers. `kernels/recurrence.py` states the op and the layout of a state.

A *chain* is a segment and those that continue it. Each thread takes a range of every chain's heads, and a
*job* is those of them that share a key head. A job reads its state once, works through the rows a block at
a time, and writes the state after each segment. The writes bypass the caches, since a step's weights would
evict them before they are read. Each thread has these arrays:

    window      [conv width - 1 + block's rows][q, k, each head's v]    the convolution's inputs
    matrices    [head][key size * value size]                           as `scan.py` lays them out

The convolution's output for a row replaces its oldest input, which no later row needs.
"""

import math
from collections.abc import Callable
from dataclasses import astuple
from typing import NamedTuple

import numpy as np
from torch import Tensor

from longreach_engine.kernels.cpu.compiler import kernel, routine
from longreach_engine.kernels.cpu.instructions import CACHE_LINE, LANES
from longreach_engine.kernels.cpu.memory import Floats, Ints
from longreach_engine.kernels.cpu.norm import inverse_rms
from longreach_engine.kernels.cpu.parallel import for_each_row, parallel_for
from longreach_engine.kernels.cpu.scan import Head, Tokens, scan
from longreach_engine.kernels.cpu.vectors import (
    Pointer,
    Vector,
    address,
    as_bool,
    as_float,
    as_int,
    exp2,
    fence,
    flush_denormals,
    fma,
    load,
    prefetch,
    set_float_mode,
    splat,
    stack_array,
    store,
    stream,
)
from longreach_engine.kernels.recurrence import L2_EPSILON, NO_STATE, LayerState, RecurrentWeights, Segments

_BLOCK_ROWS = 32
_MINUS_LOG2_E = -math.log2(math.e)


class _Layer(NamedTuple):
    """`RecurrentWeights` as one flat tuple, which Numba's dispatcher types faster than nested ones."""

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
    next_source: Pointer  # the first record that the thread's next job reads


class _Block(NamedTuple):
    """Some rows of a segment."""

    segment: int
    start: int
    stop: int


def numba_recurrence(weights: RecurrentWeights, threads: int) -> Callable[[Floats, LayerState], Floats]:
    def as_array(tensor: Tensor | None) -> Floats:
        return np.empty(0, np.float32) if tensor is None else tensor.contiguous().numpy()

    tensors = weights.conv, weights.conv_bias, weights.decay_rate, weights.dt_bias, weights.norm, weights.skip
    scalars = weights.norm_epsilon, *weights.dt_limits
    layer = _Layer._make([*astuple(weights.shape), *map(as_array, tensors), *map(float, scalars)])

    def forward(projected: Floats, state: LayerState) -> Floats:
        out = np.empty((len(projected), layer.heads * layer.value_size), np.float32)
        segments: Segments = state.segments
        states = _States(state.pool, *segments, state.first_record, state.records_per_page)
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


# States in the pool


@routine
def _record(layer: _Layer, states: _States, pages: Ints, index: int) -> Pointer:
    """For NO_STATE, an address that is only good for prefetching."""
    page, place = divmod(states.first_record + index, states.records_per_page)
    return address(states.pool[max(pages[page], 0)]) + place * layer.key_size * layer.value_size


@routine
def _move_conv_inputs(layer: _Layer, states: _States, pages: Ints, job: _Job, storing: bool) -> None:
    """Between a state and the window's first rows. Of the jobs that share q and k, the first stores them."""
    record_size = layer.key_size * layer.value_size
    only_v = storing and job.first_head % (layer.heads // layer.key_heads) > 0
    for channel, column, count in _channel_ranges(layer, job):
        if only_v and column < 2 * layer.key_size:
            continue
        for row in range(layer.conv_width - 1):
            own, done = job.window + (row * job.width + column), 0
            while done < count:  # the channels may run on into the next record
                index, offset = divmod(row * len(layer.conv_bias) + channel + done, record_size)
                stored = _record(layer, states, pages, layer.heads + index) + (offset - done)
                stop = min(count, done + record_size - offset)
                for i in range(done, stop, LANES):
                    if storing:
                        stream(stored + i, load(own + i))
                    else:
                        store(own + i, load(stored + i))
                        prefetch(stored + (count + i))  # the next job's
                done = stop


@routine
def _locate_head(layer: _Layer, states: _States, job: _Job, block: _Block, index: int) -> Head:
    segment, head = block.segment, job.first_head + index
    sources, targets = states.sources[segment], states.targets[segment]
    is_first, is_last = (
        block.start == states.row_starts[segment],
        block.stop == states.row_starts[segment + 1],
    )
    return Head(
        layer.key_size,
        layer.value_size,
        matrix=job.matrices + index * layer.key_size * layer.value_size,
        loads=is_first and not states.continues[segment] and sources[0] != NO_STATE,
        source=_record(layer, states, sources, head),
        stores=is_last,
        target=_record(layer, states, targets, head),
        keeps=not is_last or _is_continued(states, segment),
        next_source=_record(layer, states, sources, head + 1) if index + 1 < job.heads else job.next_source,
    )


@routine
def _is_continued(states: _States, segment: int) -> bool:
    return segment + 1 < len(states.continues) and states.continues[segment + 1] != 0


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
            next_block = address(projected[row]) + (len(projected) * projected.shape[1] + channel)
            for i in range(0, count, LANES):
                total = load(bias + i)
                for tap in range(layer.conv_width):
                    weight = load(weights + (tap * channels + i))
                    total = fma(load(oldest + (tap * job.width + i)), weight, total)
                store(oldest + i, _silu(total))
                if len(projected) == _BLOCK_ROWS:
                    prefetch(next_block + i)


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
def _run_block(
    layer: _Layer, states: _States, job: _Job, block: _Block, projected: Floats, out: Floats
) -> None:
    projected, out = projected[block.start : block.stop], out[block.start : block.stop]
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
        tokens = Tokens(rows, q, k, v, job.width, decay, beta, own_out, out.shape[1])
        scan(_locate_head(layer, states, job, block, index), tokens, layer.delta_rule)
        for row in range(rows if len(layer.skip) else 0):
            source, target = v + row * job.width, own_out + row * out.shape[1]
            for i in range(0, size, LANES):
                store(target + i, fma(load(source + i), splat(layer.skip[head]), load(target + i)))
    _copy(job.window + rows * job.width, job.window, (layer.conv_width - 1) * job.width)


# The whole batch


@routine
def _run_job(layer: _Layer, states: _States, job: _Job, chain: range, projected: Floats, out: Floats) -> None:
    if states.sources[chain.start, 0] == NO_STATE:
        for i in range((layer.conv_width - 1) * job.width):
            job.window[i] = 0
        for i in range(job.heads * layer.key_size * layer.value_size):
            job.matrices[i] = 0
    else:
        _move_conv_inputs(layer, states, states.sources[chain.start], job, as_bool(False))
    for segment in chain:
        stop = as_int(states.row_starts[segment + 1])
        for start in range(as_int(states.row_starts[segment]), stop, _BLOCK_ROWS):
            _run_block(
                layer, states, job, _Block(segment, start, min(start + _BLOCK_ROWS, stop)), projected, out
            )
        _move_conv_inputs(layer, states, states.targets[segment], job, as_bool(True))


@routine
def _own_heads(layer: _Layer, turn: int, threads: int) -> tuple[int, int]:
    """A range of heads. `turn` goes up with each chain, which evens out ranges of different lengths."""
    return turn % threads * layer.heads // threads, (turn % threads + 1) * layer.heads // threads


@routine
def _run_thread(
    layer: _Layer, states: _States, scratch: Floats, projected: Floats, out: Floats, thread: int
) -> None:
    float_mode = flush_denormals()  # entries of S that get no more updates decay through them
    threads, segments, group = len(scratch), len(states.continues), layer.heads // layer.key_heads
    matrices = address(scratch[thread]) + -as_int(scratch.ctypes.data) % CACHE_LINE // scratch.itemsize
    window = matrices + group * layer.key_size * layer.value_size
    first_segment, turn = 0, thread
    for segment in range(segments):
        if _is_continued(states, segment):
            continue
        head, stop_head = _own_heads(layer, turn, threads)
        while head < stop_head:
            heads = min(stop_head - head, group - head % group)
            next_chain, next_head = first_segment, head + heads
            if next_head == stop_head and segment + 1 < segments:
                next_chain, next_head = segment + 1, _own_heads(layer, turn + 1, threads)[0]
            next_source = _record(layer, states, states.sources[next_chain], min(next_head, layer.heads - 1))
            width = 2 * layer.key_size + heads * layer.value_size
            job = _Job(head, heads, window, width, matrices, next_source)
            _run_job(layer, states, job, range(first_segment, segment + 1), projected, out)
            head += heads
        first_segment, turn = segment + 1, turn + 1
    set_float_mode(float_mode)
    fence()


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


@kernel
def _recurrence(layer: _Layer, states: _States, projected: Floats, out: Floats, threads: int) -> None:
    values = layer.heads // layer.key_heads * layer.value_size
    window_size = (layer.conv_width - 1 + _BLOCK_ROWS) * (2 * layer.key_size + values)
    scratch = np.empty((threads, layer.key_size * values + window_size + LANES), np.float32)
    parallel_for(threads, _run_thread, (layer, states, scratch, projected, out))
    for_each_row(len(out), _gate_and_normalize, (layer, projected, out))
