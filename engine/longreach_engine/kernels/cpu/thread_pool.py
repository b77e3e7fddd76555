"""The process's worker threads. A caller waits only for work that has begun, and never at a barrier.

A loop is cut into one *share* for each thread. The caller offers each worker a share through that worker's
mailbox, and runs the first share itself. Then it takes back and runs each share that is still on offer. So a
worker that is asleep or descheduled delays nothing, unless it is in the middle of a share.

    IDLE or ASLEEP -> OFFERED    the caller, after it has filled the mailbox
    OFFERED -> IDLE              the caller takes the share back
    OFFERED -> RUNNING           the worker, which only then reads the mailbox
    RUNNING -> AWAITED           the caller goes to sleep
    RUNNING or AWAITED -> IDLE   the worker has finished with the caller's memory
    IDLE -> ASLEEP               the worker

Each move is one atomic on the mailbox's state, so a worker that comes late finds no offer, or a newer one.
The pool serves one caller at a time. Any other runs its whole loop itself.
"""

import atexit
import ctypes
import os
import threading
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from longreach_engine.kernels.cpu.compiler import kernel, routine
from longreach_engine.kernels.cpu.synchronization import (
    I64,
    SEMAPHORE_WORDS,
    atomic_load,
    compare_and_swap,
    exchange,
    monotonic_ns,
    pause,
    sched_getaffinity,
    sched_getcpu,
    sched_setaffinity,
    sched_yield,
    sem_post,
    sem_wait,
)
from longreach_engine.kernels.cpu.vectors import Pointer, stack_array

MAX_THREADS = 1024
_SPIN_NS = 200_000  # how long a thread waits before it sleeps: longer than the gap between two kernels
# A worker that shares its core yields this often, between shares, so that it is seldom preempted inside one.
_TURN_NS = 1_000_000
LOOP_BODY = ir.FunctionType(ir.VoidType(), [I64, I64, I64])  # (closure's address, first index, stop index)

# The pool is [MAX_THREADS][_ROW_WORDS] of int64. Row 0 is a header, and row i is worker i's mailbox.
_ROW_WORDS = 16
_IN_USE, _THREADS = range(2)
_STATE, _BODY, _CLOSURE, _FIRST, _STOP, _CALLER_CPU, _EXIT = range(7)
_WORKER_SEMAPHORE, _CALLER_SEMAPHORE = 8, 8 + SEMAPHORE_WORDS
_IDLE, _ASLEEP, _OFFERED, _RUNNING, _AWAITED = range(5)

_MASK_WORDS = 16  # the size of a `cpu_set_t`

_SYMBOL = "longreach_thread_pool"  # kernels link to the pool by name, since a cached one can hold no address


def _pool_address(_: Any) -> Any:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return context.get_c_value(builder, I64, _SYMBOL)

    return types.CPointer(types.int64)(), codegen


def _call_body(_: Any, body: Any, closure: Any, first: Any, stop: Any) -> Any:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        builder.call(builder.inttoptr(arguments[0], LOOP_BODY.as_pointer()), arguments[1:])

    return types.void(*[types.int64] * 4), codegen


_pool = intrinsic(_pool_address)
_call = intrinsic(_call_body)


@routine
def _run_share(mailbox: Pointer) -> None:
    _call(mailbox[_BODY], mailbox[_CLOSURE], mailbox[_FIRST], mailbox[_STOP])


@routine
def _sleep(semaphore: Pointer) -> None:
    while sem_wait(semaphore) != 0:
        pass


@routine
def _await_share(mailbox: Pointer) -> None:
    """If the worker has lost its core, the caller's sleep frees one for it."""
    deadline = 0
    while atomic_load(mailbox + _STATE) == _RUNNING:
        deadline = deadline or monotonic_ns() + _SPIN_NS
        if monotonic_ns() > deadline and compare_and_swap(mailbox + _STATE, _RUNNING, _AWAITED):
            _sleep(mailbox + _CALLER_SEMAPHORE)
        pause()


