"""Turning `auto` into a device, a number type and a set of kernels."""

from dataclasses import dataclass
from typing import Any

import torch

from longreach_engine import host
from longreach_engine.config import EngineConfig, ModelShape
from longreach_engine.errors import StartupError
from longreach_engine.kernels.cpu.backend import NumbaKernels, misfit
from longreach_engine.kernels.interface import Kernels
from longreach_engine.kernels.reference import ReferenceKernels


@dataclass(frozen=True)
class Backend:
    device: str
    dtype: str
    name: str
    kernels: Kernels[Any]

    @property
    def number_size(self) -> int:
        return int(getattr(torch, self.dtype).itemsize)


def choose_backend(config: EngineConfig, shape: ModelShape) -> Backend:
    dtype = "bfloat16" if config.dtype == "auto" else config.dtype
    threads = config.threads or host.usable_cores()
    obstacle = misfit(shape) if dtype == "bfloat16" else f"they compute in bfloat16, not {dtype}"
    if config.kernels == "numba" and obstacle:
        raise StartupError(f"The Numba kernels cannot run this: {obstacle}. Use --kernels reference.")
    if config.kernels == "reference" or obstacle:
        torch.set_num_threads(threads)
        return Backend("cpu", dtype, "reference", ReferenceKernels(shape, getattr(torch, dtype)))
    return Backend("cpu", dtype, "numba", NumbaKernels(shape, threads))
