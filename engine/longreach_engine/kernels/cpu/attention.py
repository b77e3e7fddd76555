"""Paged causal attention, for prompts and decoding alike. `pages.py` gives the KV layout.

A *row* is one query head of one token. The rows that share a KV head are numbered token by token,
and a *task* takes a block of them over a range of pages. Keys lie along the lanes.

Pages are always attended in the same fixed *segments*, each giving an output and a log-sum-exp,
and segments are always merged in order. So a row's result is the same to the bit whether one task
covers its whole past, each segment goes to a different thread, or other sequences share its task.
"""

import math

import numpy as np
from numba import prange
from numpy.typing import NDArray

from longreach_engine.config import PAGE_SIZE
from longreach_engine.kernels.attention_options import AttentionOptions
from longreach_engine.kernels.cpu.compiler import kernel, routine
from longreach_engine.kernels.cpu.instructions import LANES
from longreach_engine.kernels.cpu.memory import BFloats, Floats, Ints
from longreach_engine.kernels.cpu.pages import MAX_HEAD_SIZE, expand, is_quantized, locate, rotate
from longreach_engine.kernels.cpu.softmax import NOTHING, Queries, Sums, attend_page, merge
from longreach_engine.kernels.cpu.tasks import (
    BLOCK_ROWS,
    FIRST_PAGE,
    FIRST_ROW,
    PARTIAL,
    PARTS,
    ROWS,
    SEGMENT_PAGES,
    SHARED,
    STOP_PAGE,
)
from longreach_engine.kernels.cpu.vectors import (
    Pointer,
    address,
    as_float,
    as_int,
    fetch_add,
    lane_sum,
    load,
    scratch,
    splat,
    store,
    store_bfloat16,
)

_LOG2_E = math.log2(math.e)
_PAGE_NUMBERS = PAGE_SIZE * MAX_HEAD_SIZE
_BLOCK_HEADS, _BLOCK_LANES = BLOCK_ROWS * MAX_HEAD_SIZE, BLOCK_ROWS * LANES


