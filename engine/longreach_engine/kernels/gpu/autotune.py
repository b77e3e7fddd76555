"""Deciding at start-up, on the device at hand, whether a library's attention beats ours."""

import logging
import time
from collections.abc import Callable

import numpy as np
from torch import Tensor

from longreach_engine.config import PAGE_SIZE, pages_for
from longreach_engine.kernels.batch import AttentionMetadata, Batch
from longreach_engine.kernels.gpu.kv_cache import TritonKVCache
from longreach_engine.kernels.gpu.library import Library

_PAST_RUNS = 4  # the trial's past, in runs of the least size
_TOLERANCE = 0.02  # relative; several times what rounding to bfloat16 explains

_log = logging.getLogger(__name__)


def _timed(work: Callable[[], Tensor]) -> tuple[Tensor, float]:
    result, times = work().float(), []
    for _ in range(3):
        started = time.perf_counter()
        work()[0, 0].item()  # reading a value waits for the device
        times.append(time.perf_counter() - started)
    return result, min(times)


def fastest_library(
    memory: TritonKVCache, candidates: list[Library], tokens: int, limit: int
) -> Library | None:
    """Race on a chunk of `tokens`, and plan every shape that the winner will meet. Overwrites some KV."""
    if not candidates:
        return None
    shape, kv, pages = memory.shape, memory.pages.kv[0], limit // PAGE_SIZE
    past = min(pages - pages_for(tokens), _PAST_RUNS * candidates[0].least_pages)
    if past < candidates[0].least_pages or tokens < candidates[0].query_sizes[-1]:
        return None
    kv[:, : past * PAGE_SIZE + tokens].normal_()
    qkv = kv.new_empty(tokens, (shape.heads + 2 * shape.kv_heads) * shape.head_size).normal_()
    start, count, offset = np.array([[past * PAGE_SIZE], [tokens], [0]], np.int32)
    metadata, rows = (
        AttentionMetadata(start, count, offset, np.arange(pages, dtype=np.int32)),
        np.zeros(tokens, np.int32),
    )
    batch = Batch(rows, rows, np.zeros(0, np.float32), np.zeros(0, np.float32), metadata, count)

    def trial(library: Library | None) -> tuple[Tensor, float]:
        memory.library = library
        step = memory.bind(batch)
        return _timed(lambda: step.attend(0, qkv))

    (ours, best), winner = trial(None), None
    for library in candidates:
        try:
            theirs, seconds = trial(library)
            if not (theirs - ours).norm() <= _TOLERANCE * ours.norm():
                _log.warning(
                    "%s attention disagrees with Triton's on this device, and is not used.", library.name
                )
            elif seconds < best:
                for size in library.query_sizes:
                    for run in library.run_sizes(pages):
                        library.call(
                            kv.new_zeros(size, shape.heads, shape.head_size),
                            kv[:, : run * PAGE_SIZE],
                            shape.softmax_scale,
                        )
                best, winner = seconds, library
        except RuntimeError as error:  # each supports only some devices, types and head sizes
            _log.info("%s attention cannot run this model: %s", library.name, error)
    return winner
