"""The linear kernel: an optional RMSNorm, a GEMM, and an epilogue that adds a residual or applies a gate.

    x           [rows][inputs]                            float32
    weights     [panel][input pair][PANEL_WIDTH][2]       12 bits or int8
    scale_bias  [scale, bias][panel * PANEL_WIDTH]        float32
    out         [rows][outputs]                           float32

A *panel* is PANEL_WIDTH output channels, stored so that a thread reads its panels as one forward stream.
The last panel is padded with zeros. In a gated layer, a panel holds 32 gate channels and then the matching
32 up channels. `inputs` and `outputs` are multiples of 16.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numba import prange
from numpy.typing import NDArray

from longreach_engine.kernels.cpu.compiler import MIN_PARALLEL_ROWS, kernel, routine
from longreach_engine.kernels.cpu.epilogue import ADD, IDENTITY, Epilogue, activate
from longreach_engine.kernels.cpu.gemm import PANEL_WIDTH, TILE_ROWS, Matrix, gemm, unpack_panel
from longreach_engine.kernels.cpu.instructions import CACHE_LINE, LANES
from longreach_engine.kernels.cpu.memory import BFloats, Floats
from longreach_engine.kernels.cpu.norm import inverse_rms
from longreach_engine.kernels.cpu.vectors import (
    Pointer,
    address,
    as_int,
    fetch_add,
    load,
    splat,
    stack_array,
    store,
    store_bfloat16,
)

PackedWeights: TypeAlias = NDArray[np.uint32 | np.int8]  # [panels, ...]; the dtype tells `gemm` the format

_BLOCK_ROWS = 16 * TILE_ROWS
_BLOCK_K = 96  # 24 KiB of bfloat16 weights, which stay in the L1 cache for all of a block's rows
_MIN_ROWS_PER_THREAD = 4 * TILE_ROWS  # with fewer, the threads divide the panels and not the rows
_PREFETCH_DISTANCE = 48  # in input pairs, for weights that are read only once
_QUEUES_VISITED = 4  # by each thread; with many threads, stealing from all would cost more than it saves

_ACCUMULATOR_SIZE = _BLOCK_ROWS * PANEL_WIDTH
_UNPACKED_SIZE = _BLOCK_K * PANEL_WIDTH * 2


class _Operands(NamedTuple):
    x: BFloats
    weights: PackedWeights
    scale_bias: Floats
    epilogue: Epilogue
    out: Floats


class _Block(NamedTuple):
    """One job for a thread: some rows by one panel of the output."""

    first_row: int
    rows: int
    panel: int


@routine
def _prepare_row(x: Floats, norm_weight: Floats, epsilon: float, rounded: BFloats, row: int) -> None:
    """Apply the RMSNorm, if there is one, and round the row to bfloat16."""
    width = x.shape[1]
    source, target = address(x) + row * width, address(rounded) + row * width
    if len(norm_weight) == 0:
        for i in range(0, width, LANES):
            store_bfloat16(target + i, load(source + i))
        return
    scale = inverse_rms(source, width, epsilon)
    for i in range(0, width, LANES):
        store_bfloat16(target + i, load(source + i) * scale * load(address(norm_weight) + i))


@routine
def _apply_epilogue(operands: _Operands, block: _Block, accumulator: Pointer) -> None:
    """Apply each channel's scale and bias, then the gate or the residual, and write the block to `out`."""
    epilogue = operands.epilogue
    scales = address(operands.scale_bias[0]) + block.panel * PANEL_WIDTH
    biases = address(operands.scale_bias[1]) + block.panel * PANEL_WIDTH
    panel_outputs = PANEL_WIDTH // 2 if epilogue.gated else PANEL_WIDTH
    first_output = block.panel * panel_outputs
    outputs = min(panel_outputs, operands.out.shape[1] - first_output)
    for row in range(block.rows):
        source = accumulator + row * PANEL_WIDTH
        target = address(operands.out[block.first_row + row]) + first_output
        for i in range(0, outputs, LANES):
            value = load(source + i) * load(scales + i) + load(biases + i)
            if epilogue.gated:
                j = panel_outputs + i
                value = activate(epilogue, value, load(source + j) * load(scales + j) + load(biases + j))
            elif epilogue.kind == ADD:
                value = value + load(target + i)
            elif epilogue.kind != IDENTITY:
                value = activate(epilogue, value, splat(1.0))
            store(target + i, value)


