"""Vector operations as LLVM IR. This is the one place that chooses an instruction set.

A vector has 16 lanes of 32 bits: one AVX-512 register, two of AVX2 or four of NEON, which LLVM
arranges. A lane holds a float32, or a *pair* of bfloat16 values with the first in the low half.
"""

from collections.abc import Callable

from llvmlite import ir
from numba.core import cgutils

from longreach_engine.kernels.cpu.compiler import AVX512, AVX512_BF16

LANES = 16
LINE = 64  # bytes in a line of the CPU's cache
ACCUMULATORS = 24 if AVX512 else 6  # vectors that stay in registers, leaving room for operands

I16, I32 = ir.IntType(16), ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
PAIRS = ir.VectorType(I32, LANES)
HALVES = ir.VectorType(I16, LANES)
BYTES = ir.VectorType(ir.IntType(8), LANES)


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's `bfloat`, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def load(builder: ir.IRBuilder, pointer: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=2)


def store(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=2)


def prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    read, second_level, data = I32(0), I32(2), I32(1)
    call(
        builder,
        "llvm.prefetch.p0",
        ir.VoidType(),
        builder.bitcast(pointer, I32.as_pointer()),
        read,
        second_level,
        data,
    )


def splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    empty = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, PAIRS(0))


def multiply_add(builder: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    return call(builder, "llvm.fmuladd.v16f32", FLOATS, x, y, z)


def maximum(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """The larger of each lane, and `y` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


def fold(builder: ir.IRBuilder, x: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    """Combine all lanes into one scalar, in the same order on every instruction set."""
    for distance in (8, 4, 2, 1):
        swapped = builder.shuffle_vector(x, x, PAIRS([lane ^ distance for lane in range(LANES)]))
        x = combine(builder, x, swapped)
    return builder.extract_element(x, I32(0))


def to_bfloat16(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Round to nearest, ties to even."""
    if AVX512_BF16:
        return builder.bitcast(builder.fptrunc(x, ir.VectorType(_BFLOAT, LANES)), HALVES)
    bits = builder.bitcast(x, PAIRS)
    odd = builder.and_(builder.lshr(bits, PAIRS(16)), PAIRS(1))
    rounded = builder.add(builder.add(bits, odd), PAIRS(0x7FFF))
    return builder.trunc(builder.lshr(rounded, PAIRS(16)), HALVES)


def to_bfloat16_twice(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """Both vectors end to end, which AVX-512 does in one instruction."""
    if AVX512_BF16:
        return call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(_BFLOAT, 2 * LANES), y, x)
    order = ir.VectorType(I32, 2 * LANES)(list(range(2 * LANES)))
    return builder.shuffle_vector(to_bfloat16(builder, x), to_bfloat16(builder, y), order)


def load_int8_pairs(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    """A pair of int8 values for each lane, as bfloat16, which holds them exactly."""
    if AVX512_BF16:
        halves = (builder.gep(builder.bitcast(pointer, BYTES.as_pointer()), [I32(half)]) for half in range(2))
        x, y = (builder.sitofp(load(builder, half, BYTES), FLOATS) for half in halves)
        return builder.bitcast(to_bfloat16_twice(builder, x, y), PAIRS)
    both = builder.sext(load(builder, pointer, HALVES), PAIRS)
    numbers = builder.ashr(builder.shl(both, PAIRS(24)), PAIRS(24)), builder.ashr(both, PAIRS(8))
    first, second = (builder.bitcast(builder.sitofp(each, FLOATS), PAIRS) for each in numbers)
    return builder.or_(builder.lshr(first, PAIRS(16)), second)


def _first_of_pair(builder: ir.IRBuilder, pairs: ir.Value) -> ir.Value:
    return builder.bitcast(builder.shl(pairs, PAIRS(16)), FLOATS)


def _second_of_pair(builder: ir.IRBuilder, pairs: ir.Value) -> ir.Value:
    return builder.bitcast(builder.and_(pairs, PAIRS(-0x10000)), FLOATS)


def add_outer_product(
    builder: ir.IRBuilder, totals: list[list[ir.Value]], left: list[ir.Value], right: list[ir.Value]
) -> list[list[ir.Value]]:
    """Return totals[i][j] + left[i] · right[j], where · is the dot product of each lane's pairs."""

    def accumulate(
        sums: list[list[ir.Value]], unpack: Callable[..., ir.Value], product: Callable[..., ir.Value]
    ) -> list[list[ir.Value]]:
        columns = [unpack(builder, pairs) for pairs in right]
        rows = (unpack(builder, pairs) for pairs in left)
        return [
            [product(builder, x, y, total) for y, total in zip(columns, row, strict=True)]
            for x, row in zip(rows, sums, strict=True)
        ]

    if AVX512_BF16:
        return accumulate(
            totals,
            lambda b, pairs: b.bitcast(pairs, ir.VectorType(_BFLOAT, 2 * LANES)),
            lambda b, x, y, total: call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, x, y),
        )
    return accumulate(accumulate(totals, _first_of_pair, multiply_add), _second_of_pair, multiply_add)


def exp2(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """2**x within 1 part in 9,000, far finer than the bfloat16 it is bound for. 0 for -inf."""

    def power_of_fraction(fraction: ir.Value) -> ir.Value:
        # The cubic is exact at 0 and 1, so the pieces between whole powers join.
        power = FLOATS(0.0782679)
        for coefficient in (0.2263079, 0.6954242, 1.0):
            power = multiply_add(builder, power, fraction, FLOATS(coefficient))
        return power

    if AVX512:
        downward, unmasked = I32(9), (FLOATS(0.0), I16(-1), I32(4))
        fraction = call(builder, "llvm.x86.avx512.mask.reduce.ps.512", FLOATS, x, downward, *unmasked)
        power = power_of_fraction(fraction)
        return call(builder, "llvm.x86.avx512.mask.scalef.ps.512", FLOATS, power, x, *unmasked)
    x = maximum(builder, FLOATS(-127.0), x)
    x = builder.select(builder.fcmp_ordered(">", x, FLOATS(128.0)), FLOATS(128.0), x)
    whole = call(builder, "llvm.floor.v16f32", FLOATS, x)
    # Adding 2**23 leaves a small whole number in the low bits, from where it shifts into the exponent.
    exponent = builder.bitcast(builder.fadd(whole, FLOATS(2.0**23 + 127)), PAIRS)
    scale = builder.bitcast(builder.shl(exponent, PAIRS(23)), FLOATS)
    return builder.fmul(power_of_fraction(builder.fsub(x, whole)), scale)
