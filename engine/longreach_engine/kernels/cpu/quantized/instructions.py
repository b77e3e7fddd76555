"""Dot products of bytes as LLVM IR, on each instruction set. Vectors here have the registers' own width."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from llvmlite import binding, ir

from longreach_engine.kernels.cpu import instructions as isa
from longreach_engine.kernels.cpu.instructions import I8, I16, I32, Tile
from longreach_engine.kernels.cpu.quantized.layout import MAX_ACTIVATION

# One step's operands: each row's activations, which are loaded as they are needed, and some weight vectors.
type Step = tuple[Iterable[ir.Value], list[ir.Value]]

_PROBE = """
define i32 @probe(ptr %a, ptr %b, ptr %wide) {{
  %w = load <16 x i32>, ptr %wide
  %squares = mul <16 x i32> %w, %w
  store <16 x i32> %squares, ptr %wide
  %x = load <16 x i8>, ptr %a
  %y = load <16 x i8>, ptr %b
  %first = {extend} <16 x i8> %x to <16 x i32>
  %second = sext <16 x i8> %y to <16 x i32>
  %products = mul <16 x i32> %first, %second
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}}
"""


def constant(vector_type: ir.VectorType, value: float) -> ir.Value:
    return ir.Constant(vector_type, value) if value else ir.Constant(vector_type, None)


def broadcast(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    empty = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    first_lane = constant(ir.VectorType(I32, lanes), 0)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, first_lane)


def _pinned(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """The same value, behind empty x86 assembly. LLVM would make a chain of sums a tree, and spill it."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=v,0", [value], side_effect=True)


