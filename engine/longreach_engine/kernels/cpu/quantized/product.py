"""The LLVM IR of one format's product: sums = activations @ panel.

    void product(sums, activations, activation stride in bytes, rows, blocks, panel)

    sums    [rows][PANEL_WIDTH]    float32

A group's products are summed exactly, in integers. Groups are then scaled and added in the order of the
inputs, by the same operations whatever the number of rows, so the result is batch-invariant.

Rows are cut into strips, and a strip's block into tiles whose sums fit in registers. For a few rows, as in
decode, the weights are unpacked in registers. For more, a run of blocks is first unpacked into the L1 cache.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from llvmlite import ir
from numba.core import cgutils

from longreach_engine.kernels.cpu import instructions as isa
from longreach_engine.kernels.cpu.gemm import PANEL_WIDTH
from longreach_engine.kernels.cpu.instructions import CACHE_LINE, I8, I32, Tile
from longreach_engine.kernels.cpu.quantized.instructions import InstructionSet, Step, broadcast, constant, fma
from longreach_engine.kernels.cpu.quantized.layout import (
    ACTIVATION_BYTES,
    BLOCK,
    FLOAT_SUMS_WORD,
    NEGATED_SUMS_WORD,
    SCALE_WORD,
    PanelFormat,
    sum_index,
)
from longreach_engine.kernels.cpu.quantized.reader import INDEX, Block, byte_offset

BYTE_POINTER = I8.as_pointer()
PRODUCT_TYPE = ir.FunctionType(ir.VoidType(), [BYTE_POINTER, BYTE_POINTER, INDEX, INDEX, INDEX, BYTE_POINTER])

_MIN_UNPACKED_STRIPS = 3
_PREFETCH_BYTES = 4 << 10  # how far ahead, for weights that are read only once
_SUM_ROW_BYTES = 4 * PANEL_WIDTH


@contextmanager
def loop(builder: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: int = 1) -> Iterator[ir.Value]:
    with cgutils.for_range_slice(builder, start, stop, INDEX(step)) as (index, _):
        yield index


def _minimum(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed("<", x, y), x, y)


@dataclass(frozen=True)
class _Tile:
    """Some rows by some channels of one block."""

    weights: Block
    activations: list[ir.Value]  # the block's address in each row
    vectors: int
    prefetches: list[ir.Value]  # addresses, which are spread over the steps

    def add_to(self, sums: ir.Value) -> None:
        builder, weights, format_ = self.weights.builder, self.weights, self.weights.format
        totals = None
        for position in range(0, BLOCK, format_.scale_group):
            products = (
                self._float_products(position) if format_.floating else self._integer_products(position)
            )
            scales = [weights.scale(position, vector) for vector in range(self.vectors)]
            totals = self._multiply_add(products, scales, totals)
        for position in range(0, BLOCK, format_.offset_group) if format_.offsets else ():
            word = FLOAT_SUMS_WORD + sum_index(format_.offset_group, position)
            offsets = [weights.offset(position, vector) for vector in range(self.vectors)]
            group_sums = [[each] * self.vectors for each in self._words(word, ir.FloatType())]
            totals = self._multiply_add(group_sums, offsets, totals)
        assert totals
        row_scales = self._words(SCALE_WORD, ir.FloatType())
        for row, values in enumerate(totals):
            row_scale = constant(weights.floats, 1) if format_.floating else next(row_scales)
            for vector, value in enumerate(values):
                target = byte_offset(builder, sums, row * PANEL_WIDTH + vector * weights.lanes, 4)
                isa.store(
                    builder, target, fma(builder, value, row_scale, isa.load(builder, target, weights.floats))
                )

    def _multiply_add(self, values: Tile, factors: list[ir.Value | None], totals: Tile | None) -> Tile:
        """Without scales, a block is a single group."""
        builder = self.weights.builder
        if totals is None:
            return [
                [builder.fmul(x, y) if y else x for x, y in zip(row, factors, strict=True)] for row in values
            ]
        return [
            [fma(builder, *operands) for operands in zip(row, factors, row_totals, strict=True)]
            for row, row_totals in zip(values, totals, strict=True)
        ]

    def _integer_products(self, position: int) -> Tile:
        builder, format_, instructions = self.weights.builder, self.weights.format, self.weights.instructions
        zero_point = format_.zero_point - instructions.shift_to_signed(format_.largest)
        negated_sums = self._words(NEGATED_SUMS_WORD + sum_index(format_.scale_group, position), I32)
        start = [[builder.mul(each, constant(each.type, zero_point))] * self.vectors for each in negated_sums]
        sums = instructions.add_products(builder, start, self._steps(position), format_.largest)
        return [[builder.sitofp(each, self.weights.floats) for each in row] for row in sums]

    def _float_products(self, position: int) -> Tile:
        sums = [[constant(self.weights.floats, 0)] * self.vectors for _ in self.activations]
        for xs, ws in self._steps(position):
            sums = isa.add_outer_product(self.weights.builder, sums, list(xs), ws)
        return sums

    def _steps(self, position: int) -> Iterator[Step]:
        format_ = self.weights.format
        first, count = position // format_.step_inputs, format_.scale_group // format_.step_inputs
        steps = BLOCK // format_.step_inputs
        for step in range(first, first + count):
            share = len(self.prefetches)
            for address in self.prefetches[step * share // steps : (step + 1) * share // steps]:
                isa.prefetch(self.weights.builder, address)
            yield self._words(step, I32), [self.weights.codes(step, vector) for vector in range(self.vectors)]

    def _words(self, index: int, word_type: ir.Type) -> Iterator[ir.Value]:
        """One word of each row's activations, in every lane."""
        builder = self.weights.builder
        for row in self.activations:
            word = isa.load(builder, byte_offset(builder, row, index, 4), word_type)
            yield broadcast(builder, word, self.weights.lanes)


