"""The one matrix product behind linear layers, attention scores and value mixing.

    out[row, column] (+)= sum over step of left[row, step] · right[step, column]

`out` is float32, and each element of `left` and `right` is a pair. `left` has bfloat16 values. The
type of `right`'s pointer says what it has: uint16 for bfloat16, int8, or uint32 for the 12 bits of
`packing.py`. A matrix is a pointer and the number of values from one row to the next. Every output is
summed in step order whatever the row count, so a row's result never depends on its neighbours.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from longreach_engine.kernels.cpu import instructions as isa
from longreach_engine.kernels.cpu.compiler import routine
from longreach_engine.kernels.cpu.instructions import ACCUMULATORS, LANES, LINE
from longreach_engine.kernels.cpu.packing import unpack
from longreach_engine.kernels.cpu.vectors import Pointer

Matrix: TypeAlias = tuple[Pointer, int]
Reader: TypeAlias = Callable[[ir.Value], ir.Value]

TILE_ROWS, PANEL = 6, 64
_INDEX = ir.IntType(64)


def _tile_widths(rows: int) -> list[int]:
    """The widths, in vectors, of the tiles whose totals fit in registers. Widest first."""
    return [width for width in (4, 2, 1) if rows * width <= ACCUMULATORS]


def _pair_bytes(pointer: ir.Value) -> int:
    return {8: 2, 16: 4, 32: 3}[pointer.type.pointee.width]


def _place(builder: ir.IRBuilder, matrix: list[ir.Value], step: ir.Value, offset: ir.Value) -> ir.Value:
    """`offset` bytes into a row of pairs."""
    row_bytes = builder.mul(builder.lshr(matrix[1], _INDEX(1)), _INDEX(_pair_bytes(matrix[0])))
    start = builder.bitcast(matrix[0], ir.IntType(8).as_pointer())
    return builder.gep(start, [builder.add(builder.mul(step, row_bytes), offset)])


@contextmanager
def _in_steps(
    builder: ir.IRBuilder, right: list[ir.Value], steps: ir.Value
) -> Iterator[list[tuple[ir.Value, Reader]]]:
    """A loop. Its body gets some steps, each with what reads its bfloat16 pairs from a column on."""
    size = _pair_bytes(right[0])
    unit = 4 if size == 3 else 1

    def read(row: int, column: ir.Value) -> ir.Value:
        place = _place(builder, right, first, builder.mul(column, _INDEX(2 if size == 2 else 4)))
        if size == 2:
            return isa.load_int8_pairs(builder, place)
        places = (builder.gep(place, [builder.mul(right[1], _INDEX(2 * at))]) for at in range(min(unit, 3)))
        stored = [isa.load(builder, each, isa.PAIRS) for each in places]
        return unpack(builder, stored, row) if size == 3 else stored[0]

    with cgutils.for_range_slice(builder, _INDEX(0), steps, _INDEX(unit)) as (first, _):
        yield [(builder.add(first, _INDEX(row)), partial(read, row)) for row in range(unit)]


def _emit_tile(builder: ir.IRBuilder, rows: int, width: int, column: ir.Value, operands: Any) -> None:
    """One tile: its totals stay in registers while the loop runs over all the steps."""
    out, left, right, ahead = (cgutils.unpack_tuple(builder, matrix) for matrix in operands[:4])
    steps, add = operands[-2:]

    def element(matrix: list[ir.Value], row: int, offset: ir.Value) -> ir.Value:
        start = builder.gep(matrix[0], [builder.mul(_INDEX(row), matrix[1])])
        return builder.gep(builder.bitcast(start, isa.I32.as_pointer()), [offset])

    offsets = [builder.add(column, _INDEX(vector * LANES)) for vector in range(width)]
    homes = [element(out, row, offset) for row in range(rows) for offset in offsets]
    totals = [cgutils.alloca_once_value(builder, isa.FLOATS(0.0)) for _ in homes]

    upcoming, turn, turns, size = [ahead[0], right[1]], ahead[1], ahead[2], _pair_bytes(ahead[0])
    lines = [
        builder.add(builder.mul(column, _INDEX(size)), _INDEX(at))
        for at in range(0, width * LANES * size, LINE)
    ]
    due = cgutils.alloca_once_value(builder, turn)
    with _in_steps(builder, right, steps) as some:
        for step, read in some:
            with builder.if_then(builder.icmp_signed("==", step, builder.load(due))):
                builder.store(builder.add(step, turns), due)
                for line in lines:
                    isa.prefetch(builder, _place(builder, upcoming, step, line))
            sums = isa.add_outer_product(
                builder,
                [[builder.load(total) for total in totals[row * width :][:width]] for row in range(rows)],
                [isa.splat(builder, builder.load(element(left, row, step))) for row in range(rows)],
                [read(offset) for offset in offsets],
            )
            for value, total in zip((value for row in sums for value in row), totals, strict=True):
                builder.store(value, total)

    # Adding `out` last keeps its loads, which may miss the cache, off the head of every chain.
    with builder.if_then(add):
        for home, total in zip(homes, totals, strict=True):
            builder.store(builder.fadd(builder.load(total), isa.load(builder, home, isa.FLOATS)), total)
    for home, total in zip(homes, totals, strict=True):
        isa.store(builder, home, builder.load(total))


def _emit_strip(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> None:
    """Up to TILE_ROWS rows across all columns, with code of its own for each row count."""
    row_count, columns = operands[4:6]
    done = builder.append_basic_block("done")
    switch = builder.switch(row_count, done)
    for rows in range(1, TILE_ROWS + 1):
        case = builder.append_basic_block(f"rows{rows}")
        switch.add_case(_INDEX(rows), case)
        builder.position_at_end(case)
        start = _INDEX(0)
        for width in _tile_widths(rows):
            span = _INDEX(width * LANES)
            stop = builder.sub(columns, builder.urem(columns, span))
            with cgutils.for_range_slice(builder, start, stop, span) as (column, _):
                _emit_tile(builder, rows, width, column, operands)
            start = stop
        builder.branch(done)
    builder.position_at_end(done)


def _type_strip(
    _: Any, out: Any, left: Any, right: Any, ahead: Any, rows: Any, columns: Any, steps: Any, add: Any
) -> Any:
    return types.void(out, left, right, ahead, rows, columns, steps, add), _emit_strip


def _emit_widening(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> None:
    right, out, steps = cgutils.unpack_tuple(builder, operands[0]), operands[1], operands[2]
    with _in_steps(builder, right, steps) as some:
        for (step, read), column in product(some, range(0, PANEL, LANES)):
            isa.store(
                builder, _place(builder, [out, right[1]], step, _INDEX(4 * column)), read(_INDEX(column))
            )


_multiply_strip = intrinsic(_type_strip)
# Copy some steps of a `right` that is PANEL columns wide, as bfloat16.
widen = intrinsic(lambda _, right, out, steps: (types.void(right, out, steps), _emit_widening))


@routine
def multiply(
    out: Matrix, left: Matrix, right: Matrix, size: tuple[int, int, int], add: bool, upcoming: Pointer
) -> None:
    """Multiply at `size` = (rows, columns, steps), where columns is a multiple of 16.

    Meanwhile a matrix of `right`'s shape is fetched from `upcoming`, so that memory works while the
    arithmetic runs. The strips take turns at its steps: asking twice for a line is slow.
    """
    rows, columns, steps = size
    strips = (rows + TILE_ROWS - 1) // TILE_ROWS
    # Strips are as equal as can be: a thin one has too few totals to hide the latency.
    least, taller = rows // strips, rows % strips
    for strip in range(strips):
        row, height = strip * least + min(strip, taller), least + (strip < taller)
        ahead = upcoming, strip, strips
        strip_out, strip_left = (out[0] + row * out[1], out[1]), (left[0] + row * left[1], left[1])
        _multiply_strip(strip_out, strip_left, right, ahead, height, columns, steps, add)
