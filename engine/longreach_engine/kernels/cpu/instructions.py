"""SIMD operations as LLVM IR. Only this file and `quantized/instructions.py` know the instruction set.

A vector has 16 lanes of 32 bits. LLVM maps it to one AVX-512 register, two of AVX2 or four of NEON.
A lane holds a float32, or a *pair* of bfloat16 values with the first in the low half.
"""

from collections.abc import Callable, Iterable

from llvmlite import binding, ir
from numba.core import cgutils

from longreach_engine.kernels.cpu.compiler import AVX512, AVX512_BF16

LANES = 16
CACHE_LINE = 64  # bytes
MAX_ACCUMULATORS = 24 if AVX512 else 5  # vectors that fit in registers, leaving room for a GEMM's operands

_X86 = binding.get_process_triple().startswith("x86")
_FLUSH_TO_ZERO = 0x8040  # MXCSR's bits for denormal results and for denormal inputs

I8, I16, I32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
PAIRS = ir.VectorType(I32, LANES)
HALVES = ir.VectorType(I16, LANES)
BYTES = ir.VectorType(I8, LANES)

type Tile = list[list[ir.Value]]  # [row][column] of vectors


class _BFloatType(ir.Type):  # type: ignore[misc]
    """LLVM's `bfloat`, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(_BFloatType(), LANES)
_BFLOAT_PAIRS = ir.VectorType(_BFloatType(), 2 * LANES)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


# Memory


def load(builder: ir.IRBuilder, pointer: ir.Value, vector_type: ir.Type = FLOATS) -> ir.Value:
    return builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=2)


def store(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=2)


def stream(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    """A non-temporal store to a whole cache line, which is not read first. Other threads need a `fence`."""
    instruction = builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=CACHE_LINE)
    instruction.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


def fence(builder: ir.IRBuilder) -> None:
    if _X86:
        call(builder, "llvm.x86.sse.sfence", ir.VoidType())
    else:
        builder.fence("release")


def pause(builder: ir.IRBuilder) -> None:
    """The hint that a thread is spinning."""
    if _X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif binding.get_process_triple().startswith("aarch64"):
        call(builder, "llvm.aarch64.hint", ir.VoidType(), I32(1))  # YIELD


def prefetch(builder: ir.IRBuilder, pointer: ir.Value, level: int = 2) -> None:
    """Into that level of cache."""
    address = builder.bitcast(pointer, I32.as_pointer())
    for_reading, locality, as_data = I32(0), I32(4 - level), I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, locality, as_data)


# Arithmetic


def splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    """Broadcast a scalar to every lane."""
    empty = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, PAIRS(0))


def fma(builder: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    return call(builder, "llvm.fmuladd.v16f32", FLOATS, x, y, z)


def maximum(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """The larger value in each lane, and `y` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


def any_above(builder: ir.IRBuilder, x: ir.Value, bound: ir.Value) -> ir.Value:
    lane_mask = builder.bitcast(builder.fcmp_ordered(">", x, splat(builder, bound)), I16)
    return builder.icmp_unsigned("!=", lane_mask, I16(0))


def reduce_lanes(builder: ir.IRBuilder, x: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    """A butterfly reduction to one scalar, in the same order on every instruction set."""
    for distance in (8, 4, 2, 1):
        swapped = builder.shuffle_vector(x, x, PAIRS([lane ^ distance for lane in range(LANES)]))
        x = combine(builder, x, swapped)
    return builder.extract_element(x, I32(0))


def _exp2_of_fraction(builder: ir.IRBuilder, fraction: ir.Value) -> ir.Value:
    """A cubic that is exact at 0 and 1, so that `exp2` is continuous at the integers."""
    result = FLOATS(0.0782679)
    for coefficient in (0.2263079, 0.6954242, 1.0):
        result = fma(builder, result, fraction, FLOATS(coefficient))
    return result


def exp2(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """2**x within 1 part in 9,000, which is far finer than bfloat16. It is 0 for -inf."""
    if AVX512:
        round_down = I32(9)
        unmasked = FLOATS(0.0), I16(-1), I32(4)  # pass-through value, lane mask, current rounding mode
        fraction = call(builder, "llvm.x86.avx512.mask.reduce.ps.512", FLOATS, x, round_down, *unmasked)
        mantissa = _exp2_of_fraction(builder, fraction)
        return call(builder, "llvm.x86.avx512.mask.scalef.ps.512", FLOATS, mantissa, x, *unmasked)
    x = maximum(builder, FLOATS(-127.0), x)
    x = builder.select(builder.fcmp_ordered(">", x, FLOATS(128.0)), FLOATS(128.0), x)
    floor = call(builder, "llvm.floor.v16f32", FLOATS, x)
    # Adding 2**23 leaves the biased exponent in the low bits, and the shift moves it to the exponent field.
    exponent = builder.bitcast(builder.fadd(floor, FLOATS(2.0**23 + 127)), PAIRS)
    power_of_two = builder.bitcast(builder.shl(exponent, PAIRS(23)), FLOATS)
    return builder.fmul(_exp2_of_fraction(builder, builder.fsub(x, floor)), power_of_two)


def flush_denormals(builder: ir.IRBuilder) -> ir.Value:
    """Make this thread take denormals as zero, and return its previous mode, for `set_float_mode`.

    Many x86 CPUs take over 100 cycles for an operation on a denormal. 64-bit ARM is left as it is.
    """
    if not _X86:
        return I32(0)
    slot = cgutils.alloca_once(builder, I32)
    call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
    previous = builder.load(slot)
    set_float_mode(builder, builder.or_(previous, I32(_FLUSH_TO_ZERO)))
    return previous


def set_float_mode(builder: ir.IRBuilder, mode: ir.Value) -> None:
    if _X86:
        call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), cgutils.alloca_once_value(builder, mode))


