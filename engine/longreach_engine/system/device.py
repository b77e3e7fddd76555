"""Resolving `--device auto` to the CPU or a CUDA GPU."""

import torch

from longreach_engine.config import EngineConfig
from longreach_engine.errors import StartupError


def choose_device(config: EngineConfig) -> str:
    if config.device == "cpu":
        return "cpu"
    if config.kernels in ("numba", "reference"):
        reason = f"the {config.kernels} kernels run on a CPU"
    elif not torch.cuda.is_available():
        reason = f"torch {torch.__version__} finds no CUDA device"
    elif torch.cuda.get_device_capability() < (8, 0):
        reason = f"the {torch.cuda.get_device_name()} is older than Ampere"
    else:
        return "cuda"
    if config.device == "cuda":
        raise StartupError(f"--device cuda cannot work: {reason}. Use --device cpu.")
    return "cpu"
