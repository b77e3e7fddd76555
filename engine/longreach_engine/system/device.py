"""Resolving `--device auto` to the CPU or a CUDA GPU."""

import errno
import os
from pathlib import Path

import torch

from longreach_engine.config import EngineConfig
from longreach_engine.errors import StartupError


def choose_device(config: EngineConfig, root: Path = Path("/")) -> str:
    """`auto` never passes over an NVIDIA GPU: on the CPU, its owner would see only a very slow server."""
    if config.device == "cpu":
        return "cpu"
    if config.kernels in ("numba", "reference"):
        reason, has_gpu = f"the {config.kernels} kernels run on a CPU", False
    elif not torch.cuda.is_available():
        reason, has_gpu = _why_no_cuda(), _was_given_gpu(root)
    elif torch.cuda.get_device_capability() < (8, 0):
        reason, has_gpu = f"the {torch.cuda.get_device_name()} is older than Ampere", True
    else:
        return "cuda"
    if config.device == "cuda":
        raise StartupError(f"--device cuda cannot work: {reason}. To run on the CPU, use --device cpu.")
    if has_gpu:
        raise StartupError(f"The NVIDIA GPU cannot be used: {reason}. To run on the CPU, use --device cpu.")
    return "cpu"


def _why_no_cuda() -> str:
    reason = f"torch {torch.__version__} finds no CUDA device"
    if not torch.version.cuda:
        return f"{reason}, because it was built without CUDA. Install a CUDA build"
    try:
        torch.cuda.init()  # raises the driver's error, which `is_available` swallows
    except RuntimeError as error:
        reason += f" (it was built for CUDA {torch.version.cuda}): {' '.join(str(error).split()).rstrip('.')}"
    return reason


def _was_given_gpu(root: Path) -> bool:
    """Goes by device nodes, since /proc and /sys also show a container the GPUs that it was not given."""
    first_visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    if not (first_visible.isdigit() or first_visible.startswith(("GPU-", "MIG-"))):
        return False  # CUDA ends the list at an entry such as "", "-1" or Slurm's "NoDevFiles"
    nodes = list(root.glob("dev/nvidia[0-9]*"))
    if (root / "usr/lib/wsl/lib/libcuda.so.1").exists():
        nodes += root.glob("dev/dxg")  # WSL has this one node for GPUs of every make
    return not all(map(_is_withheld, nodes))


def _is_withheld(node: Path) -> bool:
    """Whether a cgroup denies the device, as Slurm's does to a job that asked for no GPU."""
    try:
        os.close(os.open(node, os.O_RDONLY))
    except OSError as error:
        return error.errno == errno.EPERM  # a file's own permissions give EACCES
    return False
