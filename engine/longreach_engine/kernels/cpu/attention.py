"""Paged causal attention in the manner of FlashAttention, for prefill and decode alike.

    qkv  [tokens][query heads, ...][head size]    float32, after RoPE; only the queries are read
    kv   one layer, as `pages.py` states
    out  [tokens][query heads][head size]         float32

`tasks.py` defines rows, tiles and tasks. For each page, a tile takes one GEMM for its scores, an online
softmax, and a second GEMM with the values.

The result is batch-invariant. Pages are always taken in the same fixed *segments*, each of which gives an
output and a log-sum-exp, and segments are always merged in order. So a row's result has the same bits
whether one task covers its context, split-K gives each segment to another thread, or other sequences
share its tile.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from longreach_engine.config import PAGE_SIZE
from longreach_engine.kernels.attention_options import AttentionOptions
from longreach_engine.kernels.cpu.compiler import kernel, routine
from longreach_engine.kernels.cpu.gemm import Matrix, gemm
from longreach_engine.kernels.cpu.instructions import LANES
from longreach_engine.kernels.cpu.memory import BFloats, Floats
from longreach_engine.kernels.cpu.pages import MAX_HEAD_SIZE, Page, dequantize_page, find_page, is_quantized
from longreach_engine.kernels.cpu.parallel import parallel_for
from longreach_engine.kernels.cpu.rope import apply_rope
from longreach_engine.kernels.cpu.softmax import (
    EMPTY_LSE,
    LOG2_E,
    OnlineSoftmax,
    RowStates,
    finish_softmax,
    merge_state,
    reset_softmax,
    softmax_from_row,
    update_softmax,
)
from longreach_engine.kernels.cpu.tasks import MAX_TILE_ROWS, SEGMENT_PAGES, AttentionPlan, Task
from longreach_engine.kernels.cpu.vectors import (
    Pointer,
    address,
    as_bool,
    as_float,
    as_int,
    fetch_add,
    load,
    stack_array,
    store,
    store_bfloat16,
)

_NOT_LOADED = -1  # as a page shift

# Sizes of arrays on the stack
_PAGE_ELEMENTS = PAGE_SIZE * MAX_HEAD_SIZE
_TILE_ELEMENTS = MAX_TILE_ROWS * MAX_HEAD_SIZE
_TILE_LANES = MAX_TILE_ROWS * LANES
_TILE_SCORES = MAX_TILE_ROWS * PAGE_SIZE


class _QueryTile(NamedTuple):
    rows: int
    head_size: int
    qkv: Pointer
    # The rest have an entry for each row.
    qkv_offsets: Pointer  # where its query is in `qkv`
    positions: Pointer
    table_offsets: Pointer
    queries: Pointer  # [rows][head size] in bfloat16, as `_load_queries` leaves them
    page_shifts: Pointer  # the shift that its entry in `queries` is rotated by, or _NOT_LOADED


class _PagedKV(NamedTuple):
    """One KV head of one layer, and the page tables that lead into it."""

    layer: BFloats
    kv_head: int
    page_tables: NDArray[np.int32]
    shard_first: int
    shard_step: int


class _Visibility(NamedTuple):
    """What decides the mask for some rows."""

    earliest: int  # of their positions
    latest: int
    sliding_window: int


@routine
def _slice_tile(tile: _QueryTile, first: int, stop: int) -> _QueryTile:
    return _QueryTile(
        stop - first,
        tile.head_size,
        tile.qkv,
        tile.qkv_offsets + first,
        tile.positions + first,
        tile.table_offsets + first,
        tile.queries + first * tile.head_size,
        tile.page_shifts + first,
    )


@routine
def _load_queries(tile: _QueryTile, options: AttentionOptions, first_key: int) -> None:
    """Scale the queries and round them to bfloat16, skipping those that are ready.

    Under `--rope grouped`, they are also rotated for the block of keys that holds `first_key`.
    """
    size, block = tile.head_size, options.grouped_block
    query = stack_array(MAX_HEAD_SIZE, np.float32)
    for row in range(tile.rows):
        shift, scale = 0, options.softmax_scale * LOG2_E
        if block:
            query_block = tile.positions[row] // block
            shift = options.page_shifts[query_block, first_key // block]
            scale *= options.score_scales[query_block]
        if shift == tile.page_shifts[row]:
            continue
        tile.page_shifts[row] = shift
        for i in range(0, size, LANES):
            store(query + i, load(tile.qkv + (tile.qkv_offsets[row] + i)) * scale)
        if shift:
            cos, sin = address(options.rotations[shift, 0]), address(options.rotations[shift, 1])
            apply_rope(query, cos, sin, size // 2)
        for i in range(0, size, LANES):
            store_bfloat16(tile.queries + (row * size + i), load(query + i))


@routine
def _mask_scores(scores: Pointer, tile: _QueryTile, visibility: _Visibility, first_key: int) -> None:
    """Apply the causal mask and the sliding window to one page's scores."""
    has_future_keys = first_key + PAGE_SIZE - 1 > visibility.earliest
    has_expired_keys = visibility.latest - first_key >= visibility.sliding_window
    if not (has_future_keys or has_expired_keys):
        return
    for row in range(tile.rows):
        row_scores, first_future_key = scores + row * PAGE_SIZE, tile.positions[row] + 1 - first_key
        for key in range(min(first_future_key - visibility.sliding_window, PAGE_SIZE)):
            row_scores[key] = -np.inf
        for key in range(max(first_future_key, 0), PAGE_SIZE):
            row_scores[key] = -np.inf


