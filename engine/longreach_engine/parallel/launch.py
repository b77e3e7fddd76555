"""Starting the follower ranks, or joining those that torchrun started, and forming the process groups."""

import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from longreach_engine.config import EngineConfig
from longreach_engine.errors import StartupError
from longreach_engine.parallel.heartbeat import Heartbeat
from longreach_engine.system.device import choose_device
from longreach_engine.system.process_groups import ParallelState, ProcessGroup
from longreach_engine.system.processes import follower_command, under_torchrun

_RENDEZVOUS_TIMEOUT = timedelta(seconds=90)
_NO_TIMEOUT = timedelta(days=3650)  # ranks wait for the next request; the heartbeat notices a lost one
_RENDEZVOUS_FILE = "LONGREACH_RENDEZVOUS_FILE"  # passed from the leader to the followers that it starts


@contextmanager
def init_distributed(
    config: EngineConfig, report_error: Callable[[str], None], cleanup: ExitStack
) -> Iterator[tuple[ParallelState, Heartbeat]]:
    """`report_error` is told why the ranks exit, unless the leader has simply stopped.

    The caller must close `cleanup` before its process exits.
    """
    if not under_torchrun() and _RENDEZVOUS_FILE not in os.environ:
        _start_followers(config, cleanup)
    # gloo's threads inherit this policy. Otherwise one that wakes preempts a sender, and spins on its lock.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    rendezvous_file = os.environ.get(_RENDEZVOUS_FILE)
    try:
        distributed.init_process_group(
            "gloo",
            f"file://{rendezvous_file}" if rendezvous_file else "env://",
            _RENDEZVOUS_TIMEOUT,
            config.ranks,
            int(os.environ["RANK"]),
        )
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise StartupError(f"The rendezvous of the {config.ranks} ranks failed: {cause}") from None
    heartbeat = Heartbeat(report_error, before_exit=_remove_rendezvous_file)
    cleanup.callback(heartbeat.exit_all)
    with heartbeat.exit_all_on_error():
        yield _form_groups(config), heartbeat


def set_cuda_device() -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


def _start_followers(config: EngineConfig, cleanup: ExitStack) -> None:
    """The ranks rendezvous through a private file, and then listen on loopback alone."""
    folder = tempfile.mkdtemp()
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    os.environ.update(
        {_RENDEZVOUS_FILE: f"{folder}/ranks", "RANK": "0", "LOCAL_RANK": "0"},
        LOCAL_WORLD_SIZE=str(config.ranks),
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    _, *arguments = follower_command(config)
    environments = {rank - 1: {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(1, config.ranks)}
    # `start_processes` installs signal handlers of its own, so ours are put back afterwards.
    signals = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT
    handlers = {number: signal.getsignal(number) for number in signals}
    followers = start_processes(
        "rank",
        sys.executable,
        dict.fromkeys(environments, tuple(arguments)),
        environments,
        DefaultLogsSpecs(os.devnull),
    )
    cleanup.callback(followers.close, signal.SIGKILL)
    for number, handler in handlers.items():
        signal.signal(number, handler)


def _remove_rendezvous_file() -> None:
    """NCCL's monitor polls the file for as long as a rank lives. Every rank tries, as any may be killed."""
    if name := os.environ.get(_RENDEZVOUS_FILE):
        with suppress(OSError):
            Path(name).unlink(missing_ok=True)
            Path(name).parent.rmdir()


def _form_groups(config: EngineConfig) -> ParallelState:
    local_ranks, on_gpu = int(os.environ["LOCAL_WORLD_SIZE"]), choose_device(config) == "cuda"
    if on_gpu:
        if local_ranks > (count := torch.cuda.device_count()):
            raise StartupError(f"{local_ranks} ranks on this machine need a GPU each, but it has {count}.")
        set_cuda_device()
    mesh = torch.arange(config.ranks).view(config.context_parallel, config.tensor_parallel)
    batch_group, page_group = (_own_group(mesh.view(1, -1), "gloo") for _ in range(2))
    batch_group.require_same("flags or kinds of device", [repr(_without_local_settings(config)), on_gpu])
    cp_group, tp_group = (_own_group(rows, "nccl" if on_gpu else "gloo") for rows in (mesh.T, mesh))
    for group in (cp_group, tp_group):  # NCCL connects at the first collective, which every rank must join
        group.all_reduce(torch.zeros(1, device="cuda" if on_gpu else "cpu"))
    return ParallelState(batch_group, page_group, cp_group, tp_group, local_ranks)


def _without_local_settings(config: EngineConfig) -> EngineConfig:
    """Paths and sizes may differ between machines."""
    return replace(
        config,
        model="",
        adapter=config.adapter and "some",
        cache_dir=config.cache_dir and "some",
        threads=None,
        kv_memory=None,
        cache_size=None,
        host_cache=None,
    )


def _own_group(rows: torch.Tensor, backend: str) -> ProcessGroup:
    """Make a group of each row of ranks, and return the one that this rank is in."""
    if rows.shape[1] == 1:
        return ProcessGroup()
    handle, _ = distributed.new_subgroups_by_enumeration(rows.tolist(), _NO_TIMEOUT, backend)
    assert isinstance(handle, distributed.ProcessGroup)  # every rank is in some row
    return ProcessGroup(distributed.get_rank(handle), rows.shape[1], handle)
