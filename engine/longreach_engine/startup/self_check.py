"""The GPU's self-check: a tiny random model runs on the device, and is compared with the reference kernels.

The exact answer is the reference kernels' in float32. The same kernels with the real dtype and KV type show
how much error those bring, and the device may have a few times as much.
"""

import gc
import logging
import math
import random
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, cast

import torch

from longreach_engine.config import DType, EngineConfig, ModelShape, pages_for
from longreach_engine.core import EngineCore
from longreach_engine.errors import StartupError
from longreach_engine.execution.backend import Backend
from longreach_engine.execution.fast_paths import ALL_FAST_PATHS, FastPaths
from longreach_engine.messages import MAX_LOGPROBS, Logprobs, Output, Request, Sampling
from longreach_engine.model.config import ModelConfig
from longreach_engine.startup.backend import choose_backend, reference_backend
from longreach_engine.startup.core import build_core
from longreach_engine.startup.failures import describe
from longreach_engine.startup.model import build_model
from longreach_engine.startup.tiny_model import RandomWeights, tiny_config
from longreach_engine.system.process_groups import SINGLE_RANK, ProcessGroup

logger = logging.getLogger(__name__)

_DOCUMENT_TOKENS = 444  # one reply on it crosses into a new page
_STEP_TOKENS = 256
_LIMIT = 1024
_TOP_K = 5
_ERROR_RATIO = 3  # times the reference kernels' own error
_W8A8_ERROR_RATIO = 2  # times the error of 8-bit weights, which is about that of 8-bit activations
_ERROR_FLOOR = 1e-3  # for float32, where the reference kernels have none

Tokens = tuple[int, ...]
Job = tuple[Tokens, Sampling]


def choose_fast_paths(
    config: EngineConfig, folder: Path, model: ModelConfig, shape: ModelShape, ranks: ProcessGroup
) -> FastPaths:
    """The fast paths that pass on every rank. Each rank checks its own GPU, on its `shape`."""
    logger.info("Checking the GPU on a tiny model. The first start compiles the kernels.")
    check = SelfCheck(config, folder, tiny_config(model, shape))

    def problem_with(paths: FastPaths) -> str | None:
        problem = check.problem_with(paths)
        return None if ranks.minimum(int(problem is None)) else problem or "It failed on another rank."

    if not problem_with(ALL_FAST_PATHS):
        return ALL_FAST_PATHS
    names = [field.name for field in fields(FastPaths)]
    chosen = FastPaths(**dict.fromkeys(names, False))
    if problem := check.problem_with(chosen):  # this stops every rank
        raise StartupError(f"The GPU failed its self-check. {problem}")
    for name in names:
        candidate = replace(chosen, **{name: True})
        if problem := problem_with(candidate):
            logger.warning("Serving more slowly, without %s, which failed the self-check. %s", name, problem)
        else:
            chosen = candidate
    return chosen


class Disagreement(NamedTuple):
    """The distance from the exact logprobs, at the worst position."""

    found: float
    allowed: float


