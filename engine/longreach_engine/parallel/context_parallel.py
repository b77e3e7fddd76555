"""Context parallelism: each rank holds a shard of every sequence's KV, and runs that shard's tokens.

A sequence is cut into *blocks* of `PAGE_SIZE` tokens, and with N ranks, rank r holds blocks r, r + N, ...
To the scheduler a page is N blocks, one on each rank, under one id. The page tables that kernels get
repeat each id N times, so they index them as usual and skip the blocks of other shards.

Attention runs in one of two ways, whichever moves fewer bytes. *Pass-KV* (ring attention) suits long
prefills, and *pass-Q* suits decodes and short chunks.
"""

from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.kernels.batch import AttentionMetadata, Batch
from longreach_engine.kernels.interface import AttentionState, KVShard, ShardableKVCache
from longreach_engine.kernels.reference import merge, with_sinks
from longreach_engine.plan import Chunk
from longreach_engine.system.process_groups import ProcessGroup

_Attend = Callable[[int, Tensor], AttentionState]  # (layer, queries)


def expand_page_table(chunk: Chunk, shards: int) -> Chunk:
    """Give the chunk's page table an entry for each block, up to its last token."""
    blocks = (chunk.start + len(chunk.tokens) - 1) // PAGE_SIZE + 1
    return replace(chunk, pages=array("i", np.repeat(chunk.pages, shards)[:blocks].tobytes()))


def _split_at_blocks(metadata: AttentionMetadata) -> AttentionMetadata:
    """The same rows, with each chunk cut at the boundaries of blocks."""
    positions, chunk_starts = metadata.positions(), metadata.query_lens.cumsum() - metadata.query_lens
    starts = np.union1d(chunk_starts, np.flatnonzero(positions % PAGE_SIZE == 0))
    query_lens = np.diff(starts, append=len(positions)).astype(np.int32)
    table_offsets = metadata.table_offsets.repeat(metadata.query_lens)[starts]
    return AttentionMetadata(positions[starts], query_lens, table_offsets, metadata.page_tables)


def _to_activations(tensor: Tensor, like: Any) -> Any:
    """Convert to the backend's own array type and dtype."""
    return tensor.numpy() if isinstance(like, np.ndarray) else tensor.to(like.dtype)


