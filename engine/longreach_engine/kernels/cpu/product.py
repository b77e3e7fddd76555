"""The one matrix product behind linear layers, attention scores and value mixing.

    out[row, column] (+)= sum over step of left[row, step] · right[step, column]

`out` is float32. Each element of `left` and `right` is a pair of bfloat16 values; `right` may
have int8 values instead. A matrix is a pointer and the distance between its rows, in the pointer's
own units. Every output is summed in step order whatever the row count, so a row's result never
depends on its neighbours.
"""

from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from longreach_engine.kernels.cpu import instructions as isa
from longreach_engine.kernels.cpu.compiler import routine
from longreach_engine.kernels.cpu.instructions import ACCUMULATORS, LANES
from longreach_engine.kernels.cpu.vectors import Pointer

Matrix: TypeAlias = tuple[Pointer, int]

TILE_ROWS = 6
_INDEX = ir.IntType(64)


def _tile_widths(rows: int) -> list[int]:
    """The widths, in vectors, of the tiles whose totals fit in registers. Widest first."""
    return [width for width in (4, 2, 1) if rows * width <= ACCUMULATORS]


def _emit_tile(builder: ir.IRBuilder, rows: int, width: int, column: ir.Value, operands: Any) -> None:
    """One tile: its totals stay in registers while the loop runs over all the steps."""
    out, left, right, ahead = (cgutils.unpack_tuple(builder, matrix) for matrix in operands[:4])
    (steps, add), narrow = operands[-2:], right[0].type.pointee == ir.IntType(8)

    def element(matrix: list[ir.Value], row: ir.Value, offset: ir.Value) -> ir.Value:
        start = builder.gep(matrix[0], [builder.mul(row, matrix[1])])
        pair = isa.I16 if start.type.pointee == ir.IntType(8) else isa.I32
        return builder.gep(builder.bitcast(start, pair.as_pointer()), [offset])

    def load_right(place: ir.Value) -> ir.Value:
        return isa.load_int8_pairs(builder, place) if narrow else isa.load(builder, place, isa.PAIRS)

    offsets = [builder.add(column, _INDEX(vector * LANES)) for vector in range(width)]
    homes = [element(out, _INDEX(row), offset) for row in range(rows) for offset in offsets]
    totals = [cgutils.alloca_once_value(builder, isa.FLOATS(0.0)) for _ in homes]

    upcoming, turn, turns = [ahead[0], right[1]], ahead[1], ahead[2]
    due = cgutils.alloca_once_value(builder, turn)
    with cgutils.for_range(builder, steps) as loop:
        with builder.if_then(builder.icmp_signed("==", loop.index, builder.load(due))):
            builder.store(builder.add(loop.index, turns), due)
            for offset in offsets[:: 1 + narrow]:
                isa.prefetch(builder, element(upcoming, loop.index, offset))
        sums = isa.add_outer_product(
            builder,
            [[builder.load(total) for total in totals[row * width :][:width]] for row in range(rows)],
            [isa.splat(builder, builder.load(element(left, _INDEX(row), loop.index))) for row in range(rows)],
            [load_right(element(right, loop.index, offset)) for offset in offsets],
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


_multiply_strip = intrinsic(_type_strip)


@routine
def multiply(
    out: Matrix, left: Matrix, right: Matrix, size: tuple[int, int, int], add: bool, upcoming: Pointer
) -> None:
    """Multiply at `size` = (rows, columns, steps), where columns is a multiple of 16.

    Meanwhile a matrix like `right` is fetched from `upcoming`, so that memory works while the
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
