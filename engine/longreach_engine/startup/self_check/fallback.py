"""Choosing the fast paths that pass the self-check."""

import gc
import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial

import torch

from longreach_engine.config import EngineConfig, ModelShape, Quantization
from longreach_engine.errors import StartupError
from longreach_engine.execution.fast_paths import ALL_FAST_PATHS, FastPaths
from longreach_engine.memory_path import AnyPath
from longreach_engine.model.config import ModelConfig
from longreach_engine.startup.backend import has_fp8
from longreach_engine.startup.failures import describe
from longreach_engine.startup.self_check.captured_all_reduce import CapturedAllReduce
from longreach_engine.startup.self_check.comparison import Comparison
from longreach_engine.startup.self_check.tiny_model import tiny_config
from longreach_engine.system.process_groups import ParallelState

logger = logging.getLogger(__name__)


def choose_fast_paths(
    config: EngineConfig, folder: AnyPath, model: ModelConfig, shape: ModelShape, parallel: ParallelState
) -> FastPaths:
    """The fast paths that pass on every rank. Each rank checks its own GPU, on its `shape`."""
    logger.info("Checking the GPU on a tiny model. The first start compiles the kernels.")
    tiny = tiny_config(model, shape)
    comparisons = [
        Comparison(replace(config, quantize=each), folder, tiny) for each in _formats(config, model)
    ]

    def compare(paths: FastPaths) -> None:
        for comparison in comparisons:
            comparison.check(paths)

    def problem_with(paths: FastPaths) -> str | None:
        checks: list[Callable[[], None]] = [partial(compare, paths)]
        captures_all_reduces = config.tensor_parallel > 1 and config.context_parallel == 1
        if captures_all_reduces and paths.graphs and paths.tensor_parallel_graphs:
            all_reduce = CapturedAllReduce(parallel.tp_group)
            checks += [all_reduce.capture, all_reduce.check_replay]
        # The ranks vote after each check, since a replay would wait for ever for a rank with no graph.
        for check in checks:
            problem = _problem_in(check)
            if not parallel.batch_group.minimum(int(problem is None)):
                return problem or "It failed on another rank."
        return None

    if not problem_with(ALL_FAST_PATHS):
        return ALL_FAST_PATHS
    names = [field.name for field in fields(FastPaths)]
    chosen = FastPaths(**dict.fromkeys(names, False))
    if problem := _problem_in(partial(compare, chosen)):  # the heartbeat then stops the other ranks
        raise _refusal(problem)
    for name in names:
        candidate = replace(chosen, **{name: True})
        if problem := problem_with(candidate):
            logger.warning("Serving more slowly, without %s, which failed the self-check. %s", name, problem)
        else:
            chosen = candidate
    return chosen


def _formats(config: EngineConfig, model: ModelConfig) -> list[Quantization]:
    """A quantized checkpoint's weights are not here yet, so the tiny model takes our nearest formats."""
    formats, widths = {config.quantize}, model.quantization.bits if model.quantization else frozenset()
    if 8 in widths:
        formats |= {"int8", "fp8"} if has_fp8(config) else {"int8"}
    if any(bits < 16 and bits != 8 for bits in widths):
        formats.add("int4")
    return sorted(formats - {"none"} or formats)


def _problem_in(check: Callable[[], None]) -> str | None:
    """The error that the check raises, if any. This itself raises if the GPU can run nothing more."""
    on_gpu, problem = torch.cuda.is_initialized(), None
    try:
        # A capture that fails leaves its own stream as the current one, unless this restores it.
        with torch.cuda.stream(torch.cuda.current_stream()) if on_gpu else nullcontext():
            check()
    except Exception as error:
        problem = describe(error)
    if on_gpu:
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:  # after a fault, every CUDA call of the process raises
            raise _refusal(problem or describe(error)) from None
        gc.collect()
        torch.cuda.empty_cache()
    return problem


def _refusal(problem: str) -> StartupError:
    return StartupError(f"The GPU failed its self-check. {problem}")