@routine
def _compute_block(operands: _Operands, block: _Block) -> None:
    inputs = operands.x.shape[1]
    total_k = inputs // 2
    elements_per_k = operands.weights.shape[1] // total_k
    x, panel = address(operands.x[block.first_row]), address(operands.weights[block.panel])
    accumulator = stack_array(_ACCUMULATOR_SIZE, np.float32)
    unpacked = stack_array(_UNPACKED_SIZE, np.uint16)
    for k in range(0, total_k, _BLOCK_K):
        block_k = min(_BLOCK_K, total_k - k)
        shape = block.rows, PANEL_WIDTH, block_k
        a, b = Matrix(x + 2 * k, inputs), panel + k * elements_per_k
        if block.rows <= TILE_ROWS:  # as in decode: the micro-kernel unpacks the weights in registers
            gemm(accumulator, a, b, shape, k > 0, b + _PREFETCH_DISTANCE * elements_per_k)
        else:  # as in prefill: unpack the weights once, for all strips
            unpack_panel(b, unpacked, block_k)
            gemm(accumulator, a, unpacked, shape, k > 0, b + block_k * elements_per_k)
    _apply_epilogue(operands, block, accumulator)


@routine
def _count_row_blocks(rows: int, threads: int) -> int:
    """With enough rows, a multiple of `threads`: threads that keep to their own rows share no cache lines."""
    multiple = threads if rows >= _MIN_ROWS_PER_THREAD * threads else 1
    return multiple * -(-rows // (_BLOCK_ROWS * multiple))


@routine
def _run_thread(operands: _Operands, jobs_taken: NDArray[np.int64], thread: int) -> None:
    """Work stealing: a thread drains its own queue of jobs, and then those of the next few threads.

    Jobs are ordered by block of rows and then by panel. Each queue is an equal range of them.
    """
    rows, panels, threads = len(operands.x), len(operands.weights), len(jobs_taken)
    row_blocks = _count_row_blocks(rows, threads)
    jobs = row_blocks * panels
    for visit in range(min(threads, _QUEUES_VISITED)):
        queue = (thread + visit) % threads
        first_job, stop_job = queue * jobs // threads, (queue + 1) * jobs // threads
        for _ in range(first_job, stop_job):
            job = first_job + fetch_add(address(jobs_taken[queue]), 1)
            if job >= stop_job:
                break
            row_block, panel = divmod(job, panels)
            first_row, stop_row = row_block * rows // row_blocks, (row_block + 1) * rows // row_blocks
            _compute_block(operands, _Block(first_row, stop_row - first_row, panel))


@kernel
def linear(
    x: Floats,
    norm_weight: Floats,
    epsilon: float,
    weights: PackedWeights,
    scale_bias: Floats,
    epilogue: Epilogue,
    out: Floats,
    threads: int,
) -> None:
    """out = epilogue(norm(x) @ weights * scale + bias). `norm_weight` is [inputs], or empty for no norm."""
    rounded = np.empty(x.shape, np.uint16)
    if len(x) < MIN_PARALLEL_ROWS:
        for row in range(len(x)):
            _prepare_row(x, norm_weight, epsilon, rounded, row)
    else:
        for row in prange(len(x)):
            _prepare_row(x, norm_weight, epsilon, rounded, as_int(row))

    jobs_taken = np.empty((threads, CACHE_LINE // 8), np.int64)  # a cache line for each queue's counter
    for queue in range(threads):  # `np.zeros` would be compiled to a parallel loop, and wake the threads
        jobs_taken[queue, 0] = 0
    for thread in prange(threads):
        _run_thread(_Operands(rounded, weights, scale_bias, epilogue, out), jobs_taken, as_int(thread))