@routine
def _aim(queries: Queries, first: int, rows: int, size: int, options: AttentionOptions, start: int) -> None:
    """Scale and round each row's query, turned for the keys at `start`, unless it is so already."""
    rounded, exact, sources, positions, shifts = queries
    turned = scratch(MAX_HEAD_SIZE, np.float32)
    for row in range(first, first + rows):
        shift = (
            options.page_shifts[positions[row] // options.grouped_block, start // options.grouped_block]
            if options.grouped_block
            else 0
        )
        if shift != shifts[row]:
            shifts[row] = shift
            scale = (
                options.softmax_scale
                * _LOG2_E
                * (
                    options.score_scales[positions[row] // options.grouped_block]
                    if options.grouped_block
                    else 1
                )
            )
            for at in range(0, size, LANES):
                store(turned + at, load(exact + (sources[row] + at)) * scale)
            if shift:
                rotate(
                    turned,
                    address(options.rotations[shift, 0]),
                    address(options.rotations[shift, 1]),
                    size // 2,
                )
            for at in range(0, size, LANES):
                store_bfloat16(rounded + (row * size + at), load(turned + at))


@routine
def _attend_pages(
    queries: Queries, sums: Sums, row: int, rows: int, size: int, kv: BFloats, head: int, options: AttentionOptions,
    table: Ints, shard: tuple[int, int], first: int, stop: int,
) -> None:  # fmt: skip
    """Add pages `first` up to `stop` of a table to the sums of some rows, as far as those rows see."""
    earliest = latest = queries[3][row]
    for at in range(row, row + rows):
        earliest, latest = min(earliest, queries[3][at]), max(latest, queries[3][at])
    first = max(first, (earliest + 1 - options.sliding_window) // PAGE_SIZE)
    step = shard[1]
    first += (shard[0] - first) % step
    expanded = scratch(_PAGE_NUMBERS, np.uint16), scratch(_PAGE_NUMBERS, np.uint16)
    for index in range(first, min(stop, latest // PAGE_SIZE + 1), step):
        page = locate(kv, table[index], head)
        following = locate(kv, table[min(index + step, len(table) - 1)], head)
        ahead, start = (page[1], following[0]), index * PAGE_SIZE
        if is_quantized(kv, size):
            expand(page, following, size, expanded)
            page = ahead = expanded
        if index == first or (options.grouped_block and start % options.grouped_block < step * PAGE_SIZE):
            _aim(queries, row, rows, size, options, start)
        attend_page(
            queries, sums, row, rows, size, page, ahead, start, (earliest, latest), options.sliding_window
        )


@routine
def _attend_segment(
    queries: Queries, offsets: Pointer, rows: int, size: int, kv: BFloats, head: int, options: AttentionOptions,
    tables: Ints, shard: tuple[int, int], shared: int, pages: tuple[int, int], out: Pointer, lse: Pointer,
) -> None:  # fmt: skip
    """Attend to a range of pages, and merge that into (out, lse).

    A row's table starts at its entry in `offsets`. Pages before `shared` are read once for all rows.
    """
    mixed, totals = scratch(_BLOCK_HEADS, np.float32), scratch(_BLOCK_LANES, np.float32)
    references = scratch(BLOCK_ROWS, np.float32)
    for row in range(rows):
        references[row] = NOTHING
        store(totals + row * LANES, splat(0.0))
    for at in range(0, rows * size, LANES):
        store(mixed + at, splat(0.0))

    sums, begun, (first, stop) = (mixed, totals, references), as_int(0), pages
    table, common, own = tables[offsets[0] :], min(stop, shared), max(first, shared)
    _attend_pages(queries, sums, begun, rows, size, kv, head, options, table, shard, first, common)
    for row in range(1, rows + 1 if shared < stop else 0):
        if row == rows or offsets[row] != offsets[begun]:
            table = tables[offsets[begun] :]
            _attend_pages(queries, sums, begun, row - begun, size, kv, head, options, table, shard, own, stop)
            begun = row

    for row in range(rows):
        mass = lane_sum(load(totals + row * LANES))
        own_lse = as_float(references[row] + np.log2(mass))
        merge(out + row * size, lse + row, mixed + row * size, as_float(1 / mass), own_lse, size)


@routine
def _run_task(
    qkv: Floats, places: Ints, kv: BFloats, options: AttentionOptions, tables: Ints, shard: tuple[int, int], task: Ints,
    head: int, group: int, partials: Floats, lses: Floats,
) -> None:  # fmt: skip
    rows, size = as_int(task[ROWS]), partials.shape[2]
    sources, positions = scratch(BLOCK_ROWS, np.int64), scratch(BLOCK_ROWS, np.int64)
    shifts, offsets = scratch(BLOCK_ROWS, np.int64), scratch(BLOCK_ROWS, np.int64)
    queries = scratch(_BLOCK_HEADS, np.uint16), address(qkv), sources, positions, shifts
    out, lse = address(partials[head, task[PARTIAL]]), address(lses[head]) + task[PARTIAL]
    for row in range(rows):
        token, member = divmod(task[FIRST_ROW] + row, group)
        sources[row] = token * qkv.shape[1] + (head * group + member) * size
        positions[row], offsets[row], shifts[row], lse[row] = places[0, token], places[1, token], -1, NOTHING
    shared, segment = as_int(task[SHARED]), SEGMENT_PAGES * shard[1]
    for first in range(task[FIRST_PAGE], task[STOP_PAGE], segment):
        pages = as_int(first), as_int(min(first + segment, task[STOP_PAGE]))
        _attend_segment(
            queries, offsets, rows, size, kv, head, options, tables, shard, shared, pages, out, lse
        )


@routine
def _gather_block(
    task: Ints, head: int, group: int, partials: Floats, lses: Floats, out: Floats, out_lses: Floats
) -> None:
    """Merge the results of a block's tasks, which lie one after another, into its rows of `out`."""
    size = partials.shape[2]
    for row in range(task[ROWS]):
        token, member = divmod(task[FIRST_ROW] + row, group)
        target = address(out[token]) + (head * group + member) * size
        lse = address(out_lses[token]) + (head * group + member)
        lse[0] = NOTHING
        for part in range(task[PARTS]):
            at = task[PARTIAL] + part * task[ROWS] + row
            merge(target, lse, address(partials[head, at]), as_float(1), lses[head, at], size)


@routine
def _work(
    qkv: Floats, places: Ints, kv: BFloats, options: AttentionOptions, tables: Ints, shard: tuple[int, int], tasks: Ints,
    partials: Floats, lses: Floats, counters: NDArray[np.int64], out: Floats, out_lses: Floats,
) -> None:  # fmt: skip
    """Take tasks until none is left. Whoever ends a block's last task gathers the block."""
    kv_heads = kv.shape[1]
    group = out.shape[1] // partials.shape[2] // kv_heads
    while True:
        job = fetch_add(address(counters), 1)
        if job >= kv_heads * len(tasks):
            return
        head, index = job // len(tasks), job % len(tasks)
        task = tasks[index]
        _run_task(qkv, places, kv, options, tables, shard, task, head, group, partials, lses)
        part = task[FIRST_PAGE] // (SEGMENT_PAGES * shard[1])
        if fetch_add(address(counters) + (1 + job - part), 1) == task[PARTS] - 1:
            _gather_block(tasks[index - part], head, group, partials, lses, out, out_lses)


@kernel
def attend(
    qkv: Floats, places: Ints, kv: BFloats, scale: float, sliding_window: int, block: int, shifts: Ints,
    turns: Floats, gains: Floats, tables: Ints, first: int, step: int, tasks: Ints, partials: Floats,
    lses: Floats, out: Floats, out_lses: Floats, threads: int,
) -> None:  # fmt: skip
    """qkv: [tokens, ...], rotated queries first; out: [tokens, heads * head size]; out_lses: [tokens, heads].

    places: [2, tokens], each token's position and where its page table starts in `tables`.
    `first` and `step` are a `KVShard`. A row that sees no key in it leaves `out` as it was.
    partials: [KV heads, rows of all tasks, head size] and lses: [KV heads, the same] are work space.
    """
    counters = np.empty(1 + kv.shape[1] * len(tasks), np.int64)
    for at in range(len(counters)):
        counters[at] = 0
    for _ in prange(threads):
        options = AttentionOptions(scale, sliding_window, block, shifts, turns, gains)
        _work(qkv, places, kv, options, tables, (first, step), tasks, partials, lses, counters, out, out_lses)
