"""Starting the other ranks, or finding those that torchrun started, and forming their groups."""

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
from longreach_engine.execution.backends import choose_device
from longreach_engine.launching import follower_command, under_torchrun
from longreach_engine.parallel.pulse import Pulse
from longreach_engine.ranks import Group, World

_MEETING = timedelta(seconds=90)  # for all ranks to start
_FOR_EVER = timedelta(days=3650)  # ranks wait for the next request; the pulse notices a lost one
_MEETING_FILE = "LONGREACH_MEETING_FILE"


@contextmanager
def joined(
    config: EngineConfig, report: Callable[[str], None], last_things: ExitStack
) -> Iterator[tuple[World, Pulse]]:
    """`report` is told why the ranks end, unless the leader has simply stopped.

    If the process ends, `last_things` is to be closed first.
    """
    leads_here = not under_torchrun() and _MEETING_FILE not in os.environ
    if leads_here:
        _start_followers(config, last_things)
    # gloo's threads inherit this. One that woke by preempting a sender would spin on the sender's lock.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    meeting = os.environ.get(_MEETING_FILE)
    try:
        distributed.init_process_group(
            "gloo",
            f"file://{meeting}" if meeting else "env://",
            _MEETING,
            config.ranks,
            int(os.environ["RANK"]),
        )
    except RuntimeError as error:
        raise StartupError(f"The {config.ranks} ranks did not meet: {str(error).splitlines()[0]}") from None
    pulse = Pulse(report)
    last_things.callback(pulse.end)
    with pulse.watching():
        try:
            world = _form_groups(config)
        finally:
            if meeting and leads_here:
                shutil.rmtree(Path(meeting).parent)
        yield world, pulse


def take_own_gpu() -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


def _start_followers(config: EngineConfig, last_things: ExitStack) -> None:
    """They meet through a private file, and then listen on loopback alone."""
    folder = tempfile.mkdtemp()
    last_things.callback(shutil.rmtree, folder, ignore_errors=True)
    os.environ.update(
        {_MEETING_FILE: f"{folder}/ranks", "RANK": "0", "LOCAL_RANK": "0"},
        LOCAL_WORLD_SIZE=str(config.ranks),
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    _, *arguments = follower_command(config)
    places = {at: dict.fromkeys(("RANK", "LOCAL_RANK"), str(at + 1)) for at in range(config.ranks - 1)}
    handlers = {
        each: signal.getsignal(each)
        for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
    }
    followers = start_processes(
        "rank", sys.executable, dict.fromkeys(places, tuple(arguments)), places, DefaultLogsSpecs(os.devnull)
    )
    last_things.callback(followers.close, signal.SIGKILL)
    for number, handler in handlers.items():
        signal.signal(number, handler)


def _form_groups(config: EngineConfig) -> World:
    neighbours, on_gpu = int(os.environ["LOCAL_WORLD_SIZE"]), choose_device(config) == "cuda"
    if on_gpu:
        if neighbours > (count := torch.cuda.device_count()):
            raise StartupError(f"{neighbours} ranks on this machine need a GPU each, but it has {count}.")
        take_own_gpu()
    ranks = torch.arange(config.ranks).view(config.context_parallel, config.tensor_parallel)
    steps, pages = (_own_group(ranks.view(1, -1), "gloo") for _ in range(2))
    # Paths and sizes may differ between machines.
    shared = replace(config, model="", adapter=config.adapter and "some", threads=None, kv_memory=None)
    shared = replace(shared, cache_dir=config.cache_dir and "some", cache_size=None, host_cache=None)
    steps.insist_on_same("flags or kinds of device", [repr(shared), on_gpu])
    context, tensor = (_own_group(rows, "nccl" if on_gpu else "gloo") for rows in (ranks.T, ranks))
    for group in (context, tensor):  # NCCL connects at the first call, which all must make
        group.add_up(torch.zeros(1, device="cuda" if on_gpu else "cpu"))
    steps.add_up(torch.zeros(1))  # after this no rank needs the meeting place
    return World(steps, pages, context, tensor, neighbours)


def _own_group(rows: torch.Tensor, backend: str) -> Group:
    """Each row of ranks becomes a group."""
    if rows.shape[1] == 1:
        return Group()
    handle, _ = distributed.new_subgroups_by_enumeration(rows.tolist(), _FOR_EVER, backend)
    return Group(distributed.get_rank(handle), rows.shape[1], handle)
