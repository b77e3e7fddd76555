"""SIMD vectors and raw pointers for Numba functions, as intrinsics over `instructions.py`.

A vector is 16 float32 lanes. It takes + - * / with another vector, or with a scalar on its right.
A pointer takes indexing and `+ elements`. It does not keep its array alive, so a kernel takes pointers
only to its arguments.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from longreach_engine.kernels.cpu import instructions as isa

type Vector = Any
type Pointer = Any


class _VectorType(types.Type):  # type: ignore[misc]
    """Numba's type for a vector."""


_VECTOR = _VectorType("longreach.Vector")
_ANY_POINTER = None
register_model(_VectorType)(partial(models.PrimitiveModel, be_type=isa.FLOATS))


def _define(emit: Callable[..., ir.Value], result: types.Type, *parameters: types.Type | None) -> Any:
    """A Numba function whose IR comes from `emit`. Numba converts its arguments to `parameters`."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return emit(builder, *arguments)

    def resolve(*given: types.Type) -> Any:
        return result(*(wanted or actual for wanted, actual in zip(parameters, given, strict=True))), codegen

    # Numba reads the number of arguments from the Python signature.
    by_arity = {
        0: lambda _: resolve(),
        1: lambda _, x: resolve(x),
        2: lambda _, x, y: resolve(x, y),
        3: lambda _, x, y, z: resolve(x, y, z),
    }
    return intrinsic(by_arity[len(parameters)])


# Loads and stores


def _define_shuffled_load(count: int, index_for_lane: Callable[[int], int]) -> Any:
    """A function that loads `count` floats and spreads them over the lanes."""

    def emit(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
        loaded = isa.load(builder, pointer, ir.VectorType(ir.FloatType(), count))
        indices = isa.PAIRS([index_for_lane(lane) for lane in range(isa.LANES)])
        return builder.shuffle_vector(loaded, loaded, indices)

    return _define(emit, _VECTOR, _ANY_POINTER)


load = _define(isa.load, _VECTOR, _ANY_POINTER)
load_int8 = _define(isa.load_int8, _VECTOR, _ANY_POINTER)
load_bfloat16 = _define(isa.load_bfloat16, _VECTOR, _ANY_POINTER)
load_doubled = _define_shuffled_load(isa.LANES // 2, lambda lane: lane // 2)  # a a b b c c ...
load_alternating = _define_shuffled_load(2, lambda lane: lane % 2)  # a b a b ...
store = _define(isa.store, types.void, _ANY_POINTER, _VECTOR)
store_int8 = _define(isa.store_int8, types.void, _ANY_POINTER, _VECTOR)
store_bfloat16 = _define(isa.store_bfloat16, types.void, _ANY_POINTER, _VECTOR)
store_bfloat16_x2 = _define(isa.store_bfloat16_x2, types.void, _ANY_POINTER, _VECTOR, _VECTOR)
stream = _define(isa.stream, types.void, _ANY_POINTER, _VECTOR)
fence = _define(isa.fence, types.void)
prefetch = _define(isa.prefetch, types.void, _ANY_POINTER)


# Arithmetic

splat = _define(isa.splat, _VECTOR, types.float32)
fma = _define(isa.fma, _VECTOR, _VECTOR, _VECTOR, _VECTOR)  # x * y + z
exp2 = _define(isa.exp2, _VECTOR, _VECTOR)
round_to_even = _define(isa.round_to_even, _VECTOR, _VECTOR)
maximum = _define(isa.maximum, _VECTOR, _VECTOR, _VECTOR)
any_above = _define(isa.any_above, types.boolean, _VECTOR, types.float32)
reduce_sum = _define(partial(isa.reduce_lanes, combine=ir.IRBuilder.fadd), types.float32, _VECTOR)
reduce_max = _define(partial(isa.reduce_lanes, combine=isa.maximum), types.float32, _VECTOR)
flush_denormals = _define(isa.flush_denormals, types.int32)
set_float_mode = _define(isa.set_float_mode, types.void, types.int32)


def _overload_operator(symbol: Callable[..., Any], emit: Callable[..., ir.Value]) -> None:
    apply = _define(emit, _VECTOR, _VECTOR, _VECTOR)

    def implementation(x: Any, y: Any) -> Any:
        if x == _VECTOR and y == _VECTOR:
            return lambda x, y: apply(x, y)
        if x == _VECTOR and isinstance(y, types.Number):
            return lambda x, y: apply(x, splat(y))
        return None

    overload(symbol, strict=False)(implementation)


_overload_operator(operator.add, ir.IRBuilder.fadd)
_overload_operator(operator.sub, ir.IRBuilder.fsub)
_overload_operator(operator.mul, ir.IRBuilder.fmul)
_overload_operator(operator.truediv, ir.IRBuilder.fdiv)


# Scalar casts. Numba compiles a routine again for each literal argument and each width of number.
# Casting the argument lets all callers share one compiled version.

as_int = _define(lambda _, x: x, types.int64, types.int64)
as_float = _define(lambda _, x: x, types.float32, types.float32)
as_bool = _define(lambda _, x: x, types.boolean, types.boolean)


# Pointers


def _define_pointer_cast(element: types.Type, llvm_element: ir.Type) -> Any:
    def emit(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
        return builder.bitcast(pointer, llvm_element.as_pointer())

    return _define(emit, types.CPointer(element), _ANY_POINTER)


def _atomic_add(builder: ir.IRBuilder, counter: ir.Value, amount: ir.Value) -> ir.Value:
    return builder.atomic_rmw("add", counter, amount, "acq_rel")


def _address(_: Any, array: Any) -> Any:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return context.make_array(array)(context, builder, arguments[0]).data

    return types.CPointer(array.dtype)(array), codegen


def _stack_array(_: Any, count: Any, element: Any) -> Any:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        with builder.goto_entry_block():
            pointer = builder.alloca(context.get_data_type(element.dtype), size=count.literal_value)
        pointer.align = isa.CACHE_LINE
        return pointer

    return types.CPointer(element.dtype)(count, element), codegen


def _offset_pointer(_: Any, pointer: Any, count: Any) -> Any:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.gep(arguments[0], arguments[1:])

    return pointer(pointer, types.intp), codegen


def _pointer_addition(pointer: Any, count: Any) -> Any:
    if isinstance(pointer, types.CPointer) and isinstance(count, types.Integer):
        return lambda pointer, count: _offset(pointer, count)
    return None


address = intrinsic(_address)  # (array) -> a pointer to its first element
stack_array = intrinsic(prefer_literal=True)(_stack_array)  # (constant count, dtype) -> a pointer
as_int8_pointer = _define_pointer_cast(types.int8, isa.I8)
as_int32_pointer = _define_pointer_cast(types.int32, isa.I32)
as_float_pointer = _define_pointer_cast(types.float32, ir.FloatType())
fetch_add = _define(_atomic_add, types.int64, _ANY_POINTER, types.int64)  # atomic; returns the old value
_offset = intrinsic(_offset_pointer)
overload(operator.add, strict=False)(_pointer_addition)