# Conversions


def _to_bfloat16(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Round to nearest, ties to even."""
    if AVX512_BF16:
        return builder.bitcast(builder.fptrunc(x, _BFLOATS), HALVES)
    bits = builder.bitcast(x, PAIRS)
    odd = builder.and_(builder.lshr(bits, PAIRS(16)), PAIRS(1))
    rounded = builder.add(builder.add(bits, odd), PAIRS(0x7FFF))
    return builder.trunc(builder.lshr(rounded, PAIRS(16)), HALVES)


def _to_bfloat16_x2(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """Round two vectors and concatenate them, which AVX-512 does in one instruction."""
    if AVX512_BF16:
        return call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _BFLOAT_PAIRS, y, x)
    in_order = ir.VectorType(I32, 2 * LANES)(list(range(2 * LANES)))
    return builder.shuffle_vector(_to_bfloat16(builder, x), _to_bfloat16(builder, y), in_order)


def store_bfloat16(builder: ir.IRBuilder, pointer: ir.Value, x: ir.Value) -> None:
    store(builder, pointer, _to_bfloat16(builder, x))


def store_bfloat16_x2(builder: ir.IRBuilder, pointer: ir.Value, x: ir.Value, y: ir.Value) -> None:
    store(builder, pointer, _to_bfloat16_x2(builder, x, y))


def round_to_even(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return call(builder, "llvm.rint.v16f32", FLOATS, x)


def store_int8(builder: ir.IRBuilder, pointer: ir.Value, x: ir.Value) -> None:
    store(builder, pointer, builder.fptosi(round_to_even(builder, x), BYTES))


def load_bfloat16(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.bitcast(
        builder.shl(builder.zext(load(builder, pointer, HALVES), PAIRS), PAIRS(16)), FLOATS
    )


def load_int8(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    """One int8 value for each lane, as float32."""
    return builder.sitofp(load(builder, pointer, BYTES), FLOATS)


# The GEMM's inner step


def _first_of_pair(builder: ir.IRBuilder, pairs: ir.Value) -> ir.Value:
    return builder.bitcast(builder.shl(pairs, PAIRS(16)), FLOATS)


def _second_of_pair(builder: ir.IRBuilder, pairs: ir.Value) -> ir.Value:
    return builder.bitcast(builder.and_(pairs, PAIRS(-0x10000)), FLOATS)


def _both_of_pair(builder: ir.IRBuilder, pairs: ir.Value) -> ir.Value:
    return builder.bitcast(pairs, _BFLOAT_PAIRS)


def _dot_pairs(builder: ir.IRBuilder, x: ir.Value, y: ir.Value, accumulator: ir.Value) -> ir.Value:
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, accumulator, x, y)


def _add_products(
    builder: ir.IRBuilder,
    tile: Tile,
    xs: Iterable[ir.Value],
    ys: list[ir.Value],
    multiply_add: Callable[..., ir.Value],
) -> Tile:
    """`xs` is lazy, so that only one of them takes a register at a time."""
    return [
        [multiply_add(builder, x, y, accumulator) for y, accumulator in zip(ys, row, strict=True)]
        for x, row in zip(xs, tile, strict=True)
    ]


def add_outer_product(builder: ir.IRBuilder, tile: Tile, a: list[ir.Value], b: list[ir.Value]) -> Tile:
    """Return tile[i][j] + a[i] · b[j], where · is the dot product of the pairs in each lane."""
    for select in [_both_of_pair] if AVX512_BF16 else [_first_of_pair, _second_of_pair]:
        xs, ys = (select(builder, pairs) for pairs in a), [select(builder, pairs) for pairs in b]
        tile = _add_products(builder, tile, xs, ys, _dot_pairs if AVX512_BF16 else fma)
    return tile


def add_widened_outer_product(
    builder: ir.IRBuilder, tile: Tile, a: list[ir.Value], b: list[ir.Value]
) -> Tile:
    """The same, where a[i] points to its pair as two float32 values. Loading those takes no arithmetic."""
    if len(b) > 1 and not AVX512:  # one column at a time, or B's halves would not fit in registers
        columns = [
            add_widened_outer_product(builder, [[row[j]] for row in tile], a, [b[j]]) for j in range(len(b))
        ]
        return [[column[i][0] for column in columns] for i in range(len(a))]
    for index, select in enumerate([_first_of_pair, _second_of_pair]):
        xs = (splat(builder, builder.load(builder.gep(pair, [I32(index)]))) for pair in a)
        tile = _add_products(builder, tile, xs, [select(builder, pairs) for pairs in b], fma)
    return tile
