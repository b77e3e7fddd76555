"""How the engine's processes are started."""

import json
import os
import sys
from dataclasses import asdict

from longreach_engine.config import EngineConfig
from longreach_engine.errors import StartupError

# By default glibc returns a step's activations to the system, and the next step faults them in again.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(96 << 20)}


def command(module: str, argument: str) -> list[str]:
    return [sys.executable, "-P", "-X", "faulthandler", "-m", f"longreach_engine.{module}", argument]


def environment() -> dict[str, str]:
    return _KEEP_FREED_MEMORY | dict(os.environ)


def follower_command(config: EngineConfig) -> list[str]:
    return command("follower", json.dumps(asdict(config), default=str))


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def follow_unless_first(config: EngineConfig) -> None:
    """torchrun runs one command for every rank. Only on the first does this return."""
    if not under_torchrun():
        return
    if (started := int(os.environ["WORLD_SIZE"])) != config.ranks:
        raise StartupError(
            f"torchrun started {started} ranks, "
            f"but --context-parallel times --tensor-parallel is {config.ranks}."
        )
    if int(os.environ["RANK"]):
        os.execve(sys.executable, follower_command(config), environment())
