"""The self-check's requests, which between them take every path of the GPU backend."""

import random
from array import array
from contextlib import suppress
from dataclasses import replace
from typing import cast

from longreach_engine.core import EngineCore
from longreach_engine.errors import StartupError
from longreach_engine.execution.gpu_backend import GPUBackend
from longreach_engine.execution.gpu_runner import GPURunner
from longreach_engine.kernels.gpu.kv_cache import TritonKVCache
from longreach_engine.kernels.gpu.library_attention import AttentionLibrary
from longreach_engine.messages import MAX_LOGPROBS, Logprobs, Output, Request, Sampling
from longreach_engine.plan import PageStorage
from longreach_engine.startup.model import LoadedModel

STEP_TOKENS = 320  # too many for a CUDA graph, so a full step is eager
WINDOW, LIMIT = 400, 800  # every prompt lies past the window, where the position rule applies
_DOCUMENT_TOKENS = 444  # one reply on it crosses into a new page
_LIBRARY_QUERIES, _LIBRARY_RUN_PAGES = 256, 4  # small enough that a chunk here goes to a library

_GREEDY = Sampling(7, temperature=0, ignore_eos=True, logprobs=MAX_LOGPROBS)
_SAMPLED = replace(_GREEDY, temperature=1, top_k=5, top_p=0.9, seed=0)

type Tokens = tuple[int, ...]
type Job = tuple[Tokens, Sampling]


def run_workload(core: EngineCore, model: LoadedModel, offloads: bool) -> dict[Tokens, Logprobs]:
    """The logprobs after each context. `offloads` is whether the real engine will copy pages to the host."""
    rng = random.Random(0)

    def tokens(count: int) -> Tokens:
        return tuple(rng.choices(range(core.info.vocabulary), k=count))

    document = tokens(_DOCUMENT_TOKENS)

    def questions() -> list[Job]:
        """Decodes on a shared prefix: beside a prefill in an eager step and in a graph, and then alone."""
        short = [
            (document + tokens(2), _GREEDY),
            (document + tokens(9), _SAMPLED),
            (document + tokens(30), replace(_SAMPLED, max_tokens=4, repetition_penalty=1.5)),
            (document + tokens(17), replace(_SAMPLED, max_tokens=6)),
        ]
        fills_a_step, one_token = document + tokens(STEP_TOKENS - len(short)), replace(_GREEDY, max_tokens=1)
        return [*short, (fills_a_step, one_token), (fills_a_step + tokens(20), one_token)]

    # A prefill's chunks, first eager and then in a graph, and decodes whose context is split.
    logprobs = _logprobs_by_context(core, [(document, _GREEDY)])
    kv_cache = model.runner.kv_cache
    if offloads:
        _offload_and_restore(kv_cache.pages, core.info.pages)
    if not (libraries := _libraries_that_run(model)):
        return logprobs | _logprobs_by_context(core, questions())
    for library in libraries:
        cast(TritonKVCache, kv_cache).library = library
        logprobs |= _logprobs_by_context(core, questions())
    return logprobs


def generate(core: EngineCore, jobs: list[Job]) -> list[list[Output]]:
    replies: list[list[Output]] = [[] for _ in jobs]
    for request_id, (prompt, sampling) in enumerate(jobs):
        core.scheduler.add(Request(request_id, array("i", prompt), sampling))
    while not core.scheduler.idle:
        report = core.step()
        if report.failures:
            raise StartupError(f"A step failed: {report.failures[0].error}")
        for output in report.outputs:
            replies[output.request_id].append(output)
    return replies


def _logprobs_by_context(core: EngineCore, jobs: list[Job]) -> dict[Tokens, Logprobs]:
    """Each output's logprobs, under the tokens before it. This also checks the sampler."""
    by_context = {}
    for (context, sampling), outputs in zip(jobs, generate(core, jobs), strict=True):
        for output in outputs:
            assert output.logprobs
            _, lowest_allowed = output.logprobs.top[(sampling.top_k or 1) - 1]
            if sampling.repetition_penalty == 1 and output.logprobs.chosen < lowest_allowed:
                raise StartupError("The sampling kernel chose a token that its settings rule out.")
            by_context[context] = output.logprobs
            context += (output.token,)
    return by_context


def _offload_and_restore(storage: PageStorage, pages: int) -> None:
    """Each page is overwritten on the device in between, so a wrong copy changes the logprobs after it."""
    on_host = [storage.read(page) for page in range(pages)]
    for page in range(1, pages):
        storage.copy(0, page)
    storage.fence()
    for page, data in enumerate(on_host):
        storage.write(page, data)


def _libraries_that_run(model: LoadedModel) -> list[AttentionLibrary]:
    """Those of cuDNN and FlashAttention that autotuning may choose, resized for short prompts."""
    backend, runner, shape = model.backend, model.runner, model.shape
    if not (isinstance(backend, GPUBackend) and isinstance(runner, GPURunner)):
        return []
    if not isinstance(runner.kv_cache, TritonKVCache):
        return []
    keys, values = runner.kv_cache.first_pages(_LIBRARY_RUN_PAGES)
    queries = keys.new_zeros(_LIBRARY_QUERIES, shape.heads, shape.head_size)
    libraries = []
    for library in backend.usable_libraries(runner.kv_cache):
        with suppress(RuntimeError):  # it lacks this device, dtype or head size, as autotuning will report
            library.attend(queries, keys, values, shape.softmax_scale)
            libraries.append(
                replace(library, query_sizes=(_LIBRARY_QUERIES,), min_run_pages=_LIBRARY_RUN_PAGES)
            )
    return libraries
