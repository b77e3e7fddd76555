"""LLVM IR that decodes a block of a panel into vectors, one lane for each output channel."""

from dataclasses import dataclass
from functools import reduce

import torch
from llvmlite import ir

from longreach_engine.kernels.cpu import instructions as isa
from longreach_engine.kernels.cpu.gemm import PANEL_WIDTH
from longreach_engine.kernels.cpu.instructions import I8, I16, I32
from longreach_engine.kernels.cpu.quantized.instructions import InstructionSet, constant
from longreach_engine.kernels.cpu.quantized.layout import BLOCK, PLANES, ROW_BYTES, PanelFormat

INDEX = ir.IntType(64)
FP8_UNIT = 256  # what a decoded FP8 code is to be multiplied by


def byte_offset(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value | int, size: int = 1) -> ir.Value:
    offset = INDEX(index * size) if isinstance(index, int) else builder.mul(index, INDEX(size))
    return builder.gep(pointer, [offset])


@dataclass(frozen=True)
class Block:
    """Some channels of one block. A `vector` counts from the first of them, and a `position` is an input."""

    builder: ir.IRBuilder
    instructions: InstructionSet
    format: PanelFormat
    panel: ir.Value
    index: ir.Value
    first_channel: ir.Value

    @property
    def lanes(self) -> int:
        return isa.LANES if self.format.floating else self.instructions.lanes

    @property
    def words(self) -> ir.VectorType:
        return ir.VectorType(I32, self.lanes)

    @property
    def floats(self) -> ir.VectorType:
        return ir.VectorType(ir.FloatType(), self.lanes)

    def codes(self, step: int, vector: int) -> ir.Value:
        """Four unsigned bytes in each lane, or a pair of bfloat16 values."""
        builder, format_ = self.builder, self.format
        if format_.bits == 8 and format_.floating:
            return self._fp8_pairs(step, vector)
        if format_.bits >= 8:
            return isa.load(builder, self.row_address(step, vector), self.words)
        parts, first_row, low_bits = [], 0, 0
        for bits in PLANES[format_.bits]:
            row, place = divmod(step, 8 // bits)
            stored = isa.load(builder, self.row_address(first_row + row, vector), self.words)
            if distance := place * bits - low_bits:
                shift = builder.lshr if distance > 0 else builder.shl
                stored = shift(stored, constant(self.words, abs(distance)))
            parts.append(builder.and_(stored, constant(self.words, (2**bits - 1 << low_bits) * 0x01010101)))
            first_row, low_bits = first_row + BLOCK * bits // 32, low_bits + bits
        codes = reduce(builder.or_, parts)
        return self.instructions.look_up(builder, format_.lookup, codes) if format_.lookup else codes

    def scale(self, position: int, vector: int) -> ir.Value | None:
        return self._product(range(len(self.format.scales)), position, vector)

    def offset(self, position: int, vector: int) -> ir.Value | None:
        return self._product(range(len(self.format.scales), len(self.format.levels)), position, vector)

    def row_address(self, row: int, vector: int, row_bytes: int = ROW_BYTES) -> ir.Value:
        builder, channel_bytes = self.builder, row_bytes // PANEL_WIDTH
        record, place = self._record()
        block = byte_offset(builder, record, place, self.format.block_bytes)
        within = self.format.level_starts[-1] + row * row_bytes + vector * self.lanes * channel_bytes
        return byte_offset(builder, byte_offset(builder, block, self.first_channel, channel_bytes), within)

    def level_address(self, index: int, position: int, vector: int) -> ir.Value:
        builder, level = self.builder, self.format.levels[index]
        record, place = self._record()
        size = level.dtype.itemsize
        first_group = builder.udiv(builder.mul(place, INDEX(BLOCK)), INDEX(level.group))
        channel = builder.add(builder.mul(first_group, INDEX(PANEL_WIDTH)), self.first_channel)
        within = (position // level.group * PANEL_WIDTH + vector * self.lanes) * size
        return byte_offset(
            builder, byte_offset(builder, record, channel, size), self.format.level_starts[index] + within
        )

    def _record(self) -> tuple[ir.Value, ir.Value]:
        """Its address, and this block's place in it."""
        builder, blocks = self.builder, INDEX(self.format.record_inputs // BLOCK)
        record = byte_offset(builder, self.panel, builder.udiv(self.index, blocks), self.format.record_bytes)
        return record, builder.urem(self.index, blocks)

    def _product(self, levels: range, position: int, vector: int) -> ir.Value | None:
        factors = [
            self._load_floats(self.level_address(index, position, vector), self.format.levels[index].dtype)
            for index in levels
        ]
        return reduce(self.builder.fmul, factors) if factors else None

    def _load_floats(self, address: ir.Value, dtype: torch.dtype) -> ir.Value:
        builder = self.builder
        if dtype == torch.float8_e4m3fn:
            return builder.fmul(self._load_fp8(address), constant(self.floats, FP8_UNIT))
        stored = isa.load(builder, address, ir.VectorType(ir.IntType(8 * dtype.itemsize), self.lanes))
        if dtype == torch.float32:
            return builder.bitcast(stored, self.floats)
        if dtype == torch.float16:
            return self._from_half(stored)
        widened = (builder.sext if dtype == torch.int8 else builder.zext)(stored, self.words)
        if dtype == torch.bfloat16:
            return builder.bitcast(builder.shl(widened, constant(self.words, 16)), self.floats)
        return builder.sitofp(widened, self.floats)

    def _from_half(self, bits: ir.Value) -> ir.Value:
        builder = self.builder
        if self.instructions.dot != "portable":
            return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), self.lanes)), self.floats)
        # The CPU may have no such conversion. In a float32's fields, the value is 2**112 times too small.
        fields = builder.shl(builder.sext(bits, self.words), constant(self.words, 13))
        small = builder.bitcast(builder.and_(fields, constant(self.words, 0x8FFFFFFF)), self.floats)
        return builder.fmul(small, constant(self.floats, 2.0**112))

    def _load_fp8(self, address: ir.Value) -> ir.Value:
        """Divided by FP8_UNIT, which is what its bits mean in a float16's fields, denormals included."""
        builder, halves = self.builder, ir.VectorType(I16, self.lanes)
        extended = builder.sext(isa.load(builder, address, ir.VectorType(I8, self.lanes)), halves)
        return self._from_half(
            builder.and_(builder.shl(extended, constant(halves, 7)), constant(halves, 0xBFFF))
        )

    def _fp8_pairs(self, step: int, vector: int) -> ir.Value:
        builder, address = self.builder, self.row_address(step, vector, ROW_BYTES // 2)
        first, second = (
            builder.bitcast(self._load_fp8(byte_offset(builder, address, start)), self.words)
            for start in (0, self.lanes)
        )
        return builder.or_(builder.lshr(first, constant(self.words, 16)), second)
