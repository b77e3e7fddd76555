"""The GEMM behind linear layers and both halves of attention: C (+)= A @ B.

    C  [m][n]       float32
    A  [m][k][2]    bfloat16; its rows may have a longer stride
    B  [k][n][2]    bfloat16, or the 12 bits of `packing.py`

The reduction dimension is stored in pairs (the VNNI layout), and `k` counts those pairs. The element
type of B's pointer gives its format: uint16 for bfloat16, or uint32 for 12 bits.

`gemm` cuts C into strips of up to TILE_ROWS rows, and each strip into tiles. The micro-kernel keeps one
tile's accumulators in registers while it loops over k. Every output is summed in the order of k whatever
m is, so the result is batch-invariant.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from longreach_engine.kernels.cpu import instructions as isa
from longreach_engine.kernels.cpu.compiler import AVX512_BF16, routine
from longreach_engine.kernels.cpu.instructions import CACHE_LINE, LANES, MAX_ACCUMULATORS
from longreach_engine.kernels.cpu.packing import GROUP_ROWS, STORED_ROWS, unpack_row
from longreach_engine.kernels.cpu.vectors import Pointer, as_int

TILE_ROWS = min(6, MAX_ACCUMULATORS)
PANEL_WIDTH = 4 * LANES  # the columns of the widest tile
MAX_K = 256  # the pairs of the largest head

_WIDENED_STRIDE = 2 * MAX_K + LANES  # no power of two, whose rows would share sets of the L1 cache
_INDEX = ir.IntType(64)


class Matrix(NamedTuple):
    data: Pointer
    stride: int  # values from one row to the next, counting a pair as two


# The code from here to `gemm` runs at compile time, and emits LLVM IR.


class _Format(NamedTuple):
    """A way to store B."""

    pair_bytes: int
    group_rows: int  # rows that are stored together, and so the k loop's unroll factor


_BFLOAT16, _PACKED = _Format(4, 1), _Format(3, GROUP_ROWS)
_FORMAT_BY_ELEMENT_BITS = {16: _BFLOAT16, 32: _PACKED}


@dataclass(frozen=True)
class _IRMatrix:
    """A `Matrix` as IR values."""

    builder: ir.IRBuilder
    data: ir.Value
    stride: ir.Value

    @staticmethod
    def of(builder: ir.IRBuilder, matrix: ir.Value) -> "_IRMatrix":
        return _IRMatrix(builder, *cgutils.unpack_tuple(builder, matrix))

    @property
    def format(self) -> _Format:
        return _FORMAT_BY_ELEMENT_BITS[self.data.type.pointee.width]

    def word_address(self, row: int, column: ir.Value) -> ir.Value:
        """In A or C, whose elements take 32 bits."""
        builder = self.builder
        row_start = builder.gep(self.data, [builder.mul(_INDEX(row), self.stride)])
        return builder.gep(builder.bitcast(row_start, isa.I32.as_pointer()), [column])

    def byte_address(self, k: ir.Value, offset: ir.Value) -> ir.Value:
        """In B, `offset` bytes into row `k`."""
        builder = self.builder
        row_bytes = builder.mul(builder.lshr(self.stride, _INDEX(1)), _INDEX(self.format.pair_bytes))
        start = builder.bitcast(self.data, isa.I8.as_pointer())
        return builder.gep(start, [builder.add(builder.mul(k, row_bytes), offset)])

    def load_pairs(self, group: ir.Value, row: int, column: ir.Value) -> ir.Value:
        """One vector of B's row `group + row`, as bfloat16 pairs."""
        builder = self.builder
        first = self.byte_address(group, builder.mul(column, _INDEX(4)))
        if self.format == _BFLOAT16:
            return isa.load(builder, first, isa.PAIRS)
        offsets = (builder.mul(self.stride, _INDEX(2 * index)) for index in range(STORED_ROWS))
        stored = [isa.load(builder, builder.gep(first, [offset]), isa.PAIRS) for offset in offsets]
        return unpack_row(builder, stored, row)


class _Prefetch(NamedTuple):
    """A strip's share of prefetching the next B: rows `first`, `first + step`, and so on."""

    next_b: Pointer
    first: int
    step: int


@dataclass(frozen=True)
class _Strip:
    """The arguments of `_gemm_strip`, as IR values."""

    c: _IRMatrix
    a: _IRMatrix
    b: _IRMatrix
    n: ir.Value
    k: ir.Value
    accumulate: ir.Value
    prefetch: _Prefetch
    widened: ir.Value  # room for A in float32, for a CPU that cannot multiply bfloat16
    unpacked: _IRMatrix | None = None  # where a copy of B goes, in bfloat16

    @staticmethod
    def of(builder: ir.IRBuilder, arguments: Any) -> "tuple[ir.Value, _Strip]":
        """Its height, and the rest."""
        c, a, b = (_IRMatrix.of(builder, matrix) for matrix in arguments[:3])
        shape, accumulate, prefetch = arguments[3:6]
        m, n, k = cgutils.unpack_tuple(builder, shape)
        widened = cgutils.alloca_once(builder, ir.FloatType(), TILE_ROWS * _WIDENED_STRIDE)
        widened.align = CACHE_LINE
        return m, _Strip(
            c, a, b, n, k, accumulate, _Prefetch(*cgutils.unpack_tuple(builder, prefetch)), widened
        )

    def widened_address(self, builder: ir.IRBuilder, row: int, k: ir.Value) -> ir.Value:
        return builder.gep(self.widened, [builder.add(builder.add(k, k), _INDEX(row * _WIDENED_STRIDE))])