@routine
def run_loop(body: int, closure: int, count: int, min_parallel: int) -> None:
    """Run the `LOOP_BODY` at that address over `range(count)`: on one thread, if below `min_parallel`."""
    pool = _pool()
    shares = min(count, atomic_load(pool + _THREADS))
    if count < min_parallel or shares < 2 or not compare_and_swap(pool + _IN_USE, 0, 1):
        _call(body, closure, 0, count)
        return
    cpu = sched_getcpu()
    for share in range(1, shares):
        mailbox = pool + share * _ROW_WORDS
        mailbox[_BODY], mailbox[_CLOSURE], mailbox[_CALLER_CPU] = body, closure, cpu
        mailbox[_FIRST], mailbox[_STOP] = share * count // shares, (share + 1) * count // shares
        if exchange(mailbox + _STATE, _OFFERED) == _ASLEEP:
            sem_post(mailbox + _WORKER_SEMAPHORE)
    _call(body, closure, 0, count // shares)
    for share in range(1, shares):
        mailbox = pool + share * _ROW_WORDS
        if atomic_load(mailbox + _STATE) == _OFFERED and compare_and_swap(mailbox + _STATE, _OFFERED, _IDLE):
            _run_share(mailbox)
    for share in range(1, shares):
        _await_share(pool + share * _ROW_WORDS)
    exchange(pool + _IN_USE, 0)


@routine
def _leave_cpu(cpu: int) -> None:
    """Move this thread to another CPU, if it may use one, by narrowing its affinity for a moment.

    When no core is idle, Linux tends to wake a worker on the caller's, where it only takes the caller's time.
    """
    mask = stack_array(_MASK_WORDS, np.int64)
    if cpu >= 0 and sched_getaffinity(0, 8 * _MASK_WORDS, mask) == 0:
        allowed = mask[cpu // 64]
        for word in (allowed & ~(1 << cpu % 64), allowed):
            mask[cpu // 64] = word
            sched_setaffinity(0, 8 * _MASK_WORDS, mask)


@kernel
def _work(worker: int) -> None:
    mailbox = _pool() + worker * _ROW_WORDS
    state = mailbox + _STATE
    idle_since = turn_began = monotonic_ns()
    while not atomic_load(mailbox + _EXIT):
        cpu = sched_getcpu()
        if cpu == atomic_load(mailbox + _CALLER_CPU):
            _leave_cpu(cpu)
        if atomic_load(state) == _OFFERED and compare_and_swap(state, _OFFERED, _RUNNING):
            _run_share(mailbox)
            if exchange(state, _IDLE) == _AWAITED:
                sem_post(mailbox + _CALLER_SEMAPHORE)
            idle_since = monotonic_ns()
        now = monotonic_ns()
        if now - idle_since > _SPIN_NS and compare_and_swap(state, _IDLE, _ASLEEP):
            _sleep(mailbox + _WORKER_SEMAPHORE)
            idle_since = turn_began = monotonic_ns()
        elif now - turn_began > _TURN_NS:
            sched_yield()
            turn_began = monotonic_ns()
            idle_since += turn_began - now
        pause()


class _Workers:
    """The pool's memory and its threads."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._libc.valloc.restype = ctypes.POINTER(ctypes.c_int64)
        # Never freed, because a daemon thread may be inside a kernel while the interpreter shuts down.
        memory = self._libc.valloc(ctypes.c_size_t(MAX_THREADS * _ROW_WORDS * 8))
        self._rows = np.ctypeslib.as_array(memory, (MAX_THREADS, _ROW_WORDS))
        binding.add_symbol(_SYMBOL, self._rows.ctypes.data)
        self.reset()

    def reset(self) -> None:
        """For a process that has no workers: a new one, or the child of a fork."""
        self._rows.fill(0)
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []

    def start(self, threads: int) -> None:
        """Let loops run on at least this many threads, counting the caller's."""
        with self._lock:
            for worker in range(len(self._threads) + 1, min(threads, MAX_THREADS)):
                _work.compile((types.int64,))  # type: ignore[attr-defined]  # so that a failure is raised here
                for semaphore in (_WORKER_SEMAPHORE, _CALLER_SEMAPHORE):
                    self._libc.sem_init(self._rows[worker, semaphore:].ctypes, 0, 0)
                thread = threading.Thread(target=_work, args=(worker,), name=f"kernels-{worker}", daemon=True)
                thread.start()
                self._threads.append(thread)
                # The mailbox is ready before any caller can see it, since starting a thread is a fence.
                self._rows[0, _THREADS] = worker + 1

    def stop(self) -> None:
        """End the workers before their code is unloaded. Callers then take back every share."""
        with self._lock:
            for worker, thread in enumerate(self._threads, 1):
                self._rows[worker, _EXIT] = 1
                self._libc.sem_post(self._rows[worker, _WORKER_SEMAPHORE:].ctypes)
                thread.join()


_workers = _Workers()
start_threads = _workers.start
atexit.register(_workers.stop)
os.register_at_fork(after_in_child=_workers.reset)
