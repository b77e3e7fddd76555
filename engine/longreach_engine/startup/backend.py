"""Resolving `auto` to a dtype and a set of kernels."""

import os
from dataclasses import replace
from importlib.util import find_spec

import torch

from longreach_engine.config import EngineConfig, ModelShape
from longreach_engine.errors import StartupError
from longreach_engine.execution.backend import Backend, CPUBackend
from longreach_engine.execution.fast_paths import ALL_FAST_PATHS, FastPaths
from longreach_engine.kernels.reference import ReferenceKernels
from longreach_engine.system.device import choose_device

_TRITON_MAX_HEAD_SIZE = 512


def choose_backend(
    config: EngineConfig, shape: ModelShape, threads: int, fast_paths: FastPaths = ALL_FAST_PATHS
) -> Backend:
    device = choose_device(config)
    if config.quantize == "fp8" and not has_fp8(config):
        raise StartupError("--quantize fp8 needs an Ada, Hopper or later GPU. Use --quantize int8.")
    if device == "cuda" or config.kernels == "triton":
        torch.set_num_threads(threads)
        return _triton_backend(config, shape, device, fast_paths)
    return _cpu_backend(config, shape, threads)


def has_fp8(config: EngineConfig) -> bool:
    if choose_device(config) == "cuda":
        return torch.cuda.get_device_capability() >= (8, 9)
    return config.kernels == "triton"


def reference_backend(config: EngineConfig, shape: ModelShape, threads: int) -> Backend:
    """`config` names its dtype."""
    torch.set_num_threads(threads)
    torch_dtype = getattr(torch, config.dtype)
    kernels = ReferenceKernels(shape, torch_dtype, config.kv_dtype == "int8")
    weight_size = config.weight_size(torch_dtype.itemsize)
    return CPUBackend(config.dtype, "reference", kernels, weight_size, _cpu_step_tokens(config))


def _cpu_step_tokens(config: EngineConfig) -> int:
    return config.max_step_tokens or max(2048, 2 * config.page_size)


def _cpu_backend(config: EngineConfig, shape: ModelShape, threads: int) -> Backend:
    # Imported late, because a GPU has no use for Numba.
    from longreach_engine.kernels.cpu.backend import NumbaKernels, unsupported_reason
    from longreach_engine.kernels.cpu.packing import WEIGHT_SIZE

    dtype = "bfloat16" if config.dtype == "auto" else config.dtype
    reason = unsupported_reason(shape) if dtype == "bfloat16" else f"they compute in bfloat16, not {dtype}"
    if config.kernels == "numba" and reason:
        raise StartupError(f"The Numba kernels cannot run this: {reason}. Use --kernels reference.")
    if config.kernels == "reference" or reason:
        return reference_backend(replace(config, dtype=dtype), shape, threads)
    numba = NumbaKernels(shape, threads, config.kv_dtype == "int8")
    return CPUBackend(dtype, "numba", numba, config.weight_size(WEIGHT_SIZE), _cpu_step_tokens(config))


def _triton_backend(config: EngineConfig, shape: ModelShape, device: str, fast_paths: FastPaths) -> Backend:
    if not find_spec("triton"):
        raise StartupError("The Triton kernels need the triton package. Install it, or use --device cpu.")
    if shape.head_size > _TRITON_MAX_HEAD_SIZE:
        raise StartupError(f"The head size, {shape.head_size}, is too large for the GPU. Use --device cpu.")
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if interpreted != (device == "cpu"):
        raise StartupError("The Triton kernels need either a GPU, or --device cpu with TRITON_INTERPRET=1.")
    if interpreted and config.dtype == "bfloat16":
        raise StartupError("Triton's interpreter multiplies bfloat16 wrongly. Use --dtype float32.")

    from longreach_engine.execution.gpu_backend import GPUBackend  # imports triton

    default_dtype = "float32" if interpreted else "bfloat16"
    dtype = default_dtype if config.dtype == "auto" else config.dtype
    return GPUBackend(config, shape, device, dtype, fast_paths)
