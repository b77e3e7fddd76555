"""Parallel loops for kernels, on the threads of `thread_pool.py`. They take the place of Numba's `prange`.

    parallel_for(count, body, (a, b))    # for index in range(count): body(a, b, index)
    for_each_row(rows, body, (a, b))     # the same for a light pass, which is serial if the rows are few

`body` is a `routine`. Any thread may run any index, perhaps all of them in turn, so one index must never wait
for another. The loop returns when all have run.
"""

from typing import Any

from llvmlite import ir
from numba import typeof, types
from numba.core import cgutils
from numba.extending import intrinsic

from longreach_engine.kernels.cpu.synchronization import I64
from longreach_engine.kernels.cpu.thread_pool import LOOP_BODY, run_loop

MIN_PARALLEL_ROWS = 16  # for fewer rows, handing out shares costs more than one elementwise pass does

_ARGUMENTS, _FAILED = range(2)  # the fields of a closure, which is on the calling kernel's stack


def _compile(context: Any, function: Any, parameters: tuple[Any, ...]) -> Any:
    """Compile a routine, given its Numba type, and link it into the function that is being compiled."""
    signature = function.get_call_type(context.typing_context, parameters, {})
    compiled = function.dispatcher.overloads[signature.args]
    context.add_linking_libs([compiled.library])
    return compiled


def _emit_loop_body(context: Any, module: ir.Module, body: Any, closure_type: ir.Type) -> ir.Function:
    """A `LOOP_BODY` that calls the compiled routine `body` with a closure's arguments and each index."""
    function = ir.Function(module, LOOP_BODY, module.get_unique_name("loop_body"))
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    address, first, stop = function.args
    closure = builder.inttoptr(address, closure_type.as_pointer())
    packed = builder.load(cgutils.gep_inbounds(builder, closure, 0, _ARGUMENTS))
    arguments = cgutils.unpack_tuple(builder, packed)
    with cgutils.for_range(builder, stop, start=first) as loop:
        values = [*arguments, loop.index]
        status, _ = context.call_internal_no_propagate(builder, body.fndesc, body.signature, values)
        with cgutils.if_unlikely(builder, status.is_error):
            builder.store_atomic(I64(1), cgutils.gep_inbounds(builder, closure, 0, _FAILED), "monotonic", 8)
    builder.ret_void()
    return function


def _define_loop(min_parallel: int) -> Any:
    """A loop is one intrinsic, so that Numba keeps the arrays in `arguments` alive until it ends."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        (_, routine, parameters), (count, _, arguments) = signature.args, values
        body = _compile(context, routine, (*parameters, types.int64))
        closure = cgutils.alloca_once_value(
            builder, cgutils.make_anonymous_struct(builder, [arguments, I64(0)])
        )
        loop_body = _emit_loop_body(context, builder.module, body, closure.type.pointee)
        addresses = [builder.ptrtoint(pointer, I64) for pointer in (loop_body, closure)]
        run = _compile(context, typeof(run_loop), (types.int64,) * 4)
        context.call_internal(builder, run.fndesc, run.signature, [*addresses, count, I64(min_parallel)])
        failed = builder.load(cgutils.gep_inbounds(builder, closure, 0, _FAILED))
        with cgutils.if_unlikely(builder, cgutils.is_true(builder, failed)):
            message = f"{routine.dispatcher.__name__} raised an exception in a parallel loop"
            context.call_conv.return_user_exc(builder, RuntimeError, (message,))

    def resolve(_: Any, count: Any, body: Any, arguments: Any) -> Any:
        parameters = types.Tuple([types.unliteral(each) for each in arguments])
        return types.void(types.int64, body, parameters), codegen

    return intrinsic(resolve)


parallel_for = _define_loop(min_parallel=2)
for_each_row = _define_loop(MIN_PARALLEL_ROWS)