class _Product:
    def __init__(self, function: ir.Function, format_: PanelFormat, instructions: InstructionSet) -> None:
        self._builder = builder = ir.IRBuilder(function.append_basic_block("entry"))
        self._sums, self._activations, self._stride, self._rows, self._blocks, panel = function.args
        self._stored = Block(builder, instructions, format_, panel, INDEX(0), INDEX(0))
        unpacked = format_.unpacked()
        self._run = instructions.unpacked_bytes // unpacked.block_bytes
        scratch = builder.alloca(I8, self._run * unpacked.record_bytes)
        scratch.align = CACHE_LINE
        self._unpacked = replace(self._stored, format=unpacked, panel=scratch)
        self._block_share = format_.record_bytes * BLOCK // format_.record_inputs  # in bytes, with its scales
        self._height, self._vectors = instructions.tile
        if format_.floating:
            self._vectors = max(1, self._vectors * instructions.lanes // isa.LANES)

    def emit(self) -> None:
        builder, height = self._builder, INDEX(self._height)
        with loop(builder, INDEX(0), builder.mul(self._rows, INDEX(_SUM_ROW_BYTES)), CACHE_LINE) as start:
            isa.store(builder, byte_offset(builder, self._sums, start), constant(isa.FLOATS, 0))
        strips = builder.udiv(self._rows, height)
        unpacks = builder.icmp_signed(">=", strips, INDEX(_MIN_UNPACKED_STRIPS))
        unpacked_rows = builder.select(unpacks, builder.mul(strips, height), INDEX(0))
        with loop(builder, INDEX(0), self._blocks, self._run) as first:
            stop = _minimum(builder, builder.add(first, INDEX(self._run)), self._blocks)
            with builder.if_then(unpacks):
                self._multiply_unpacked(first, stop, strips)
            with loop(builder, unpacked_rows, self._rows, self._height) as row:
                self._multiply_stored(first, stop, row)
        builder.ret_void()

    def _multiply_stored(self, first: ir.Value, stop: ir.Value, row: ir.Value) -> None:
        """A switch on the strip's height. The first strip prefetches weights; the rest name cached lines."""
        builder = self._builder
        distance = builder.select(builder.icmp_signed("==", row, INDEX(0)), INDEX(_PREFETCH_BYTES), INDEX(0))
        ahead = byte_offset(builder, self._stored.panel, distance)
        done = builder.append_basic_block("done")
        switch = builder.switch(_minimum(builder, builder.sub(self._rows, row), INDEX(self._height)), done)
        for height in range(1, self._height + 1):
            case = builder.append_basic_block(f"rows{height}")
            switch.add_case(INDEX(height), case)
            builder.position_at_end(case)
            with loop(builder, first, stop) as block:
                to_prefetch = byte_offset(builder, ahead, block, self._block_share)
                self._multiply_block(replace(self._stored, index=block), block, row, height, to_prefetch)
            builder.branch(done)
        builder.position_at_end(done)

    def _multiply_unpacked(self, first: ir.Value, stop: ir.Value, strips: ir.Value) -> None:
        """The strips share the prefetching of the next run of weights."""
        builder, lines = self._builder, -(-self._run * self._block_share // CACHE_LINE)
        with loop(builder, first, stop) as block:
            self._unpack(block, builder.sub(block, first))
        next_run = byte_offset(builder, self._stored.panel, stop, self._block_share)
        share = builder.add(builder.udiv(INDEX(lines - 1), strips), INDEX(1))
        with loop(builder, INDEX(0), strips) as strip:
            row, first_line = builder.mul(strip, INDEX(self._height)), builder.mul(strip, share)
            with loop(builder, first_line, builder.add(first_line, share)) as line:
                isa.prefetch(builder, byte_offset(builder, next_run, line, CACHE_LINE))
            with loop(builder, first, stop) as block:
                for below in range(self._height, 2 * self._height):
                    activations = self._activation_block(builder.add(row, INDEX(below)), block)
                    for start in range(0, ACTIVATION_BYTES, CACHE_LINE):
                        isa.prefetch(builder, byte_offset(builder, activations, start), level=1)
                weights = replace(self._unpacked, index=builder.sub(block, first))
                self._multiply_block(weights, block, row, self._height, None)

    def _unpack(self, block: ir.Value, place: ir.Value) -> None:
        builder = self._builder
        with loop(builder, INDEX(0), INDEX(PANEL_WIDTH), self._stored.lanes) as channel:
            source = replace(self._stored, index=block, first_channel=channel)
            target = replace(self._unpacked, index=place, first_channel=channel)
            for step in range(BLOCK // source.format.step_inputs):
                isa.store(builder, target.row_address(step, 0), source.codes(step, 0))
            for index, level in enumerate(target.format.levels):
                read = source.scale if index < len(target.format.scales) else source.offset
                for position in range(0, BLOCK, level.group):
                    isa.store(builder, target.level_address(index, position, 0), read(position, 0))

    def _multiply_block(
        self, weights: Block, block: ir.Value, row: ir.Value, height: int, to_prefetch: ir.Value | None
    ) -> None:
        builder = self._builder
        vectors = self._vectors if height > 1 else min(4, PANEL_WIDTH // weights.lanes)
        tiles = PANEL_WIDTH // (vectors * weights.lanes)
        activations = [self._activation_block(builder.add(row, INDEX(each)), block) for each in range(height)]
        sums = byte_offset(builder, self._sums, row, _SUM_ROW_BYTES)
        with loop(builder, INDEX(0), INDEX(tiles)) as tile:
            channel, prefetches = builder.mul(tile, INDEX(vectors * weights.lanes)), []
            if to_prefetch:
                start = byte_offset(builder, to_prefetch, tile, self._block_share // tiles)
                lines = range(0, self._block_share // tiles, CACHE_LINE)
                prefetches = [byte_offset(builder, start, line) for line in lines]
            own = _Tile(replace(weights, first_channel=channel), activations, vectors, prefetches)
            own.add_to(byte_offset(builder, sums, channel, 4))

    def _activation_block(self, row: ir.Value, block: ir.Value) -> ir.Value:
        start = byte_offset(self._builder, self._activations, self._builder.mul(row, self._stride))
        return byte_offset(self._builder, start, block, ACTIVATION_BYTES)


def product_module(format_: PanelFormat, instructions: InstructionSet, name: str) -> ir.Module:
    module = ir.Module()
    _Product(ir.Function(module, PRODUCT_TYPE, name), format_, instructions).emit()
    return module
