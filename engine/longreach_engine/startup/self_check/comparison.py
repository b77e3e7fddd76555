"""Comparing the device's logprobs with the reference kernels', on the self-check's workload.

The exact answer is the reference kernels' in float32. The same kernels with the real dtype and KV type show
how much error those bring, and the device may have a few times as much.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple, cast

import torch

from longreach_engine.config import DType, EngineConfig, ModelShape, pages_for
from longreach_engine.core import EngineCore
from longreach_engine.errors import StartupError
from longreach_engine.execution.backend import Backend
from longreach_engine.execution.fast_paths import FastPaths
from longreach_engine.layout import kv_layout
from longreach_engine.memory_path import AnyPath
from longreach_engine.messages import MAX_LOGPROBS, Logprobs, Sampling
from longreach_engine.model.config import ModelConfig
from longreach_engine.startup.backend import choose_backend, reference_backend
from longreach_engine.startup.core import build_core
from longreach_engine.startup.model import LoadedModel, build_model
from longreach_engine.startup.self_check.tiny_model import RandomWeights
from longreach_engine.startup.self_check.workload import LIMIT, STEP_TOKENS, Tokens, generate, run_workload
from longreach_engine.system.process_groups import SINGLE_RANK

_ERROR_RATIO = 3  # times the reference kernels' own error
_W8A8_ERROR_RATIO = 2  # times the error of 8-bit weights, which is about that of 8-bit activations
_ERROR_FLOOR = 1e-3  # for float32, where the reference kernels have none


class Disagreement(NamedTuple):
    """The distance from the exact logprobs, at the worst position."""

    found: float
    allowed: float


class Comparison:
    def __init__(self, config: EngineConfig, folder: AnyPath, model: ModelConfig) -> None:
        self._folder, self._model = folder, model
        self._offloads = bool(config.host_cache or config.cache_dir)
        layout = kv_layout(model.shape, torch.float32.itemsize, quantized=False)
        state_pages = layout.state.pages if layout.state else 0
        pages = 4 * pages_for(LIMIT) * (state_pages + sum(group.pages for group in layout.attention))
        self._config = replace(
            config,
            adapter=None,
            speculation="none",
            context_parallel=1,
            tensor_parallel=1,
            max_context=LIMIT,
            kv_memory=pages * layout.page_bytes,
            host_cache=None,
            cache_dir=None,
            cache_size=None,
            step_time=3600,  # so that the steps do not depend on the machine's speed
            max_step_tokens=STEP_TOKENS,
            max_running=8,
        )

    def check(self, paths: FastPaths) -> None:
        """W8A8's wide tolerance could hide another kernel's fault, so the others first run without it."""
        trials = [replace(paths, native_8bit=False), paths] if self._quantizes_activations(paths) else [paths]
        for found, allowed in map(self.measure, trials):
            if not found <= allowed:
                raise StartupError(
                    f"Logprobs differ from the reference's by {found:.2g}, where {allowed:.2g} is allowed."
                )

    def measure(self, paths: FastPaths) -> Disagreement:
        with _no_logs():
            core, model = self._start(self._config, partial(choose_backend, fast_paths=paths))
            on_device = run_workload(core, model, self._offloads)
            reference = partial(self._reference, list(on_device))
            exact_config = replace(self._config, dtype="float32", kv_dtype="auto")
            exact = reference(exact_config)

            def error_of(logprobs: Iterable[Logprobs]) -> float:
                return max(map(_distance, logprobs, exact))

            rounded = reference(replace(self._config, dtype=cast(DType, core.info.dtype)))
            allowed = _ERROR_FLOOR + _ERROR_RATIO * error_of(rounded)
            if self._quantizes_activations(paths):
                allowed += _W8A8_ERROR_RATIO * error_of(reference(replace(exact_config, quantize="none")))
        return Disagreement(error_of(on_device.values()), allowed)

    def _quantizes_activations(self, paths: FastPaths) -> bool:
        return paths.native_8bit and self._config.quantize in ("int8", "fp8")

    def _reference(self, contexts: list[Tokens], config: EngineConfig) -> list[Logprobs]:
        """The logprobs after each context. The prefix cache keeps this to one pass over the text."""
        core, _ = self._start(config, reference_backend)
        sampling = Sampling(1, temperature=0, logprobs=MAX_LOGPROBS)
        replies = generate(core, [(context, sampling) for context in contexts])
        return [output.logprobs for (output,) in replies if output.logprobs]

    def _start(
        self, config: EngineConfig, make_backend: Callable[[EngineConfig, ModelShape, int], Backend]
    ) -> tuple[EngineCore, LoadedModel]:
        weights = RandomWeights(self._model.norm_offset)
        model = build_model(config, SINGLE_RANK, self._folder, lambda *_: weights, self._model, make_backend)
        core = replace(build_core(config, model), runner=model.runner)  # with no isolation to hide an error
        return core, model


def _distance(first: Logprobs, second: Logprobs) -> float:
    """The root mean square over the likeliest tokens of each. A token that a list lacks is below its last."""
    differences = []
    for own, other in ((first.top, second.top), (second.top, first.top)):
        listed, (_, last) = dict(other), other[-1]
        differences += [value - listed.get(token, min(value, last)) for token, value in own]
    return math.sqrt(fmean(difference**2 for difference in differences))


@contextmanager
def _no_logs() -> Iterator[None]:
    """The tiny model's start-up lines would pass for the real one's."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