@contextmanager
def _loop(builder: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: int) -> Iterator[ir.Value]:
    with cgutils.for_range_slice(builder, start, stop, _INDEX(step)) as (index, _):
        yield index


def _emit_prefetch(
    builder: ir.IRBuilder, strip: _Strip, k: ir.Value, due: ir.Value, column: ir.Value, vectors: int
) -> None:
    """If `k` is the row that `due` holds, prefetch a tile's columns of that row of the next B."""
    next_b = _IRMatrix(builder, strip.prefetch.next_b, strip.b.stride)
    pair_bytes = next_b.format.pair_bytes
    with builder.if_then(builder.icmp_signed("==", k, builder.load(due))):
        builder.store(builder.add(k, strip.prefetch.step), due)
        first_byte = builder.mul(column, _INDEX(pair_bytes))
        for line in range(0, vectors * LANES * pair_bytes, CACHE_LINE):
            isa.prefetch(builder, next_b.byte_address(k, builder.add(first_byte, _INDEX(line))))


def _emit_widening(builder: ir.IRBuilder, strip: _Strip, rows: int) -> None:
    """Copy the strip's A to float32, once for all its tiles."""
    with _loop(builder, _INDEX(0), strip.k, LANES // 2) as k:
        for row in range(rows):
            values = isa.load_bfloat16(builder, strip.a.word_address(row, k))
            isa.store(builder, strip.widened_address(builder, row, k), values)


def _emit_update(
    builder: ir.IRBuilder, strip: _Strip, accumulators: isa.Tile, k: ir.Value, b: list[ir.Value]
) -> None:
    """Add the outer product of column `k` of A and a row of B to the accumulators."""
    tile, rows = (
        [[builder.load(accumulator) for accumulator in row] for row in accumulators],
        range(len(accumulators)),
    )
    if AVX512_BF16:
        a = [isa.splat(builder, builder.load(strip.a.word_address(row, k))) for row in rows]
        tile = isa.add_outer_product(builder, tile, a, b)
    else:
        tile = isa.add_widened_outer_product(
            builder, tile, [strip.widened_address(builder, row, k) for row in rows], b
        )
    for row, values in zip(accumulators, tile, strict=True):
        for accumulator, value in zip(row, values, strict=True):
            builder.store(value, accumulator)


def _emit_store(
    builder: ir.IRBuilder, strip: _Strip, accumulators: isa.Tile, columns: list[ir.Value]
) -> None:
    """Write a tile to C. C is added last, so that a cache miss on it does not stall the k loop."""
    outputs = [
        (accumulator, strip.c.word_address(index, column))
        for index, row in enumerate(accumulators)
        for accumulator, column in zip(row, columns, strict=True)
    ]
    with builder.if_then(strip.accumulate):
        for accumulator, target in outputs:
            builder.store(builder.fadd(builder.load(accumulator), isa.load(builder, target)), accumulator)
    for accumulator, target in outputs:
        isa.store(builder, target, builder.load(accumulator))


def _emit_micro_kernel(
    builder: ir.IRBuilder, strip: _Strip, rows: int, vectors: int, first_column: ir.Value
) -> None:
    """One tile of `rows` by `vectors` accumulators. They are stack slots, which LLVM turns into registers."""
    columns = [builder.add(first_column, _INDEX(vector * LANES)) for vector in range(vectors)]
    zero = isa.FLOATS(0.0)
    accumulators = [[cgutils.alloca_once_value(builder, zero) for _ in columns] for _ in range(rows)]
    prefetch_due = cgutils.alloca_once_value(builder, strip.prefetch.first)
    unroll = strip.b.format.group_rows
    with _loop(builder, _INDEX(0), strip.k, unroll) as group:
        for row_in_group in range(unroll):
            k = builder.add(group, _INDEX(row_in_group))
            _emit_prefetch(builder, strip, k, prefetch_due, first_column, vectors)
            b = [strip.b.load_pairs(group, row_in_group, column) for column in columns]
            if strip.unpacked:
                for column, pairs in zip(columns, b, strict=True):
                    offset = builder.mul(column, _INDEX(_BFLOAT16.pair_bytes))
                    isa.store(builder, strip.unpacked.byte_address(k, offset), pairs)
            _emit_update(builder, strip, accumulators, k, b)
    _emit_store(builder, strip, accumulators, columns)


def _emit_tiles(builder: ir.IRBuilder, strip: _Strip, rows: int) -> None:
    """Cover a strip with the widest tiles that fit in registers, and the remainder with narrower ones."""
    if not AVX512_BF16:
        _emit_widening(builder, strip, rows)
    start = _INDEX(0)
    for vectors in (4, 2, 1):
        if rows * vectors <= MAX_ACCUMULATORS:
            width = vectors * LANES
            stop = builder.sub(strip.n, builder.urem(strip.n, _INDEX(width)))
            with _loop(builder, start, stop, width) as column:
                _emit_micro_kernel(builder, strip, rows, vectors, column)
            start = stop


def _emit_strip(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
    """A switch on the strip's height, with micro-kernels specialized for each."""
    m, strip = _Strip.of(builder, arguments)
    done = builder.append_basic_block("done")
    switch = builder.switch(m, done)
    for rows in range(1, TILE_ROWS + 1):
        case = builder.append_basic_block(f"rows{rows}")
        switch.add_case(_INDEX(rows), case)
        builder.position_at_end(case)
        _emit_tiles(builder, strip, rows)
        builder.branch(done)
    builder.position_at_end(done)


def _emit_unpacking_strip(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
    """A strip of the full height."""
    _, strip = _Strip.of(builder, arguments)
    _emit_tiles(builder, replace(strip, unpacked=_IRMatrix(builder, arguments[6], strip.b.stride)), TILE_ROWS)


def _type_strip(_: Any, c: Any, a: Any, b: Any, shape: Any, accumulate: Any, prefetch: Any) -> Any:
    return types.void(c, a, b, shape, accumulate, prefetch), _emit_strip


def _type_unpacking_strip(
    _: Any, c: Any, a: Any, b: Any, shape: Any, accumulate: Any, prefetch: Any, unpacked: Any
) -> Any:
    return types.void(c, a, b, shape, accumulate, prefetch, unpacked), _emit_unpacking_strip


_gemm_strip, _unpacking_strip = intrinsic(_type_strip), intrinsic(_type_unpacking_strip)


@routine
def gemm(
    c: Pointer,
    a: Matrix,
    b: Pointer,
    shape: tuple[int, int, int],
    accumulate: bool,
    next_b: Pointer,
    earlier_strips: int = 0,
) -> None:
    """C = A @ B, or C += A @ B if `accumulate` is set.

    `shape` is (m, n, k). n is a multiple of LANES, and k of GROUP_ROWS if B has 12 bits. k is at most
    MAX_K, and A's rows can be read up to a whole vector. `shape` is a plain tuple so that Numba specializes
    on a constant n, which more than halves the code to compile.

    Meanwhile it prefetches a matrix of B's shape from `next_b`, to overlap memory with arithmetic.
    The strips share that work row by row, with any `earlier_strips` of the caller's, because prefetching a
    cache line twice is slow.
    """
    m, n, k = shape
    strips = (m + TILE_ROWS - 1) // TILE_ROWS
    # Heights are as equal as possible: a short strip has too few accumulators to hide the FMA latency.
    height, taller_strips = m // strips, m % strips
    for strip in range(strips):
        row = strip * height + min(strip, taller_strips)
        strip_c = Matrix(c + row * n, n)
        strip_a = Matrix(a.data + row * a.stride, a.stride)
        strip_shape = height + (strip < taller_strips), as_int(n), k
        prefetch = _Prefetch(next_b, earlier_strips + strip, earlier_strips + strips)
        _gemm_strip(strip_c, strip_a, Matrix(b, 2 * n), strip_shape, accumulate, prefetch)


@routine
def gemm_unpacking(
    c: Pointer,
    a: Matrix,
    b: Pointer,
    shape: tuple[int, int, int],
    accumulate: bool,
    next_b: Pointer,
    unpacked: Pointer,
) -> None:
    """`gemm` for a B in 12 bits and PANEL_WIDTH columns wide, with m over TILE_ROWS.

    The first strip leaves B in `unpacked` as bfloat16 for the others, so its arithmetic hides those moves.
    """
    m, k = shape[0], shape[2]
    prefetch = _Prefetch(next_b, as_int(0), (m + TILE_ROWS - 1) // TILE_ROWS)
    first_shape = as_int(TILE_ROWS), as_int(PANEL_WIDTH), k
    packed = Matrix(b, as_int(2 * PANEL_WIDTH))
    _unpacking_strip(Matrix(c, as_int(PANEL_WIDTH)), a, packed, first_shape, accumulate, prefetch, unpacked)
    rest_c, rest_a = c + TILE_ROWS * PANEL_WIDTH, Matrix(a.data + TILE_ROWS * a.stride, a.stride)
    gemm(rest_c, rest_a, unpacked, (m - TILE_ROWS, PANEL_WIDTH, k), accumulate, next_b, as_int(1))