@routine
def _attend_page(
    tile: _QueryTile,
    softmax: OnlineSoftmax,
    page: Page,
    first_key: int,
    visibility: _Visibility,
    next_keys: Pointer,
) -> None:
    """Add one bfloat16 page to the softmax. Each GEMM prefetches the B of the one after it."""
    rows, size = tile.rows, tile.head_size
    scores = stack_array(_TILE_SCORES, np.float32)
    probabilities = Matrix(stack_array(_TILE_SCORES, np.uint16), PAGE_SIZE)

    queries = Matrix(tile.queries, size)
    gemm(scores, queries, page.keys, (rows, PAGE_SIZE, size // 2), as_bool(False), page.values)
    _mask_scores(scores, tile, visibility, first_key)
    update_softmax(softmax, rows, scores, probabilities.data)

    written_pairs = min(PAGE_SIZE, visibility.latest + 2 - first_key) // 2  # later slots may hold NaN
    shape = rows, size, written_pairs
    gemm(softmax.accumulator, probabilities, page.values, shape, as_bool(True), next_keys)


@routine
def _attend_pages(
    tile: _QueryTile, softmax: OnlineSoftmax, kv: _PagedKV, options: AttentionOptions, first: int, stop: int
) -> None:
    """Add entries `first` up to `stop` of the first row's page table, skipping pages that no row sees."""
    earliest = latest = tile.positions[0]
    for row in range(tile.rows):
        earliest, latest = min(earliest, tile.positions[row]), max(latest, tile.positions[row])
    visibility = _Visibility(earliest, latest, options.sliding_window)
    first = max(first, (earliest + 1 - options.sliding_window) // PAGE_SIZE)
    first += (kv.shard_first - first) % kv.shard_step  # on to the first page in this KV shard
    stop = min(stop, latest // PAGE_SIZE + 1)

    table, step, block = kv.page_tables[tile.table_offsets[0] :], kv.shard_step, options.grouped_block
    dequantized = Page(stack_array(_PAGE_ELEMENTS, np.uint16), stack_array(_PAGE_ELEMENTS, np.uint16))
    for index in range(first, stop, step):
        next_index = min(index + step, len(table) - 1)
        page = find_page(kv.layer, as_int(table[index]), kv.kv_head)
        next_page = find_page(kv.layer, as_int(table[next_index]), kv.kv_head)
        if is_quantized(kv.layer, tile.head_size):
            dequantize_page(page, dequantized, tile.head_size, next_page)
            page = next_page = dequantized  # the GEMMs have nothing left to prefetch
        first_key = index * PAGE_SIZE
        enters_grouped_block = block != 0 and first_key % block < step * PAGE_SIZE
        if index == first or enters_grouped_block:
            _load_queries(tile, options, first_key)
        _attend_page(tile, softmax, page, first_key, visibility, next_page.keys)


@routine
def _attend_each_sequence(
    tile: _QueryTile, softmax: OnlineSoftmax, kv: _PagedKV, options: AttentionOptions, first: int, stop: int
) -> None:
    """`_attend_pages` for pages that are not shared: each sequence's rows follow their own page table."""
    first_row = as_int(0)
    for row in range(1, tile.rows + 1):
        if row == tile.rows or tile.table_offsets[row] != tile.table_offsets[first_row]:
            sequence = _slice_tile(tile, first_row, row)
            _attend_pages(sequence, softmax_from_row(softmax, first_row), kv, options, first, stop)
            first_row = row


@routine
def _attend_segments(
    tile: _QueryTile, task: Task, kv: _PagedKV, options: AttentionOptions, states: RowStates
) -> None:
    """Merge each segment of a task into `states`. A shared prefix is read once for all rows."""
    softmax = OnlineSoftmax(
        stack_array(_TILE_ELEMENTS, np.float32),
        stack_array(_TILE_LANES, np.float32),
        stack_array(MAX_TILE_ROWS, np.float32),
        tile.head_size,
    )
    shared, segment_pages = task.shared_pages, SEGMENT_PAGES * kv.shard_step
    for first in range(as_int(task.first_page), task.stop_page, segment_pages):
        stop = min(first + segment_pages, task.stop_page)
        reset_softmax(softmax, tile.rows)
        _attend_pages(tile, softmax, kv, options, first, min(stop, shared))
        if stop > shared:
            _attend_each_sequence(tile, softmax, kv, options, max(first, shared), stop)
        finish_softmax(softmax, tile.rows, states)


@routine
def _token_and_head(row: int, kv_head: int, gqa_group: int) -> tuple[int, int]:
    """A row's token and query head."""
    token, head_in_group = divmod(row, gqa_group)
    return token, kv_head * gqa_group + head_in_group


@routine
def _run_task(qkv: Floats, kv: _PagedKV, options: AttentionOptions, plan: AttentionPlan, task: Task) -> None:
    """Compute a task's partial result."""
    tile = _QueryTile(
        rows=as_int(task.rows),
        head_size=plan.partial_out.shape[2],
        qkv=address(qkv),
        qkv_offsets=stack_array(MAX_TILE_ROWS, np.int64),
        positions=stack_array(MAX_TILE_ROWS, np.int64),
        table_offsets=stack_array(MAX_TILE_ROWS, np.int64),
        queries=stack_array(_TILE_ELEMENTS, np.uint16),
        page_shifts=stack_array(MAX_TILE_ROWS, np.int64),
    )
    states = RowStates(
        address(plan.partial_out[kv.kv_head, task.first_partial]),
        address(plan.partial_lse[kv.kv_head]) + task.first_partial,
    )
    for row in range(tile.rows):
        token, head = _token_and_head(task.first_row + row, kv.kv_head, plan.gqa_group)
        tile.qkv_offsets[row] = token * qkv.shape[1] + head * tile.head_size
        tile.positions[row] = plan.positions[token]
        tile.table_offsets[row] = plan.table_offsets[token]
        tile.page_shifts[row] = _NOT_LOADED
        states.lse[row] = EMPTY_LSE
    _attend_segments(tile, task, kv, options, states)


@routine
def _reduce_splits(plan: AttentionPlan, first_task: Task, kv_head: int, out: Floats) -> None:
    """The split-K reduction: merge the partial results of a tile's tasks, in order, into `out`."""
    size = plan.partial_out.shape[2]
    for row in range(first_task.rows):
        token, head = _token_and_head(first_task.first_row + row, kv_head, plan.gqa_group)
        state = RowStates(address(out[token]) + head * size, address(plan.lse[token]) + head)
        state.lse[0] = EMPTY_LSE
        for split in range(first_task.splits):
            partial = first_task.first_partial + split * first_task.rows + row
            partial_out = address(plan.partial_out[kv_head, partial])
            merge_state(state, partial_out, as_float(1), plan.partial_lse[kv_head, partial], size)


@routine
def _run_thread(
    qkv: Floats,
    layer: BFloats,
    options: AttentionOptions,
    plan: AttentionPlan,
    counters: NDArray[np.int64],
    out: Floats,
    _thread: int,
) -> None:
    """Take jobs, each a task for one KV head, until none is left.

    The thread that finishes the last of a tile's tasks reduces them all, so no barrier is needed.
    """
    jobs_taken, splits_done = address(counters), address(counters) + 1  # the latter by a tile's first job
    tasks, kv_heads = plan.tasks, layer.shape[1]
    while True:
        job = fetch_add(jobs_taken, 1)
        if job >= kv_heads * len(tasks):
            return
        kv_head, index = job // len(tasks), job % len(tasks)
        task = tasks[index]
        kv = _PagedKV(layer, kv_head, plan.page_tables, plan.shard_first, plan.shard_step)
        _run_task(qkv, kv, options, plan, task)
        if fetch_add(splits_done + (job - task.split), 1) == task.splits - 1:
            _reduce_splits(plan, tasks[index - task.split], kv_head, out)


@kernel
def paged_attention(
    qkv: Floats, kv: BFloats, options: tuple[Any, ...], plan: tuple[Any, ...], out: Floats, threads: int
) -> None:
    """Fill `out` and `plan.lse`. A row that sees no key in the plan's KV shard leaves `out` as it was.

    `options` and `plan` are an `AttentionOptions` and an `AttentionPlan`, passed as plain tuples: Numba's
    dispatcher spends most of a microsecond on each named tuple, in every layer of every step.
    """
    counters = np.zeros(1 + kv.shape[1] * len(AttentionPlan(*plan).tasks), np.int64)
    arguments = qkv, kv, AttentionOptions(*options), AttentionPlan(*plan), counters, out
    parallel_for(threads, _run_thread, arguments)
