"""Parallel loops and their thread pool."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
import torch

from longreach_engine.config import ModelShape
from longreach_engine.kernels.cpu import thread_pool
from longreach_engine.kernels.cpu.backend import NumbaKernels
from longreach_engine.kernels.cpu.compiler import routine
from longreach_engine.kernels.cpu.parallel import parallel_for
from longreach_engine.kernels.cpu.synchronization import atomic_load, monotonic_ns, sched_yield
from longreach_engine.kernels.cpu.vectors import address, fetch_add

pytestmark = pytest.mark.slow

PATIENCE_NS = 20 * 10**9


@pytest.fixture(autouse=True)
def two_threads():
    thread_pool.start_threads(2)


@routine
def _add(counts, amount, index):
    fetch_add(address(counts) + index, amount)


@numba.njit(nogil=True)
def count_mistakes(loops):
    """Every loop has its own length and amount, so a share that runs twice, late or never leaves a trace."""
    counts, mistakes = np.zeros(40, np.int64), 0
    for loop in range(1, loops):
        parallel_for(loop % 40, _add, (counts, loop))
        for index in range(40):
            mistakes += counts[index] != (loop if index < loop % 40 else 0)
            counts[index] = 0
    return mistakes


@routine
def _meet(counters, index):
    """Index 0 waits for index 1 to begin, which only another thread can do. That then takes its time."""
    begun, deadline = address(counters), monotonic_ns() + (20_000_000 if index else PATIENCE_NS)
    fetch_add(begun, index)
    while monotonic_ns() < deadline and (index or not atomic_load(begun)):
        sched_yield()
    fetch_add(begun + 1, atomic_load(begun))


@numba.njit(nogil=True)
def runs_on_two_threads():
    counters = np.zeros(2, np.int64)
    parallel_for(2, _meet, (counters,))
    return counters[1] == 2


@routine
def _fail_at(bad_index, index):
    if index == bad_index:
        raise ValueError


@numba.njit(nogil=True)
def fail_at(bad_index):
    parallel_for(8, _fail_at, (bad_index,))


def run_python(code, **env):
    """In a process that has imported this file. Returns what it printed."""
    command = [sys.executable, "-c", f"import runpy\nglobals().update(runpy.run_path({__file__!r}))\n{code}"]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


def test_each_index_runs_once_and_within_its_own_loop_however_many_threads_call():
    assert count_mistakes(200_000) == 0
    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(count_mistakes, [200_000] * 3)) == [0, 0, 0]


def test_a_sleeping_worker_wakes_and_the_caller_waits_for_the_share_that_it_began():
    for _ in range(3):
        time.sleep(0.05)
        assert runs_on_two_threads()


def test_an_idle_worker_sleeps_even_after_a_signal():
    worker = next(thread for thread in threading.enumerate() if thread.name == "kernels-1")
    previous = signal.signal(signal.SIGUSR1, lambda *_: None)
    for _ in range(2):
        assert runs_on_two_threads()
        time.sleep(0.05)
        signal.pthread_kill(worker.ident, signal.SIGUSR1)
        clock = time.pthread_getcpuclockid(worker.ident)
        before = time.clock_gettime(clock)
        time.sleep(0.2)
        assert time.clock_gettime(clock) - before < 0.01
    signal.signal(signal.SIGUSR1, previous)


def test_a_worker_that_steps_off_the_callers_cpu_keeps_its_affinity():
    worker = next(thread for thread in threading.enumerate() if thread.name == "kernels-1")
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(allowed)})
        for cpus in ({min(allowed)}, allowed):  # with nowhere to go, and then from the caller's CPU
            os.sched_setaffinity(worker.native_id, cpus)
            assert runs_on_two_threads()
            time.sleep(0.2)
            assert os.sched_getaffinity(worker.native_id) == cpus
    finally:
        os.sched_setaffinity(0, allowed)
        os.sched_setaffinity(worker.native_id, allowed)


@pytest.mark.parametrize("bad_index", [0, 7])
def test_an_exception_reaches_the_caller_and_the_pool_still_works(bad_index):
    with pytest.raises(RuntimeError, match="_fail_at raised"):
        fail_at(bad_index)
    assert runs_on_two_threads()


def test_torch_gets_no_threads_that_could_stall_the_sampler():
    torch.set_num_threads(2)
    NumbaKernels(ModelShape(1, 64, 64, 1, 1, 64, 1, True), threads=2)
    with ThreadPoolExecutor(1) as other_thread:
        assert torch.get_num_threads() == other_thread.submit(torch.get_num_threads).result() == 1


@pytest.mark.parametrize(
    ("settings", "spins"), [({}, 1000), ({"GOMP_SPINCOUNT": "7"}, 7), ({"OMP_WAIT_POLICY": "passive"}, 0)]
)
def test_the_spinning_of_torchs_threads_is_short_unless_the_user_sets_it(settings, spins):
    code = """
import ctypes, importlib.util, pathlib, sys
from longreach_engine.worker import leader
assert "torch" not in sys.modules
leader.host.shorten_openmp_spinning()
ctypes.CDLL(next(pathlib.Path(importlib.util.find_spec("torch").origin).parent.glob("lib/libgomp*")))
"""
    env = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    env |= settings | {"OMP_DISPLAY_ENV": "verbose"}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, check=True)
    assert f"GOMP_SPINCOUNT = '{spins}'" in result.stderr


def test_no_kernel_uses_prange_which_would_run_on_one_thread():
    sources = Path(thread_pool.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if re.search(r"\bprange\(", path.read_text())] == []


def test_loops_survive_crowding_a_fork_absent_workers_and_an_exit_in_mid_loop():
    code = """
import warnings
warnings.simplefilter("ignore", DeprecationWarning)  # about forking a process that has threads
thread_pool.start_threads(9)
print(count_mistakes(20_000), runs_on_two_threads(), flush=True)
threading.Thread(target=count_mistakes, args=(2**62,), daemon=True).start()
time.sleep(0.05)
if (child := os.fork()) == 0:
    print(count_mistakes(1000))
    thread_pool.start_threads(2)
    print(runs_on_two_threads(), flush=True)
    thread_pool._workers.stop()  # the worker is offered its shares, and never comes
    print(count_mistakes(1000))
    sys.exit()
print(os.waitpid(child, 0)[1])
"""
    assert run_python(code) == ["0", "True", "0", "True", "0", "0"]


def test_a_kernel_from_the_disk_cache_finds_the_pool_of_its_new_process(tmp_path):
    code = """
from longreach_engine.kernels.cpu.norm import rms_norm
thread_pool.start_threads(2)
x = np.full((64, 16), 3, np.float32)
rms_norm(np.ones((1, 16), np.float32), 0.0, False, x, x)
print(x.mean(), len(rms_norm.stats.cache_hits), len(thread_pool._work.stats.cache_hits))
"""
    runs = [run_python(code, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert runs == [["1.0", "0", "0"], ["1.0", "1", "1"]]
