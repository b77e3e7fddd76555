"""What the kernels call: rounding a block of activations, and a panel's product with them."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from longreach_engine.kernels.cpu.compiler import routine
from longreach_engine.kernels.cpu.instructions import LANES
from longreach_engine.kernels.cpu.quantized.layout import (
    BLOCK,
    FLOAT_SUMS_WORD,
    MAX_ACTIVATION,
    NEGATED_SUMS_WORD,
    SCALE_WORD,
)
from longreach_engine.kernels.cpu.quantized.product import BYTE_POINTER, PRODUCT_TYPE
from longreach_engine.kernels.cpu.vectors import (
    Pointer,
    Vector,
    as_float_pointer,
    as_int8_pointer,
    as_int32_pointer,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    round_to_even,
    splat,
    store,
    store_bfloat16,
    store_int8,
)
from longreach_engine.kernels.interface import MIN_AMAX

_VECTORS = BLOCK // LANES  # also the `sum_index` of the first vector's sum


@routine
def _store_int8_block(values: Pointer, target: Pointer) -> None:
    """Round BLOCK floats to int8, with a scale and sums of their own."""
    sizes = splat(MIN_AMAX)
    for i in range(0, BLOCK, LANES):
        sizes = maximum(maximum(load(values + i), load(values + i) * -1.0), sizes)
    scale = reduce_max(sizes) / np.float32(MAX_ACTIVATION)
    inverse = np.float32(1) / scale
    sums, negated_sums = (
        as_float_pointer(target) + FLOAT_SUMS_WORD,
        as_int32_pointer(target) + NEGATED_SUMS_WORD,
    )
    for vector in range(_VECTORS):
        rounded = round_to_even(load(values + vector * LANES) * inverse)
        store_int8(as_int8_pointer(target) + vector * LANES, rounded)
        sums[_VECTORS + vector] = reduce_sum(rounded)
    for index in range(_VECTORS - 1, 0, -1):
        sums[index] = sums[2 * index] + sums[2 * index + 1]
    for index in range(1, 2 * _VECTORS):
        negated_sums[index] = -np.int32(sums[index])
    # A value that is not finite makes the sum NaN, and so every output of its row.
    as_float_pointer(target)[SCALE_WORD] = scale + sums[1] * np.float32(0)


@routine
def store_input(value: Vector, index: int, row: Pointer, block: Pointer, as_int8: bool) -> None:
    """Round a row's vectors, in order. For int8 they wait in `block`, BLOCK floats, until that is full."""
    if not as_int8:
        store_bfloat16(row + index, value)
        return
    place = index % BLOCK
    store(block + place, value)
    if place == BLOCK - LANES:
        _store_int8_block(block, row + (index - place))


def _emit_call(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
    function, *operands = arguments
    cast = [builder.bitcast(each, BYTE_POINTER) if each.type.is_pointer else each for each in operands]
    builder.call(builder.inttoptr(function, PRODUCT_TYPE.as_pointer()), cast)


def _type_call(
    _: Any, function: Any, sums: Any, x: Any, stride: Any, rows: Any, blocks: Any, panel: Any
) -> Any:
    return types.void(types.int64, sums, x, types.int64, types.int64, types.int64, panel), _emit_call


call_product = intrinsic(_type_call)  # (its address, then the arguments that `product.py` states)
