"""Vectors and pointers for use inside Numba functions.

Vectors take + - * / with each other and with scalars. A pointer takes `+ elements` and indexing;
it does not keep its array alive, so a kernel takes pointers only to its arguments.
bfloat16 values are held as uint16.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from longreach_engine.kernels.cpu import instructions as isa

Vector: TypeAlias = Any
Pointer: TypeAlias = Any


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_vector = _VectorType("longreach.Vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, isa.FLOATS))


def _primitive(result: types.Type, emit: Callable[..., ir.Value], *wanted: types.Type | None) -> Any:
    """A Numba function that `emit` generates. Operands convert to `wanted`, unless that is None."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> ir.Value:
        return emit(builder, *operands)

    def resolve(*given: types.Type) -> Any:
        return result(*(want or have for want, have in zip(wanted, given, strict=True))), lower

    arities = (
        (lambda _, x: resolve(x)),
        (lambda _, x, y: resolve(x, y)),
        (lambda _, x, y, z: resolve(x, y, z)),
    )
    return intrinsic(arities[len(wanted) - 1])


def _any_above(builder: ir.IRBuilder, x: ir.Value, bound: ir.Value) -> ir.Value:
    above = builder.fcmp_ordered(">", x, isa.splat(builder, bound))
    return builder.icmp_unsigned("!=", builder.bitcast(above, isa.I16), isa.I16(0))


def _load_int8(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.sitofp(isa.load(builder, pointer, isa.BYTES), isa.FLOATS)


def _store_int8(builder: ir.IRBuilder, pointer: ir.Value, x: ir.Value) -> None:
    isa.store(
        builder, pointer, builder.fptosi(isa.call(builder, "llvm.rint.v16f32", isa.FLOATS, x), isa.BYTES)
    )


def _load_spread(count: int, choose: Callable[[int], int]) -> Any:
    """Reads `count` floats, and gives each lane the one that `choose` names."""

    def emit(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
        few = isa.load(builder, pointer, ir.VectorType(ir.FloatType(), count))
        return builder.shuffle_vector(few, few, isa.PAIRS([choose(lane) for lane in range(isa.LANES)]))

    return _primitive(_vector, emit, None)


def _store_bfloat16(builder: ir.IRBuilder, pointer: ir.Value, x: ir.Value) -> None:
    isa.store(builder, pointer, isa.to_bfloat16(builder, x))


load = _primitive(_vector, lambda builder, pointer: isa.load(builder, pointer, isa.FLOATS), None)
store = _primitive(types.void, isa.store, None, _vector)
store_bfloat16 = _primitive(types.void, _store_bfloat16, None, _vector)
store_bfloat16_twice = _primitive(
    types.void,
    lambda builder, at, x, y: isa.store(builder, at, isa.to_bfloat16_twice(builder, x, y)),
    None,
    _vector,
    _vector,
)
load_int8 = _primitive(_vector, _load_int8, None)
store_int8 = _primitive(types.void, _store_int8, None, _vector)
load_doubled = _load_spread(isa.LANES // 2, lambda lane: lane // 2)  # a a b b c c ...
load_alternating = _load_spread(2, lambda lane: lane % 2)  # a b a b ...
prefetch = _primitive(types.void, isa.prefetch, None)
as_bytes, as_floats = (
    _primitive(types.CPointer(kind), lambda builder, at, own=own: builder.bitcast(at, own.as_pointer()), None)
    for kind, own in ((types.int8, ir.IntType(8)), (types.float32, ir.FloatType()))
)
splat = _primitive(_vector, isa.splat, types.float32)
exp2 = _primitive(_vector, isa.exp2, _vector)
maximum = _primitive(_vector, isa.maximum, _vector, _vector)
any_above = _primitive(types.boolean, _any_above, _vector, types.float32)
lane_sum = _primitive(types.float32, lambda builder, x: isa.fold(builder, x, ir.IRBuilder.fadd), _vector)
lane_max = _primitive(types.float32, lambda builder, x: isa.fold(builder, x, isa.maximum), _vector)
# Numba compiles a function again for each literal and each width of number. These make them alike.
as_int, as_float, as_bool = (
    _primitive(kind, lambda _, x: x, kind) for kind in (types.int64, types.float32, types.boolean)
)
# Add to an int64 that threads share, and return what it held.
fetch_add = _primitive(
    types.int64, lambda builder, at, step: builder.atomic_rmw("add", at, step, "acq_rel"), None, types.int64
)


def _define_operator(symbol: Callable[..., Any], emit: Callable[..., ir.Value]) -> None:
    apply = _primitive(_vector, emit, _vector, _vector)

    def choose(x: Any, y: Any) -> Any:
        if x == _vector and y == _vector:
            return lambda x, y: apply(x, y)
        if x == _vector and isinstance(y, types.Number):
            return lambda x, y: apply(x, splat(y))
        return None

    overload(symbol, strict=False)(choose)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)


def _address(_: Any, array: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> ir.Value:
        return context.make_array(array)(context, builder, operands[0]).data

    return types.CPointer(array.dtype)(array), lower


def _advance(_: Any, pointer: Any, count: Any) -> Any:
    return pointer(pointer, types.intp), lambda _, builder, __, operands: builder.gep(
        operands[0], operands[1:]
    )


def _scratch(_: Any, count: Any, kind: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> ir.Value:
        with builder.goto_entry_block():
            space = builder.alloca(context.get_data_type(kind.dtype), size=count.literal_value)
        space.align = 64
        return space

    return types.CPointer(kind.dtype)(count, kind), lower


address = intrinsic(_address)  # a pointer to an array's first element
scratch = intrinsic(prefer_literal=True)(_scratch)  # a constant count of elements on the stack
_advanced = intrinsic(_advance)


def _choose_pointer_sum(pointer: Any, count: Any) -> Any:
    if isinstance(pointer, types.CPointer) and isinstance(count, types.Integer):
        return lambda pointer, count: _advanced(pointer, count)
    return None


overload(operator.add, strict=False)(_choose_pointer_sum)