class SelfCheck:
    def __init__(self, config: EngineConfig, folder: Path, model: ModelConfig) -> None:
        self._folder, self._model = folder, model
        self._config = replace(
            config,
            adapter=None,
            speculation="none",
            context_parallel=1,
            tensor_parallel=1,
            max_context=_LIMIT,
            kv_memory=2 * pages_for(_LIMIT) * model.shape.page_bytes(torch.float32.itemsize, quantized=False),
            host_cache=None,
            cache_dir=None,
            cache_size=None,
            step_time=3600,  # so that the steps do not depend on the machine's speed
            max_step_tokens=_STEP_TOKENS,
            max_running=8,
        )

    def problem_with(self, paths: FastPaths) -> str | None:
        """What goes wrong with these paths, if anything. It raises if the GPU can run nothing more."""
        on_gpu = torch.cuda.is_initialized()
        try:
            # A capture that fails leaves its own stream as the current one, unless this restores it.
            with torch.cuda.stream(torch.cuda.current_stream()) if on_gpu else nullcontext():
                problem = self._wrong_answer(paths)
        except Exception as error:
            problem = describe(error)
        if on_gpu:
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:  # after a fault, every CUDA call of the process raises
                raise StartupError(f"The GPU failed its self-check. {problem or describe(error)}") from None
            gc.collect()
            torch.cuda.empty_cache()
        return problem

    def measure(self, paths: FastPaths) -> Disagreement:
        with _no_logs():
            core = self._start(self._config, partial(choose_backend, fast_paths=paths))
            on_device: dict[Tokens, Logprobs] = {}
            for jobs in _workload(self._model.shape.vocab_size):
                for (prompt, sampling), outputs in zip(jobs, _generate(core, jobs), strict=True):
                    on_device |= _by_context(prompt, sampling, outputs)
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
        return paths.native_8bit and self._config.quantize != "none"

    def _wrong_answer(self, paths: FastPaths) -> str | None:
        """W8A8's wide tolerance could hide another kernel's fault, so the others first run without it."""
        trials = [replace(paths, native_8bit=False), paths] if self._quantizes_activations(paths) else [paths]
        for found, allowed in map(self.measure, trials):
            if not found <= allowed:
                return f"Logprobs differ from the reference's by {found:.2g}, where {allowed:.2g} is allowed."
        return None

    def _reference(self, contexts: list[Tokens], config: EngineConfig) -> list[Logprobs]:
        """The logprobs after each context. The prefix cache keeps this to one pass over the text."""
        core = self._start(config, reference_backend)
        sampling = Sampling(1, temperature=0, logprobs=MAX_LOGPROBS)
        replies = _generate(core, [(context, sampling) for context in contexts])
        return [output.logprobs for (output,) in replies if output.logprobs]

    def _start(
        self, config: EngineConfig, make_backend: Callable[[EngineConfig, ModelShape, int], Backend]
    ) -> EngineCore:
        weights = RandomWeights(self._model.norm_offset)
        model = build_model(config, SINGLE_RANK, self._folder, lambda *_: weights, self._model, make_backend)
        return replace(build_core(config, model), runner=model.runner)  # with no isolation to hide an error


def _workload(vocabulary: int) -> list[list[Job]]:
    """Batches of requests, which run one after another."""
    rng = random.Random(0)

    def tokens(count: int) -> Tokens:
        return tuple(rng.choices(range(vocabulary), k=count))

    greedy = Sampling(6, temperature=0, ignore_eos=True, logprobs=MAX_LOGPROBS)
    sampled = replace(greedy, temperature=1, top_k=_TOP_K, top_p=0.9, seed=0)
    document = tokens(_DOCUMENT_TOKENS)
    return [
        [(document, greedy)],  # a chunked prefill, and then decodes whose context is split
        [  # decodes on a shared prefix: first in an eager step beside a prefill, and then in padded graphs
            (document + tokens(2), greedy),
            (document + tokens(9), sampled),
            (document + tokens(30), replace(sampled, max_tokens=4, repetition_penalty=1.5)),
            (document + tokens(17), replace(sampled, max_tokens=5)),
            (tokens(_STEP_TOKENS), replace(greedy, max_tokens=3)),
        ],
    ]


def _generate(core: EngineCore, jobs: list[Job]) -> list[list[Output]]:
    replies: list[list[Output]] = [[] for _ in jobs]
    for request_id, (prompt, sampling) in enumerate(jobs):
        core.scheduler.add(Request(request_id, array("i", prompt), sampling))
    while not core.scheduler.idle:
        report = core.step()
        if report.failures:
            raise report.failures[0].error
        for output in report.outputs:
            replies[output.request_id].append(output)
    return replies


def _by_context(prompt: Tokens, sampling: Sampling, outputs: list[Output]) -> dict[Tokens, Logprobs]:
    """Each output's logprobs, under the tokens before it. This also checks the sampler."""
    by_context, context = {}, prompt
    for output in outputs:
        assert output.logprobs
        _, lowest_allowed = output.logprobs.top[(sampling.top_k or 1) - 1]
        if sampling.repetition_penalty == 1 and output.logprobs.chosen < lowest_allowed:
            raise StartupError("The sampling kernel chose a token that its settings rule out.")
        by_context[context] = output.logprobs
        context += (output.token,)
    return by_context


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