class ContextParallelForward:
    """A `ForwardContext` over this rank's own rows. The rows that need logits move to rank 0."""

    def __init__(
        self, kv_cache: ShardableKVCache[Any], shape: ModelShape, group: ProcessGroup, batch: Batch
    ) -> None:
        self._kv_cache, self._shape, self._group = kv_cache, shape, group
        blocks = _split_at_blocks(batch.attention)
        block_owners = blocks.context_lens // PAGE_SIZE % group.size
        blocks_by_rank = [blocks.select(block_owners == rank) for rank in range(group.size)]
        row_owners = block_owners.repeat(blocks.query_lens)
        own_rows, own_blocks = row_owners == group.rank, blocks_by_rank[group.rank]
        cos, sin = batch.cos.compress(own_rows, axis=1), batch.sin.compress(own_rows, axis=1)
        local = kv_cache.bind(
            Batch(batch.tokens[own_rows], batch.slots[own_rows], cos, sin, own_blocks, own_blocks.query_lens)
        )
        self.tokens, self.rotate_and_store = local.tokens, local.rotate_and_store

        pages = np.unique(blocks.page_tables)
        kv_bytes = len(pages) * kv_cache.pages.size // shape.layers
        # Queries go out and their results come back, at four bytes an element each way.
        query_bytes = len(own_rows) * shape.heads * shape.head_size * 8 // group.size
        if kv_bytes < query_bytes:
            self._attend = self._pass_kv(own_blocks, pages)
        else:
            self._attend = self._pass_queries(blocks_by_rank)

        logits_rows = batch.logits_attention()
        no_rows = logits_rows.select(np.zeros(0, int))
        self._attend_logits_rows = self._pass_queries([logits_rows, *[no_rows] * (group.size - 1)])
        self._logits_owners = row_owners[batch.logits_indices]
        local_index = own_rows.cumsum() - 1
        self._own_logits_indices = local_index[batch.logits_indices[self._logits_owners == group.rank]]

    def attend(self, layer: int, queries: Any, sinks: Any = None) -> Any:
        return self._run(self._attend, layer, queries, sinks)

    def attend_logits_rows(self, layer: int, queries: Any, sinks: Any = None) -> Any:
        return self._run(self._attend_logits_rows, layer, queries, sinks)

    def logits_rows(self, rows: Any) -> Any:
        """Gather them on rank 0, in the batch's order. The other ranks are left with no rows."""
        group, own = self._group, torch.as_tensor(rows)[self._own_logits_indices]
        if group.rank:
            group.send({0: own})
            return rows[:0]
        theirs = {
            rank: own.new_empty((self._logits_owners == rank).sum(), own.shape[1]) for rank in group.peers
        }
        group.receive(theirs)
        by_owner = torch.cat([theirs.get(rank, own) for rank in range(group.size)])
        return _to_activations(by_owner[self._logits_owners.argsort(kind="stable").argsort()], rows)

    def _run(self, attend: _Attend, layer: int, rows: Any, sinks: Any) -> Any:
        queries = torch.as_tensor(rows)[:, : self._shape.heads * self._shape.head_size].contiguous()
        return _to_activations(with_sinks(attend(layer, queries), sinks).flatten(1), rows)

    def _pass_kv(self, own_blocks: AttentionMetadata, pages: np.ndarray) -> _Attend:
        """KV shards go round the ring. Each is sent on to the next rank while this one attends to it."""
        group = self._group
        renumbered = replace(
            own_blocks, page_tables=pages.searchsorted(own_blocks.page_tables).astype(np.int32)
        )
        shards = [KVShard(rank, group.size) for rank in (group.rank, *group.peers)]
        *attend_earlier, attend_last = (self._kv_cache.shard_attention(renumbered, shard) for shard in shards)
        previous_rank, next_rank = group.peers[0], group.peers[-1]

        def attend(layer: int, queries: Tensor) -> AttentionState:
            kv, so_far = self._kv_cache.gather_pages(layer, pages), None
            for attend_shard in attend_earlier:
                incoming = [torch.empty_like(tensor) for tensor in kv]
                waits = [
                    group.send_recv({next_rank: sent}, {previous_rank: received})
                    for sent, received in zip(kv, incoming, strict=True)
                ]
                state = attend_shard(layer, queries, kv)
                so_far = state if so_far is None else merge(so_far, state)
                for wait in waits:
                    wait()
                kv = incoming
            assert so_far is not None, "there are at least two shards"
            return merge(so_far, attend_last(layer, queries, kv))

        return attend

    def _pass_queries(self, blocks_by_rank: list[AttentionMetadata]) -> _Attend:
        """Every rank attends all ranks' queries to its own KV shard, and sends the results back.

        Attention over the first half of this rank's own queries overlaps the transfer of the queries,
        and that over the second half overlaps the transfer of the results.
        """
        group, heads, head_size = self._group, self._shape.heads, self._shape.head_size
        rows_by_rank = [int(blocks.query_lens.sum()) for blocks in blocks_by_rank]
        shard, own = KVShard(group.rank, group.size), blocks_by_rank[group.rank]
        attend_peer = {
            rank: self._kv_cache.shard_attention(blocks_by_rank[rank], shard) for rank in group.peers
        }
        in_first_half = own.query_lens.cumsum() - own.query_lens / 2 <= rows_by_rank[group.rank] / 2
        attend_first_half = self._kv_cache.shard_attention(own.select(in_first_half), shard)
        attend_second_half = self._kv_cache.shard_attention(own.select(~in_first_half), shard)
        middle = int(own.query_lens[in_first_half].sum())

        def attend(layer: int, queries: Tensor) -> AttentionState:
            peer_queries = {
                rank: queries.new_empty(rows_by_rank[rank], heads * head_size) for rank in group.peers
            }
            wait_for_queries = group.send_recv(dict.fromkeys(peer_queries, queries), peer_queries)
            first_half = attend_first_half(layer, queries[:middle], None)
            wait_for_queries()
            received, waits = [], []  # a state travels as one tensor: the output, then the log-sum-exp
            for target, source in zip(group.peers, reversed(group.peers), strict=True):
                state = torch.cat(attend_peer[target](layer, peer_queries[target], None), dim=2)
                received.append(state.new_empty(len(queries), heads, head_size + 1))
                waits.append(group.send_recv({target: state}, {source: received[-1]}))
            second_half = attend_second_half(layer, queries[middle:], None)
            for wait in waits:
                wait()
            local = AttentionState(*map(torch.cat, zip(first_half, second_half, strict=True)))
            remote = (AttentionState(*state.split([head_size, 1], dim=2)) for state in received)
            return reduce(merge, remote, local)

        return attend
