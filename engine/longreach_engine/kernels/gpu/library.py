"""Handing a long chunk's past to cuDNN or FlashAttention, which can outrun Triton on plain tensors.

Every token of a chunk sees all of its past, in any order. So any *run* of consecutive page ids is
an unmasked attention over a slice of the KV memory, with no copy. Libraries plan anew for each
shape, so runs and queries come in a few fixed sizes, all planned at start-up.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.kernels.batch import AttentionMetadata
from longreach_engine.kernels.gpu.attention import Partials
from longreach_engine.kernels.gpu.tasks import Ints

MAX_RUNS = 4  # for a chunk; each costs a partial for every token

# Takes queries, keys and values of [1, heads, tokens, size], and `scale`; returns the output and its
# log-sum-exp first.
Operation = Callable[..., tuple[Any, ...]]


def operations(device: torch.device) -> dict[str, Operation]:
    aten = torch.ops.aten
    if device.type == "cpu":
        return {"flash": aten._scaled_dot_product_flash_attention_for_cpu}
    cudnn = partial(aten._scaled_dot_product_cudnn_attention, attn_bias=None, compute_log_sumexp=True)
    return {"cudnn": cudnn, "flash": aten._scaled_dot_product_flash_attention}


@dataclass(frozen=True)
class Past:
    """The runs of one chunk."""

    first_token: int
    tokens: int
    runs: list[slice]  # of slots


@dataclass(frozen=True)
class Library:
    name: str
    operation: Operation
    query_sizes: tuple[int, ...] = (2048, 512)  # largest first
    least_pages: int = 64  # a run is this times a power of two

    def run_sizes(self, pages: int) -> list[int]:
        """Those that fit in `pages` pages, largest first."""
        return [
            self.least_pages << power for power in reversed(range((pages // self.least_pages).bit_length()))
        ]

    def carve(self, metadata: AttentionMetadata) -> tuple[AttentionMetadata, list[Past], Ints]:
        """Take runs out of long chunks' page tables. Returns what is left, the runs, and their counts."""
        starts, offsets, tables = (
            metadata.context_lens.copy(),
            metadata.table_offsets.copy(),
            [metadata.page_tables],
        )
        pasts, run_counts = [], np.zeros_like(starts)
        for span in np.flatnonzero(metadata.query_lens >= self.query_sizes[-1] * 3 // 4):
            table = metadata.page_tables[offsets[span] :]
            count = int(metadata.query_lens[span])
            behind = starts[span] // PAGE_SIZE
            past = np.sort(table[:behind])
            runs = sorted(self._runs(past), key=lambda run: run.start - run.stop)[:MAX_RUNS]
            if not runs:
                continue
            rest = np.delete(past, np.concatenate([np.arange(run.start, run.stop) for run in runs]))
            offsets[span] = sum(map(len, tables))
            tables += [rest, table[behind : (starts[span] + count - 1) // PAGE_SIZE + 1]]
            starts[span] -= (behind - len(rest)) * PAGE_SIZE
            run_counts[span] = len(runs)
            slots = [slice(past[run.start] * PAGE_SIZE, (past[run.stop - 1] + 1) * PAGE_SIZE) for run in runs]
            pasts.append(Past(int(metadata.query_lens[:span].sum()), count, slots))
        return (
            AttentionMetadata(starts, metadata.query_lens, offsets, np.concatenate(tables)),
            pasts,
            run_counts,
        )

    def _runs(self, pages: Ints) -> Iterator[slice]:
        """Slices of sorted page ids that are consecutive, and of a planned size."""
        edges = np.concatenate(([0], np.flatnonzero(np.diff(pages) != 1) + 1, [len(pages)]))
        for index in np.flatnonzero(np.diff(edges) >= self.least_pages):
            start, stop = int(edges[index]), int(edges[index + 1])
            for size in self.run_sizes(stop - start):
                if start + size <= stop:
                    yield slice(start, start := start + size)

    def attend(
        self, past: Past, qkv: Tensor, kv: Tensor, partials: Partials, edges: Ints, shape: ModelShape
    ) -> None:
        """Fill the last partials of each of the chunk's tokens, one for each run."""
        own = slice(edges[past.first_token], edges[past.first_token + past.tokens])
        outs, lses = (part[own].unflatten(0, (past.tokens, -1)) for part in (partials.outs, partials.lses))
        source = qkv[past.first_token :][: past.tokens].unflatten(1, (-1, shape.head_size))[:, : shape.heads]
        done = 0
        while done < past.tokens:
            size = next(
                (size for size in self.query_sizes if done + size <= past.tokens), self.query_sizes[-1]
            )
            count = min(size, past.tokens - done)
            queries = qkv.new_empty(size, shape.heads, shape.head_size)
            queries[:count], queries[count:] = source[done : done + count], 0
            for part, run in enumerate(past.runs, -len(past.runs)):
                out, lse = self.call(queries, kv[:, run], shape.softmax_scale)
                outs[done : done + count, part], lses[done : done + count, part] = out[:count], lse[:count]
            done += count

    def call(self, queries: Tensor, kv: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """queries: [tokens, heads, size]; kv: [2, keys, KV heads, size]. Results are by token and head."""
        out, lse, *_ = self.operation(
            *(part[None].transpose(1, 2) for part in (queries, kv[0], kv[1])), scale=scale
        )
        return out[0].transpose(0, 1), lse.reshape(queries.shape[1], -1).T
