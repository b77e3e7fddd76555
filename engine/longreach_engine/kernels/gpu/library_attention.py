"""Running a prefill chunk's context through cuDNN or FlashAttention, which can be faster than Triton.

Every token of a chunk attends to the chunk's whole context, and the order of those keys does not matter.
So a *run* of consecutive page ids is unmasked attention over a slice of the KV cache, with no copy. Its
result is one more split-K partial. The libraries build a plan for each new shape, so runs and queries come
in a few fixed sizes, all warmed up at start-up.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from longreach_engine.config import PAGE_SIZE, ModelShape, pages_for
from longreach_engine.kernels.batch import AttentionMetadata
from longreach_engine.kernels.gpu.layout import LayerKV, Partials
from longreach_engine.kernels.gpu.split_k import Ints

MAX_RUNS = 4  # for one chunk, since each run costs a partial for every token
MAX_DEQUANTIZED_PAGES = 1024  # the longest run of int8 KV, which is copied for the library

# (queries, keys, values, scale=), each [1, heads, tokens, head size] -> (output, log-sum-exp, ...)
type AttentionOp = Callable[..., tuple[Any, ...]]


def attention_ops(device: torch.device) -> dict[str, AttentionOp]:
    """The ops behind torch's `scaled_dot_product_attention`, which does not return the log-sum-exp."""
    aten = torch.ops.aten
    if device.type == "cpu":
        return {"flash": aten._scaled_dot_product_flash_attention_for_cpu}
    cudnn = partial(aten._scaled_dot_product_cudnn_attention, attn_bias=None, compute_log_sumexp=True)
    return {"cudnn": cudnn, "flash": aten._scaled_dot_product_flash_attention}


def read_run(kv: LayerKV, slots: slice, dtype: torch.dtype) -> list[Tensor]:
    """The keys and the values in those slots: views of the cache, or dequantized copies."""
    runs = []
    for cache, scales in ((kv.k_cache, kv.k_scales), (kv.v_cache, kv.v_scales)):
        run = cache.flatten(0, 1)[slots]  # a view, in the uniform layout
        if scales is not None:
            run = torch.mul(run, scales.flatten(0, 1)[slots], out=torch.empty_like(run, dtype=dtype))
        runs.append(run)
    return runs


@dataclass(frozen=True)
class ChunkRuns:
    first_token: int  # in the batch
    num_tokens: int
    slot_ranges: list[slice]  # one for each run


class DividedAttention(NamedTuple):
    """A batch's attention, divided between the Triton kernel and a library."""

    remainder: AttentionMetadata  # what is left for Triton
    chunks: list[ChunkRuns]
    run_counts: Ints  # [all chunks of the batch]


@dataclass(frozen=True)
class AttentionLibrary:
    name: str
    op: AttentionOp
    query_sizes: tuple[int, ...] = (2048, 512)  # largest first
    min_run_pages: int = 64  # a run has this many pages, times a power of two
    max_run_pages: int = sys.maxsize

    @property
    def min_query_size(self) -> int:
        return self.query_sizes[-1]

    def run_sizes(self, max_pages: int) -> list[int]:
        """The sizes of run, in pages, up to `max_pages`. The largest is first."""
        powers = range((min(max_pages, self.max_run_pages) // self.min_run_pages).bit_length())
        return [self.min_run_pages << power for power in reversed(powers)]

    def take_runs(self, metadata: AttentionMetadata) -> DividedAttention:
        """Remove the longest runs from the page table of each chunk that is large enough for the library."""
        context_lens, table_offsets = metadata.context_lens.copy(), metadata.table_offsets.copy()
        tables, chunks, run_counts = [metadata.page_tables], [], np.zeros_like(context_lens)
        for chunk in np.flatnonzero(metadata.query_lens >= self.min_query_size * 3 // 4):
            context_len, query_len = int(context_lens[chunk]), int(metadata.query_lens[chunk])
            table = metadata.page_tables[table_offsets[chunk] :][: pages_for(context_len + query_len)]
            num_full_pages = context_len // PAGE_SIZE
            full_pages = np.sort(table[:num_full_pages])
            runs = sorted(self._find_runs(full_pages), key=len, reverse=True)[:MAX_RUNS]
            if not runs:
                continue
            taken = np.concatenate(runs)
            table_offsets[chunk] = sum(map(len, tables))
            tables += [np.delete(full_pages, full_pages.searchsorted(taken)), table[num_full_pages:]]
            context_lens[chunk] -= len(taken) * PAGE_SIZE
            run_counts[chunk] = len(runs)
            slot_ranges = [slice(run[0] * PAGE_SIZE, (run[-1] + 1) * PAGE_SIZE) for run in runs]
            chunks.append(ChunkRuns(int(metadata.query_lens[:chunk].sum()), query_len, slot_ranges))
        remainder = AttentionMetadata(
            context_lens, metadata.query_lens, table_offsets, np.concatenate(tables)
        )
        return DividedAttention(remainder, chunks, run_counts)

    def attend_runs(
        self, chunk: ChunkRuns, qkv: Tensor, kv: LayerKV, partials: Partials, partial_starts: Ints,
        shape: ModelShape,
    ) -> None:  # fmt: skip
        """Fill the last partials of each of the chunk's tokens, one for each run."""
        first, stop = chunk.first_token, chunk.first_token + chunk.num_tokens
        own_partials = slice(partial_starts[first], partial_starts[stop])
        outs, lses = (each[own_partials].unflatten(0, (chunk.num_tokens, -1)) for each in partials)
        queries = qkv[first:stop].unflatten(1, (-1, shape.head_size))[:, : shape.heads]
        batches = []
        for tokens, padded_size in self._query_batches(chunk.num_tokens):
            batch = queries[tokens]
            batches.append((tokens, functional.pad(batch, (0, 0, 0, 0, 0, padded_size - len(batch)))))
        for index, slots in enumerate(chunk.slot_ranges, start=-len(chunk.slot_ranges)):
            keys, values = read_run(kv, slots, qkv.dtype)
            for tokens, padded in batches:
                out, lse = self.attend(padded, keys, values, shape.softmax_scale)
                count = tokens.stop - tokens.start
                outs[tokens, index], lses[tokens, index] = out[:count], lse[:count]
            del keys, values  # so that only one run is dequantized at a time

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The inputs and the output are [tokens, heads, head size], and the log-sum-exp [tokens, heads]."""
        out, lse, *_ = self.op(*(each[None].transpose(1, 2) for each in (queries, keys, values)), scale=scale)
        return out[0].transpose(0, 1), lse.reshape(queries.shape[1], -1).T

    def _find_runs(self, sorted_pages: Ints) -> Iterator[Ints]:
        """Cut each stretch of consecutive page ids into runs of the fixed sizes."""
        gaps = np.flatnonzero(np.diff(sorted_pages) != 1) + 1
        bounds = np.concatenate(([0], gaps, [len(sorted_pages)]))
        for stretch in np.flatnonzero(np.diff(bounds) >= self.min_run_pages):
            pages = sorted_pages[bounds[stretch] : bounds[stretch + 1]]
            for size in self.run_sizes(len(pages)):
                while size <= len(pages):
                    yield pages[:size]
                    pages = pages[size:]

    def _query_batches(self, num_tokens: int) -> Iterator[tuple[slice, int]]:
        """Cut a chunk's tokens into the fixed sizes. Only the last batch may need padding to its size."""
        start = 0
        while start < num_tokens:
            fitting = (size for size in self.query_sizes if start + size <= num_tokens)
            size = next(fitting, self.min_query_size)
            yield slice(start, min(start + size, num_tokens)), size
            start += size
