"""Autotuning prefill attention at start-up: timing cuDNN and FlashAttention against Triton on this GPU."""

import logging
import time
from collections.abc import Callable

import numpy as np
from torch import Tensor

from longreach_engine.config import PAGE_SIZE, pages_for
from longreach_engine.kernels.batch import AttentionMetadata, Batch
from longreach_engine.kernels.gpu.kv_cache import TritonKVCache
from longreach_engine.kernels.gpu.library_attention import AttentionLibrary

_CONTEXT_RUNS = 4  # the trial's context, in runs of the smallest size
_REPEATS = 3
_TOLERANCE = 0.02  # relative; several times the error of rounding to bfloat16

_log = logging.getLogger(__name__)


def fastest_library(
    kv_cache: TritonKVCache, candidates: list[AttentionLibrary], query_len: int, limit: int
) -> AttentionLibrary | None:
    """The fastest candidate that agrees with Triton, warmed up, or None if Triton is faster.

    The trial is one chunk of `query_len` tokens. It overwrites some KV, and sets `kv_cache.library`.
    """
    if not candidates:
        return None
    max_pages, min_run_pages = limit // PAGE_SIZE, candidates[0].min_run_pages
    context_pages = min(max_pages - pages_for(query_len), _CONTEXT_RUNS * min_run_pages)
    if context_pages < min_run_pages or query_len < candidates[0].min_query_size:
        return None  # no chunk would be large enough for a library
    batch, qkv = _random_prefill(kv_cache, context_pages * PAGE_SIZE, query_len)

    def trial(library: AttentionLibrary | None) -> tuple[Tensor, float]:
        kv_cache.library = library
        context = kv_cache.bind(batch)
        return _timed(lambda: context.attend(0, qkv))

    expected, best_seconds = trial(None)
    fastest = None
    for library in candidates:
        try:
            result, seconds = trial(library)
            agrees = (result - expected).norm() <= _TOLERANCE * expected.norm()  # false for NaN too
            if not agrees:
                _log.warning(
                    "%s attention disagrees with Triton's on this device, and is not used.", library.name
                )
            elif seconds < best_seconds:
                _warm_up(library, kv_cache, max_pages)
                fastest, best_seconds = library, seconds
        except RuntimeError as error:  # each library supports only some devices, dtypes and head sizes
            _log.info("%s attention cannot run this model: %s", library.name, error)
    return fastest


def _random_prefill(kv_cache: TritonKVCache, context_len: int, query_len: int) -> tuple[Batch, Tensor]:
    """Fill the first pages of layer 0 with noise. Returns a batch of one chunk on them, and its qkv."""
    shape, pages, length = kv_cache.shape, kv_cache.pages, context_len + query_len
    if pages.scales is None:
        pages.kv[0, :, :length].normal_()
    else:
        pages.kv[0, :, :length].random_(-127, 128)
        pages.scales[0, :, :length].uniform_(0.01, 0.02)
    width = (shape.heads + 2 * shape.kv_heads) * shape.head_size
    qkv = pages.kv.new_empty(query_len, width, dtype=pages.dtype).normal_()
    metadata = AttentionMetadata(
        context_lens=np.array([context_len], np.int32),
        query_lens=np.array([query_len], np.int32),
        table_offsets=np.zeros(1, np.int32),
        page_tables=np.arange(pages_for(length), dtype=np.int32),
    )
    ropes = 1 + max(shape.kind(layer).rope for layer in range(shape.layers))
    zeros, no_angles = np.zeros(query_len, np.int32), np.zeros((ropes, 0, 0), np.float32)
    return Batch(zeros, zeros, no_angles, no_angles, metadata, num_logits=metadata.query_lens), qkv


def _timed(work: Callable[[], Tensor]) -> tuple[Tensor, float]:
    """The result of a first call, and the best time of the next few."""
    result, times = work().float(), []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        work()[0, 0].item()  # reading a value waits for the device
        times.append(time.perf_counter() - started)
    return result, min(times)


def _warm_up(library: AttentionLibrary, kv_cache: TritonKVCache, max_pages: int) -> None:
    """Call the library on every shape that it will meet, so that no request waits for it to plan one."""
    shape = kv_cache.shape
    for pages in library.run_sizes(max_pages):
        keys, values = kv_cache.first_pages(pages)
        for query_size in library.query_sizes:
            queries = keys.new_zeros(query_size, shape.heads, shape.head_size)
            library.attend(queries, keys, values, shape.softmax_scale)
