"""The linear kernel: an optional RMSNorm, a GEMM, and an epilogue that adds a residual or applies a gate.

    x           [rows][inputs]                            float32
    weights     [panel][input pair][PANEL_WIDTH][2]       12 bits, or as in `quantized/layout.py`
    scale_bias  [panel][scale, bias][PANEL_WIDTH]         float32
    out         [rows][outputs]                           float32

A *panel* is PANEL_WIDTH output channels, stored so that a thread reads its panels as one forward stream.
The last panel is padded with zeros. In a gated layer, a panel holds 32 gate channels and then the matching
32 up channels. `inputs` and `outputs` are multiples of 16.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload
from numpy.typing import NDArray

from longreach_engine.kernels.cpu.compiler import kernel, routine
from longreach_engine.kernels.cpu.epilogue import ADD, IDENTITY, Epilogue, activate
from longreach_engine.kernels.cpu.gemm import PANEL_WIDTH, TILE_ROWS, Matrix, gemm, gemm_unpacking
from longreach_engine.kernels.cpu.instructions import LANES
from longreach_engine.kernels.cpu.memory import BFloats, Floats
from longreach_engine.kernels.cpu.norm import inverse_rms
from longreach_engine.kernels.cpu.parallel import for_each_row, parallel_for
from longreach_engine.kernels.cpu.quantized.layout import BLOCK
from longreach_engine.kernels.cpu.quantized.rows import call_product, store_input
from longreach_engine.kernels.cpu.vectors import (
    Pointer,
    Vector,
    address,
    as_int,
    load,
    prefetch,
    splat,
    stack_array,
    store,
)
from longreach_engine.kernels.cpu.work_queues import NO_JOB, QUEUE_STRIDE, Queues, reset_queues, take_job

type PackedWeights = NDArray[np.uint32 | np.uint8]  # [panels, ...]: 12-bit weights, or quantized bytes

BLOCK_ROWS = 32 * TILE_ROWS
_BLOCK_INPUTS = 1 << 18  # 512 KiB of a block's rows stay in the L2 cache; long rows come half as many
_BLOCK_K = 96  # 24 KiB of bfloat16 weights, which stay in the L1 cache for all of a block's rows
_MIN_ROWS_PER_THREAD = 4 * TILE_ROWS  # with fewer, the threads divide the panels and not the rows
_PREFETCH_DISTANCE = 48  # in input pairs, for weights that are read only once

ACCUMULATOR_SIZE = BLOCK_ROWS * PANEL_WIDTH
_UNPACKED_SIZE = _BLOCK_K * PANEL_WIDTH * 2


class Panels(NamedTuple):
    weights: PackedWeights
    scale_bias: Floats
    inputs: int  # quantized weights pad them to whole blocks
    product: int = 0  # of quantized weights: the address of their format's function
    int8_inputs: bool = False  # or else bfloat16, which takes the same room


class _Operands(NamedTuple):
    x: BFloats
    panels: Panels
    epilogue: Epilogue
    out: Floats


class _Block(NamedTuple):
    """One job for a thread: some rows by one panel of the output."""

    first_row: int
    rows: int
    panel: int


@routine
def prepare_row(
    x: Floats, norm_weight: Floats, epsilon: float, as_int8: bool, rounded: BFloats, row: int
) -> None:
    """Apply the RMSNorm, if there is one, and round the row. A wider `rounded` is padded with zeros."""
    width, normalizes = x.shape[1], len(norm_weight) > 0
    source, target = address(x) + row * width, address(rounded[row])
    scale = inverse_rms(source, width, epsilon) if normalizes else 1.0
    block = stack_array(BLOCK, np.float32)
    for i in range(0, rounded.shape[1], LANES):
        value = load(source + i) if i < width else splat(0.0)
        if normalizes and i < width:
            value = value * scale * load(address(norm_weight) + i)
        store_input(value, i, target, block, as_int8)


@routine
def _multiply_12_bits(accumulator: Pointer, x: Matrix, rows: int, panels: Panels, index: int) -> None:
    panel, total_k = panels.weights[index], panels.inputs // 2
    elements_per_k = len(panel) // total_k
    unpacked = stack_array(_UNPACKED_SIZE, np.uint16)
    for k in range(0, total_k, _BLOCK_K):
        block_k = min(_BLOCK_K, total_k - k)
        shape = rows, PANEL_WIDTH, block_k
        a, b = Matrix(x.data + 2 * k, x.stride), address(panel) + k * elements_per_k
        if rows <= TILE_ROWS:  # as in decode: the micro-kernel unpacks the weights in registers
            gemm(accumulator, a, b, shape, k > 0, b + _PREFETCH_DISTANCE * elements_per_k)
        else:  # as in prefill: unpack the weights once, for all strips
            gemm_unpacking(accumulator, a, b, shape, k > 0, b + _BLOCK_K * elements_per_k, unpacked)


@routine
def _multiply_quantized(accumulator: Pointer, x: Matrix, rows: int, panels: Panels, index: int) -> None:
    panel = address(panels.weights[index])
    call_product(panels.product, accumulator, x.data, 2 * x.stride, rows, panels.inputs // BLOCK, panel)


def multiply_panel(accumulator: Pointer, x: Matrix, rows: int, panels: Panels, index: int) -> None:
    """accumulator = x @ a panel, for at most BLOCK_ROWS rows. It prefetches on into the next panel."""
    raise NotImplementedError("Only kernels can call this.")


def _choose_product(accumulator: Any, x: Any, rows: Any, panels: Any, index: Any) -> Any:
    """At compile time, so that a model's kernels hold only the code that it needs."""
    multiply = _multiply_quantized if panels[0].dtype == types.uint8 else _multiply_12_bits
    return lambda accumulator, x, rows, panels, index: multiply(accumulator, x, rows, panels, index)


