"""Turning `auto` into a device, a number type and a set of kernels."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Protocol

import torch

from longreach_engine import host
from longreach_engine.config import PAGE_SIZE, EngineConfig, ModelShape
from longreach_engine.errors import StartupError
from longreach_engine.execution.capacity import Capacity, Memory
from longreach_engine.execution.runner import HostRunner, Runner
from longreach_engine.kernels.interface import Kernels
from longreach_engine.kernels.reference import ReferenceKernels
from longreach_engine.model.decoder import Decoder
from longreach_engine.plan import Chunk
from longreach_engine.positions.angles import Angles

_TRITON_HEAD_SIZE = 256  # at most


class Backend(Protocol):
    device: str
    dtype: str
    name: str
    weight_size: float  # the bytes that a weight takes
    step_tokens: int  # at most; this bounds the memory of activations
    granule: int  # long chunks run best at multiples of this
    runs_ahead: bool  # whether a decode may start before it is planned

    @property
    def kernels(self) -> Kernels[Any]: ...

    def memory(self) -> Memory:
        """Before the weights are loaded."""

    def measure(self, decoder: Decoder[Any], angles: Angles, memory: Memory) -> Memory:
        """Correct that first estimate, now that the model can run."""

    def runner(self, decoder: Decoder[Any], angles: Angles, capacity: Capacity) -> Runner:
        """Set the KV memory aside, and warm up."""


@dataclass
class HostBackend:
    dtype: str
    name: str
    kernels: Kernels[Any]
    weight_size: float
    step_tokens: int
    device: str = "cpu"
    granule: int = 1
    runs_ahead: bool = False

    def memory(self) -> Memory:
        return Memory.of_host(host.free_memory())

    def measure(self, decoder: Decoder[Any], angles: Angles, memory: Memory) -> Memory:
        return memory

    def runner(self, decoder: Decoder[Any], angles: Angles, capacity: Capacity) -> Runner:
        runner = HostRunner(decoder, self.kernels.kv_memory(capacity.pages, angles.grouping), angles)
        # One step compiles or loads every kernel. Nobody holds its page yet.
        runner.run([Chunk.blank(PAGE_SIZE // 2)])
        return runner


def choose_backend(config: EngineConfig, shape: ModelShape, threads: int) -> Backend:
    device = choose_device(config)
    has_fp8 = torch.cuda.get_device_capability() >= (8, 9) if device == "cuda" else config.kernels == "triton"
    if config.quantize == "fp8" and not has_fp8:
        raise StartupError("--quantize fp8 needs an Ada, Hopper or later GPU. Use --quantize int8.")
    if device == "cuda" or config.kernels == "triton":
        torch.set_num_threads(threads)
        return _triton_backend(config, shape, device)

    from longreach_engine.kernels.cpu.backend import NumbaKernels, misfit  # a GPU has no use for Numba
    from longreach_engine.kernels.cpu.packing import WEIGHT_SIZE

    dtype = "bfloat16" if config.dtype == "auto" else config.dtype
    step_tokens = config.max_step_tokens or max(2048, 2 * config.page_size)
    quantized = config.kv_dtype == "int8"
    obstacle = misfit(shape) if dtype == "bfloat16" else f"they compute in bfloat16, not {dtype}"
    if config.kernels == "numba" and obstacle:
        raise StartupError(f"The Numba kernels cannot run this: {obstacle}. Use --kernels reference.")
    if config.kernels == "reference" or obstacle:
        torch.set_num_threads(threads)
        number = getattr(torch, dtype)
        kernels = ReferenceKernels(shape, number, quantized)
        return HostBackend(dtype, "reference", kernels, config.weight_size(number.itemsize), step_tokens)
    weight_size = config.weight_size(WEIGHT_SIZE)
    return HostBackend(dtype, "numba", NumbaKernels(shape, threads, quantized), weight_size, step_tokens)


def choose_device(config: EngineConfig) -> str:
    if config.device == "cpu":
        return "cpu"
    if config.kernels in ("numba", "reference"):
        obstacle = f"the {config.kernels} kernels run on a CPU"
    elif not torch.cuda.is_available():
        obstacle = f"torch {torch.__version__} finds no CUDA device"
    elif torch.cuda.get_device_capability() < (8, 0):
        obstacle = f"the {torch.cuda.get_device_name()} is older than Ampere"
    else:
        return "cuda"
    if config.device == "cuda":
        raise StartupError(f"--device cuda cannot work: {obstacle}. Use --device cpu.")
    return "cpu"


def _triton_backend(config: EngineConfig, shape: ModelShape, device: str) -> Backend:
    if not find_spec("triton"):
        raise StartupError("The Triton kernels need the triton package. Install it, or use --device cpu.")
    if shape.head_size > _TRITON_HEAD_SIZE:
        raise StartupError(f"The head size, {shape.head_size}, is too large for the GPU. Use --device cpu.")
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if interpreted != (device == "cpu"):
        raise StartupError("The Triton kernels need either a GPU, or --device cpu with TRITON_INTERPRET=1.")
    if interpreted and config.dtype == "bfloat16":
        raise StartupError("Triton's interpreter multiplies bfloat16 wrongly. Use --dtype float32.")

    from longreach_engine.execution.device_backend import DeviceBackend  # imports triton

    automatic = "float32" if interpreted else "bfloat16"
    return DeviceBackend(config, shape, device, automatic if config.dtype == "auto" else config.dtype)
