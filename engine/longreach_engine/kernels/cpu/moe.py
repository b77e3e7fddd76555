"""The fused MoE kernel: an RMSNorm, routing, and two grouped GEMMs over the panels of `linear.py`.

    x              [rows][hidden size]                  float32
    router_logits  [rows][router outputs]               float32, padded to whole vectors
    up, down       [expert][panel]...                   each expert as in `linear.py`; `up` has any gate too
    tiles          [tile][expert, start, stop]          ranges of the assignments, sorted by expert
    activated      [sorted assignments][expert size]    bfloat16
    out            [rows][hidden size]                  float32

In the first GEMM, a job is one panel of one tile. In the second, a job owns some columns of `out`, and adds
every tile to them in turn. So a row's experts are summed in the order of their ids, whatever the batch and
the number of threads, and no expert's output is ever stored.
"""

from typing import NamedTuple

import numpy as np

from longreach_engine.kernels.cpu.compiler import kernel, routine
from longreach_engine.kernels.cpu.epilogue import STORE, Epilogue
from longreach_engine.kernels.cpu.gemm import PANEL_WIDTH, Matrix
from longreach_engine.kernels.cpu.instructions import LANES
from longreach_engine.kernels.cpu.linear import (
    ACCUMULATOR_SIZE,
    BLOCK_ROWS,
    Panels,
    multiply_panel,
    output_vector,
    panel_outputs,
    prepare_row,
)
from longreach_engine.kernels.cpu.memory import BFloats, Floats, Ints
from longreach_engine.kernels.cpu.parallel import for_each_row, parallel_for
from longreach_engine.kernels.cpu.quantized.layout import BLOCK
from longreach_engine.kernels.cpu.quantized.rows import store_input
from longreach_engine.kernels.cpu.routing import Assignments, RoutingRule, route_row, sort_by_expert
from longreach_engine.kernels.cpu.vectors import (
    Pointer,
    address,
    as_int,
    load,
    load_bfloat16,
    prefetch,
    splat,
    stack_array,
    store,
    store_bfloat16,
)
from longreach_engine.kernels.cpu.work_queues import NO_JOB, QUEUE_STRIDE, Queues, reset_queues, take_job

_MAX_DOWN_PANELS = 8  # in one job


class _Work(NamedTuple):
    """What both GEMMs go by."""

    tiles: Ints
    sorted_rows: Ints
    sorted_weights: Floats
    activated: BFloats
    queues: Queues
    experts: int