overload(multiply_panel, strict=False, inline="always")(_choose_product)


@routine
def panel_outputs(epilogue: Epilogue) -> int:
    return PANEL_WIDTH // 2 if epilogue.gated else PANEL_WIDTH


@routine
def _scale_and_bias(sums: Pointer, scales: Pointer) -> Vector:
    return load(sums) * load(scales) + load(scales + PANEL_WIDTH)


@routine
def output_vector(epilogue: Epilogue, sums: Pointer, scales: Pointer) -> Vector:
    """Apply the scale, the bias and any activation. Both pointers are at the same channel of their panel."""
    value = _scale_and_bias(sums, scales)
    if epilogue.kind in (IDENTITY, ADD):
        return value
    half = PANEL_WIDTH // 2
    return activate(
        epilogue, value, _scale_and_bias(sums + half, scales + half) if epilogue.gated else splat(1.0)
    )


@routine
def _compute_block(operands: _Operands, block: _Block) -> None:
    x, panels, epilogue, out = operands
    accumulator = stack_array(ACCUMULATOR_SIZE, np.float32)
    multiply_panel(
        accumulator, Matrix(address(x[block.first_row]), x.shape[1]), block.rows, panels, block.panel
    )
    scales, first_output = address(panels.scale_bias[block.panel]), block.panel * panel_outputs(epilogue)
    outputs = min(panel_outputs(epilogue), out.shape[1] - first_output)
    for row in range(block.rows):
        source, target = accumulator + row * PANEL_WIDTH, address(out[block.first_row + row]) + first_output
        for i in range(0, outputs, LANES):
            value = output_vector(epilogue, source + i, scales + i)
            store(target + i, value + load(target + i) if epilogue.kind == ADD else value)
            prefetch(target + (outputs + i))  # the next panel's, since a store that misses is slow


@routine
def _count_row_blocks(rows: int, inputs: int, threads: int) -> int:
    """With enough rows, a multiple of `threads`: threads that keep to their own rows share no cache lines."""
    multiple = threads if rows >= _MIN_ROWS_PER_THREAD * threads else 1
    block_rows = min(max(_BLOCK_INPUTS // inputs, BLOCK_ROWS // 2), BLOCK_ROWS)
    return multiple * -(-rows // (block_rows * multiple))


@routine
def _run_thread(operands: _Operands, queues: Queues, thread: int) -> None:
    """Jobs are ordered by block of rows and then by panel."""
    (rows, inputs), panels = operands.x.shape, len(operands.panels.weights)
    row_blocks, drained = _count_row_blocks(rows, inputs, len(queues)), as_int(0)
    while True:
        job, drained = take_job(queues, row_blocks * panels, thread, drained)
        if job == NO_JOB:
            return
        row_block, panel = divmod(job, panels)
        first_row, stop_row = row_block * rows // row_blocks, (row_block + 1) * rows // row_blocks
        _compute_block(operands, _Block(first_row, stop_row - first_row, panel))


@kernel
def linear(
    x: Floats,
    norm_weight: Floats,
    epsilon: float,
    panels: Panels,
    epilogue: Epilogue,
    out: Floats,
    threads: int,
) -> None:
    """out = epilogue(norm(x) @ weights * scale + bias). `norm_weight` is [inputs], or empty for no norm."""
    rounded = np.empty((len(x), panels.inputs), np.uint16)
    for_each_row(len(x), prepare_row, (x, norm_weight, epsilon, panels.int8_inputs, rounded))

    queues = np.empty((threads, QUEUE_STRIDE), np.int64)
    reset_queues(queues)
    parallel_for(threads, _run_thread, (_Operands(rounded, panels, epilogue, out), queues))