def fma(builder: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    return isa.call(builder, f"llvm.fmuladd.v{x.type.count}f32", x.type, x, y, z)


@dataclass(frozen=True)
class InstructionSet:
    """`dot` names the instruction that multiplies bytes.

    vpdpbusd     AVX-512 VNNI and AVX-VNNI: unsigned by signed, and four products added to a lane
    vpmaddubsw   AVX-512 and AVX2: unsigned by signed, and two products summed in 16 bits, which can saturate
    sdot         Arm's dot product: signed by signed, and four products added to a lane
    portable     as sdot, in whatever LLVM finds
    """

    dot: Literal["vpdpbusd", "vpmaddubsw", "sdot", "portable"]
    lanes: int  # of 32 bits

    @staticmethod
    def of(machine: binding.TargetMachine) -> "InstructionSet":
        """Compile a sample, because only LLVM knows which features a CPU's name implies."""
        probe = _PROBE.format(extend="zext" if machine.triple.startswith("x86") else "sext")
        assembly = machine.emit_assembly(binding.parse_assembly(probe))
        lanes = 16 if "zmm" in assembly else 8 if "ymm" in assembly else 4
        if lanes > 4 and any(f"vpmulld\t%{register}" in assembly for register in ("ymm", "zmm")):
            return InstructionSet("vpdpbusd" if "vpdpbusd" in assembly else "vpmaddubsw", lanes)
        return InstructionSet("sdot" if "sdot" in assembly else "portable", 4)

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and vectors of sums that fit in registers."""
        return (4, 2) if self.lanes == 8 else (3, 4)

    @property
    def unpacked_bytes(self) -> int:
        """Of codes that stay in the L1 cache for all rows. CPUs with AVX-512 tend to have a larger one."""
        return 16 << 10 if self.lanes == 16 else 8 << 10

    @property
    def words(self) -> ir.VectorType:
        return ir.VectorType(I32, self.lanes)

    @property
    def bytes(self) -> ir.VectorType:
        return ir.VectorType(I8, 4 * self.lanes)

    def look_up(self, builder: ir.IRBuilder, table: tuple[int, ...], codes: ir.Value) -> ir.Value:
        """Each byte's entry in a table of 16."""
        indices, entries = builder.bitcast(codes, self.bytes), self.bytes(list(table) * (self.lanes // 4))
        if self.dot == "sdot":
            found = isa.call(builder, "llvm.aarch64.neon.tbl1.v16i8", self.bytes, entries, indices)
        elif self.dot == "portable":
            found = constant(self.bytes, 0)
            for code, entry in enumerate(table):
                matches = builder.icmp_unsigned("==", indices, constant(self.bytes, code))
                found = builder.select(matches, constant(self.bytes, entry), found)
        else:
            found = self._x86(builder, "pshuf.b", self.bytes, entries, indices)
        return builder.bitcast(found, self.words)

    def shift_to_signed(self, largest: int) -> int:
        """What `add_products` subtracts from unsigned weights, if they are too large for the instruction."""
        return 128 if largest > 127 and self.dot != "vpdpbusd" else 0

    def add_products(self, builder: ir.IRBuilder, sums: Tile, steps: Iterator[Step], largest: int) -> Tile:
        """sums[i][j] + each lane's dot products of row i's signed bytes and vector j's unsigned ones."""
        if signed := bool(self.shift_to_signed(largest)):
            top_bits = constant(self.words, 0x80808080)
            steps = ((xs, [builder.xor(w, top_bits) for w in ws]) for xs, ws in steps)
        if self.dot == "vpmaddubsw":
            return self._add_in_pairs(builder, sums, steps, 128 if signed else largest, signed)
        for xs, ws in steps:
            sums = [
                [self._add_four(builder, total, w, x) for total, w in zip(row, ws, strict=True)]
                for row, x in zip(sums, xs, strict=True)
            ]
        return sums

    def _add_four(self, builder: ir.IRBuilder, total: ir.Value, w: ir.Value, x: ir.Value) -> ir.Value:
        w, x = (builder.bitcast(each, self.bytes) for each in (w, x))
        if self.dot == "vpdpbusd":
            return isa.call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}", self.words, total, w, x)
        if self.dot == "sdot":
            return isa.call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", self.words, total, w, x)
        wide = ir.VectorType(I32, self.bytes.count)
        products = builder.mul(builder.sext(w, wide), builder.sext(x, wide))
        for first in range(4):
            every_fourth = self.words(list(range(first, wide.count, 4)))
            total = builder.add(total, builder.shuffle_vector(products, products, every_fourth))
        return total

    def _add_in_pairs(
        self, builder: ir.IRBuilder, sums: Tile, steps: Iterator[Step], largest: int, signed: bool
    ) -> Tile:
        """Sum in 16 bits for as many steps as cannot overflow: eight, for codes of 4 bits."""
        halves = ir.VectorType(I16, 2 * self.lanes)
        run = 0x7FFF // (2 * MAX_ACTIVATION * largest)
        sums = [list(row) for row in sums]
        pending: dict[tuple[int, int], ir.Value] = {}

        def flush(i: int, j: int) -> None:
            widened = self._x86(builder, "pmadd.wd", self.words, pending.pop((i, j)), constant(halves, 1))
            sums[i][j] = _pinned(builder, builder.add(sums[i][j], widened))

        for count, (xs, ws) in enumerate(steps, start=1):
            multipliers = [self._pair_multiplier(builder, w, signed) for w in ws]
            for i, x in enumerate(xs):
                for j, multiply in enumerate(multipliers):
                    pairs = multiply(builder.bitcast(x, self.bytes))
                    pending[i, j] = (
                        _pinned(builder, builder.add(pending[i, j], pairs)) if (i, j) in pending else pairs
                    )
                    if count % run == 0:
                        flush(i, j)
        for i, j in list(pending):
            flush(i, j)
        return sums

    def _pair_multiplier(
        self, builder: ir.IRBuilder, weights: ir.Value, signed: bool
    ) -> Callable[[ir.Value], ir.Value]:
        """x -> weights * x, summed in pairs. Signed weights give their signs to x."""
        w, halves = builder.bitcast(weights, self.bytes), ir.VectorType(I16, 2 * self.lanes)
        if not signed:
            return lambda x: self._x86(builder, "pmadd.ub.sw", halves, w, x)
        sizes = isa.call(builder, f"llvm.abs.v{self.bytes.count}i8", self.bytes, w, ir.IntType(1)(0))

        def with_signs(x: ir.Value) -> ir.Value:
            if self.lanes == 8:
                return isa.call(builder, "llvm.x86.avx2.psign.b", self.bytes, x, w)
            zero = constant(self.bytes, 0)
            return builder.select(builder.icmp_signed("<", w, zero), builder.sub(zero, x), x)

        return lambda x: self._x86(builder, "pmadd.ub.sw", halves, sizes, with_signs(x))

    def _x86(self, builder: ir.IRBuilder, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
        """An instruction by its name in AVX2."""
        if self.lanes == 8:
            return isa.call(builder, f"llvm.x86.avx2.{name}", result, *operands)
        name = {"pmadd.wd": "pmaddw.d", "pmadd.ub.sw": "pmaddubs.w"}.get(name, name)
        return isa.call(builder, f"llvm.x86.avx512.{name}.512", result, *operands)
