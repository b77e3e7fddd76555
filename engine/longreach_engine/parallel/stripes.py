"""Context parallelism: each rank holds every Nth block of a sequence's KV, and runs those blocks' tokens.

To the scheduler a page is N blocks, one on each rank and under the same id. Here a table names each
id N times, so that kernels index it as ever and skip the blocks of other stripes.
"""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.kernels.batch import Batch, Spans
from longreach_engine.kernels.interface import Attended, KVMemory, Stripe
from longreach_engine.kernels.reference import merge
from longreach_engine.plan import Chunk
from longreach_engine.ranks import Group, as_rows

Attention = Callable[[int, Tensor], Attended]


def spell_out(chunk: Chunk, stripes: int) -> Chunk:
    """With the table as kernels take it, as far as the chunk reaches."""
    blocks = (chunk.start + len(chunk.tokens) - 1) // PAGE_SIZE + 1
    return replace(chunk, pages=array("i", np.repeat(chunk.pages, stripes)[:blocks].tobytes()))


def _blocks(spans: Spans) -> Spans:
    """The same rows, with a span for each block."""
    positions, first_rows = spans.positions(), spans.counts.cumsum() - spans.counts
    edges = np.union1d(first_rows, np.flatnonzero(positions % PAGE_SIZE == 0))
    counts = np.diff(edges, append=len(positions)).astype(np.int32)
    return Spans(positions[edges], counts, spans.offsets.repeat(spans.counts)[edges], spans.tables)


def _only(spans: Spans, chosen: np.ndarray) -> Spans:
    return Spans(spans.starts[chosen], spans.counts[chosen], spans.offsets[chosen], spans.tables)


@dataclass(frozen=True)
class StripedMemory:
    own: KVMemory[Any]
    shape: ModelShape
    group: Group

    def bind(self, batch: Batch) -> "_Step":
        return _Step(self, batch)


class _Step:
    """Rows are this rank's own. Those that need logits end on rank 0."""

    def __init__(self, memory: StripedMemory, batch: Batch) -> None:
        self._memory, self._shape, self._group = memory.own, memory.shape, memory.group
        group, blocks = self._group, _blocks(batch.spans)
        owners = blocks.starts // PAGE_SIZE % group.size
        shares = [_only(blocks, owners == rank) for rank in range(group.size)]
        row_owners = owners.repeat(blocks.counts)
        mine, own = row_owners == group.index, shares[group.index]
        cos, sin = (each.compress(mine, axis=1) for each in (batch.cos, batch.sin))
        self._local = self._memory.bind(
            Batch(batch.tokens[mine], batch.slots[mine], cos, sin, own, own.counts)
        )
        self.tokens, self.store = self._local.tokens, self._local.store

        # Whichever moves fewer bytes: a stripe of the KV, or its queries there and their results back.
        pages = np.unique(blocks.tables)
        kv_bytes = len(pages) * self._memory.pages.size // self._shape.layers
        query_bytes = len(mine) * self._shape.heads * self._shape.head_size * 8 // group.size
        self._attend = (
            self._passing_kv(own, pages) if kv_bytes < query_bytes else self._passing_queries(shares)
        )

        wanted = batch.wanted_spans()
        nothing = _only(wanted, np.zeros(0, int))
        self._attend_wanted = self._passing_queries([wanted, *[nothing] * (group.size - 1)])
        self._wanted_owners = row_owners[batch.wanted_rows]
        self._own_wanted = (mine.cumsum() - 1)[batch.wanted_rows[mine[batch.wanted_rows]]]

    def attend(self, layer: int, queries: Any) -> Any:
        return self._in_rows(self._attend, layer, queries)

    def attend_wanted(self, layer: int, queries: Any) -> Any:
        return self._in_rows(self._attend_wanted, layer, queries)

    def wanted(self, rows: Any) -> Any:
        group, own = self._group, torch.as_tensor(rows)[self._own_wanted]
        if group.index:
            group.exchange({0: own}, {})()
            return rows[:0]
        theirs = {
            rank: own.new_empty((self._wanted_owners == rank).sum(), own.shape[1]) for rank in group.others
        }
        group.exchange({}, theirs)()
        by_owner = torch.cat([theirs.get(rank, own) for rank in range(group.size)])
        return as_rows(by_owner[self._wanted_owners.argsort(kind="stable").argsort()], rows)

    def _in_rows(self, attention: Attention, layer: int, rows: Any) -> Any:
        queries = torch.as_tensor(rows)[:, : self._shape.heads * self._shape.head_size].contiguous()
        return as_rows(attention(layer, queries).out.flatten(1), rows)

    def _passing_kv(self, own: Spans, pages: np.ndarray) -> Attention:
        """Stripes go round the ring. Each moves on to the next rank while this one attends to it."""
        group = self._group
        packed = replace(own, tables=pages.searchsorted(own.tables).astype(np.int32))
        stripes = [Stripe(rank, group.size) for rank in (group.index, *group.others)]
        attentions = [self._memory.stripe_attention(packed, stripe) for stripe in stripes]
        before, after = group.others[0], group.others[-1]

        def attend(layer: int, queries: Tensor) -> Attended:
            here, results = self._memory.pack(layer, pages), list[Attended]()
            for attention in attentions[:-1]:
                coming = list(map(torch.empty_like, here))
                waits = [
                    group.exchange({after: old}, {before: new}) for old, new in zip(here, coming, strict=True)
                ]
                results = [reduce(merge, [*results, attention(layer, queries, here)])]
                for wait in waits:
                    wait()
                here = coming
            return merge(results[0], attentions[-1](layer, queries, here))

        return attend

    def _passing_queries(self, shares: list[Spans]) -> Attention:
        """Queries visit the stripes. Half of a rank's own work hides their journey, and half the results'."""
        group, heads, size = self._group, self._shape.heads, self._shape.head_size
        counts, stripe = [int(share.counts.sum()) for share in shares], Stripe(group.index, group.size)
        attentions = {rank: self._memory.stripe_attention(shares[rank], stripe) for rank in group.others}
        own = shares[group.index]
        in_first = own.counts.cumsum() - own.counts / 2 <= counts[group.index] / 2
        first, second = (
            self._memory.stripe_attention(_only(own, half), stripe) for half in (in_first, ~in_first)
        )
        middle = int(own.counts[in_first].sum())

        def attend(layer: int, queries: Tensor) -> Attended:
            visitors = {rank: queries.new_empty(counts[rank], heads * size) for rank in group.others}
            arrival = group.exchange(dict.fromkeys(visitors, queries), visitors)
            halves = [first(layer, queries[:middle], None)]
            arrival()
            returns, waits = [], []
            for guest, host in zip(group.others, reversed(group.others), strict=True):
                result = torch.cat(attentions[guest](layer, visitors[guest], None), dim=2)
                returns.append(result.new_empty(len(queries), heads, size + 1))
                waits.append(group.exchange({guest: result}, {host: returns[-1]}))
            halves.append(second(layer, queries[middle:], None))
            for wait in waits:
                wait()
            here = Attended(*map(torch.cat, zip(*halves, strict=True)))
            return reduce(merge, (Attended(*each.split([size, 1], dim=2)) for each in returns), here)

        return attend