@routine
def _cut_tiles(expert_starts: Ints, tiles: Ints) -> int:
    """Cut each expert's assignments into equal tiles of at most BLOCK_ROWS, and return how many there are."""
    count = 0
    for expert in range(len(expert_starts) - 1):
        start, rows = expert_starts[expert], expert_starts[expert + 1] - expert_starts[expert]
        parts = -(-rows // BLOCK_ROWS)
        for part in range(parts):
            tiles[count, 0] = expert
            tiles[count, 1] = start + part * rows // parts
            tiles[count, 2] = start + (part + 1) * rows // parts
            count += 1
    return count


@routine
def _prefetch_floats(values: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        prefetch(values + i)


@routine
def _gather(x: BFloats, rows: Ints, gathered: BFloats) -> None:
    for index in range(len(rows)):
        source, target = address(x[rows[index]]), address(gathered[index])
        for i in range(0, x.shape[1], LANES):
            for lane in range(LANES):
                target[i + lane] = source[i + lane]


@routine
def _project_up(
    work: _Work, x: BFloats, up: Panels, epilogue: Epilogue, scratch: BFloats, thread: int
) -> None:
    """One thread's share of `activated`. It gathers a tile's rows of `x` once, for all panels."""
    panels, width = len(up.weights) // work.experts, panel_outputs(epilogue)
    accumulator = stack_array(ACCUMULATOR_SIZE, np.float32)
    gathered, gathered_tile, drained = scratch[thread], NO_JOB, as_int(0)
    while True:
        job, drained = take_job(work.queues, len(work.tiles) * panels, thread, drained)
        if job == NO_JOB:
            return
        tile, panel = divmod(job, panels)
        expert, start, stop = work.tiles[tile, 0], work.tiles[tile, 1], work.tiles[tile, 2]
        if tile != gathered_tile:
            _gather(x, work.sorted_rows[start:stop], gathered)
            gathered_tile = tile
        index = expert * panels + panel
        scale_bias = address(up.scale_bias[index])
        _prefetch_floats(scale_bias, as_int(2 * PANEL_WIDTH))
        a = Matrix(address(gathered), gathered.shape[1])
        multiply_panel(accumulator, a, stop - start, up, index)
        outputs = min(width, work.activated.shape[1] - panel * width)
        for row in range(stop - start):
            source, target = (
                accumulator + row * PANEL_WIDTH,
                address(work.activated[start + row]) + panel * width,
            )
            for i in range(0, outputs, LANES):
                store_bfloat16(target + i, output_vector(epilogue, source + i, scale_bias + i))


@routine
def _round_again(activated: BFloats, width: int, as_int8: bool, row: int) -> None:
    """In place, for quantized weights. `_project_up` cannot, since a block of them spans two of its jobs."""
    values, block = address(activated[row]), stack_array(BLOCK, np.float32)
    for i in range(0, activated.shape[1], LANES):
        store_input(load_bfloat16(values + i) if i < width else splat(0.0), i, values, block, as_int8)


@routine
def _add_tile(work: _Work, down: Panels, out: Floats, tile: int, panel: int) -> None:
    """Add one panel of a tile's down projection, times the routing weights, to the tile's rows of `out`."""
    expert, start, stop = work.tiles[tile, 0], work.tiles[tile, 1], work.tiles[tile, 2]
    index = expert * (len(down.weights) // work.experts) + panel
    scale_bias = address(down.scale_bias[index])
    first_output = panel * PANEL_WIDTH
    outputs = min(PANEL_WIDTH, out.shape[1] - first_output)
    _prefetch_floats(scale_bias, as_int(2 * PANEL_WIDTH))
    for assignment in range(start, stop):
        _prefetch_floats(address(out[work.sorted_rows[assignment]]) + first_output, outputs)
    accumulator = stack_array(ACCUMULATOR_SIZE, np.float32)
    a = Matrix(address(work.activated[start]), down.inputs)
    multiply_panel(accumulator, a, stop - start, down, index)
    for assignment in range(start, stop):
        source, weight = accumulator + (assignment - start) * PANEL_WIDTH, work.sorted_weights[assignment]
        target = address(out[work.sorted_rows[assignment]]) + first_output
        for i in range(0, outputs, LANES):
            store(target + i, load(target + i) + output_vector(STORE, source + i, scale_bias + i) * weight)


@routine
def _project_down(work: _Work, down: Panels, out: Floats, thread: int) -> None:
    """One thread's share of `out`."""
    panels, threads = len(down.weights) // work.experts, len(work.queues)
    jobs, drained = min(panels, threads * -(-panels // (_MAX_DOWN_PANELS * threads))), as_int(0)
    while True:
        job, drained = take_job(work.queues, jobs, thread, drained)
        if job == NO_JOB:
            return
        first_panel, stop_panel = job * panels // jobs, (job + 1) * panels // jobs
        for row in range(len(out)):
            for i in range(first_panel * PANEL_WIDTH, min(stop_panel * PANEL_WIDTH, out.shape[1]), LANES):
                store(address(out[row]) + i, splat(0.0))
        for tile in range(len(work.tiles)):
            for panel in range(first_panel, stop_panel):
                _add_tile(work, down, out, tile, panel)


@routine
def _route(rule: RoutingRule, router_logits: Floats, experts: Ints, weights: Floats, row: int) -> None:
    route_row(rule, router_logits[row], experts[row], weights[row])


@kernel
def fused_moe(
    x: Floats,
    router_logits: Floats,
    norm_weight: Floats,
    epsilon: float,
    rule: RoutingRule,
    up: Panels,
    epilogue: Epilogue,
    down: Panels,
    expert_size: int,
    out: Floats,
    threads: int,
) -> None:
    """out = the weighted sum of each row's experts, on norm(x). It overwrites `router_logits`."""
    rows, choices = len(x), rule.top_k + rule.num_shared
    count, all_experts = rows * choices, len(rule.expert_scales) + rule.num_shared
    rounded = np.empty((rows, up.inputs), np.uint16)
    experts, weights = np.empty((rows, choices), np.int32), np.empty((rows, choices), np.float32)
    for_each_row(rows, prepare_row, (x, norm_weight, epsilon, up.int8_inputs, rounded))
    for_each_row(rows, _route, (rule, router_logits, experts, weights))

    sorted_rows, sorted_weights = np.empty(count, np.int32), np.empty(count, np.float32)
    expert_starts = np.empty(all_experts + 1, np.int32)
    sort_by_expert(Assignments(experts, weights, sorted_rows, sorted_weights, expert_starts))
    tiles = np.empty((all_experts + count // BLOCK_ROWS, 3), np.int32)
    used_tiles = tiles[: _cut_tiles(expert_starts, tiles)]

    activated = np.empty((count, down.inputs), np.uint16)
    gathered = np.empty((threads, min(rows, BLOCK_ROWS), up.inputs), np.uint16)
    queues = np.empty((threads, QUEUE_STRIDE), np.int64)
    work = _Work(used_tiles, sorted_rows, sorted_weights, activated, queues, all_experts)
    reset_queues(queues)
    parallel_for(threads, _project_up, (work, rounded, up, epilogue, gathered))
    if down.product:
        for_each_row(count, _round_again, (activated, expert_size, down.int8_inputs))
    reset_queues(queues)
    parallel_for(threads, _project_down, (work, down, out))
