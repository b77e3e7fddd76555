"""Starting the engine's child processes."""

import json
import multiprocessing
import os
import signal
import sys
from dataclasses import asdict

from longreach_engine.config import EngineConfig
from longreach_engine.errors import StartupError


def leader_command(socket_fd: int) -> list[str]:
    return _worker_command("leader", str(socket_fd))


def follower_command(config: EngineConfig) -> list[str]:
    return _worker_command("follower", json.dumps(asdict(config), default=str))


def _worker_command(module: str, argument: str) -> list[str]:
    return [sys.executable, "-P", "-X", "faulthandler", "-m", f"longreach_engine.worker.{module}", argument]


def use_unnamed_semaphores() -> None:
    """Numba and tqdm each make a multiprocessing lock. Under any other start method than fork it has a name,
    and a tracker process warns that it leaked when `os._exit` or a signal ends this process.
    """
    multiprocessing.set_start_method("fork")


def ignore_stop_signals() -> None:
    """Ctrl-C reaches the whole process group, but the engine must run until the server has drained."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def exec_follower_unless_leader(config: EngineConfig) -> None:
    """torchrun runs the same command on every rank. Rank 0 returns, and the others exec a follower."""
    if not under_torchrun():
        return
    if (started := int(os.environ["WORLD_SIZE"])) != config.ranks:
        raise StartupError(
            f"torchrun started {started} ranks, "
            f"but --context-parallel times --tensor-parallel is {config.ranks}."
        )
    if int(os.environ["RANK"]):
        os.execv(sys.executable, follower_command(config))
