"""Atomics on int64 words, and the C library's semaphores, clock and scheduling, for Numba functions.

Every atomic acquires and releases, so that what is written before it is seen after it, on Arm as on x86.
"""

import time
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils

from longreach_engine.kernels.cpu import instructions as isa
from longreach_engine.kernels.cpu.vectors import _ANY_POINTER, _define

SEMAPHORE_WORDS = 4  # the size of a `sem_t`
I64 = ir.IntType(64)
_AFFINITY_PARAMETERS = types.int32, types.int64, _ANY_POINTER  # thread or 0, the mask's bytes, the mask


def _c_function(name: str) -> Callable[..., ir.Value]:
    """It is linked by name, so a cached kernel holds no address."""

    def emit(builder: ir.IRBuilder, *arguments: ir.Value) -> ir.Value:
        signature = ir.FunctionType(isa.I32, [argument.type for argument in arguments])
        return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)

    return emit


def _load(builder: ir.IRBuilder, word: ir.Value) -> ir.Value:
    return builder.load_atomic(word, "acquire", 8)


def _exchange(builder: ir.IRBuilder, word: ir.Value, value: ir.Value) -> ir.Value:
    return builder.atomic_rmw("xchg", word, value, "acq_rel")


def _compare_and_swap(builder: ir.IRBuilder, word: ir.Value, old: ir.Value, new: ir.Value) -> ir.Value:
    return builder.extract_value(builder.cmpxchg(word, old, new, "acq_rel", "acquire"), 1)


def _monotonic_ns(builder: ir.IRBuilder) -> ir.Value:
    timespec = cgutils.alloca_once(builder, ir.ArrayType(I64, 2))
    _c_function("clock_gettime")(builder, isa.I32(time.CLOCK_MONOTONIC), timespec)
    seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(timespec))
    return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)


atomic_load = _define(_load, types.int64, _ANY_POINTER)
exchange = _define(_exchange, types.int64, _ANY_POINTER, types.int64)  # returns the old value
compare_and_swap = _define(_compare_and_swap, types.boolean, _ANY_POINTER, types.int64, types.int64)
pause = _define(isa.pause, types.void)
monotonic_ns = _define(_monotonic_ns, types.int64)
sched_getcpu = _define(_c_function("sched_getcpu"), types.int32)  # -1 if it is not known
sched_getaffinity = _define(_c_function("sched_getaffinity"), types.int32, *_AFFINITY_PARAMETERS)
sched_setaffinity = _define(_c_function("sched_setaffinity"), types.int32, *_AFFINITY_PARAMETERS)
sched_yield = _define(_c_function("sched_yield"), types.int32)
sem_post = _define(_c_function("sem_post"), types.int32, _ANY_POINTER)
sem_wait = _define(_c_function("sem_wait"), types.int32, _ANY_POINTER)  # not 0 if a signal interrupts it
