"""Planning a batch's attention as tasks for the threads. One plan serves all layers of a step.

A *row* is one query head of one token. The rows that share a KV head are numbered token by token, and cut
into *tiles*. A *task* is one tile over a range of pages, and is run once for each KV head. When there are
too few tiles to occupy the threads, as in decode, each tile is split into a task per segment (split-K).
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.kernels.batch import AttentionMetadata
from longreach_engine.kernels.cpu.memory import Floats, Ints
from longreach_engine.kernels.interface import KVShard
from longreach_engine.kernels.shared_prefix import shared_prefix_groups

MAX_TILE_ROWS = 96
SEGMENT_PAGES = 32  # of one KV shard; `attention.py` says what a segment is for
_TASKS_PER_THREAD = 16  # enough that the last task to finish leaves the other threads idle only briefly


class Task(NamedTuple):
    """A tile's tasks are consecutive, and so are their partial results."""

    first_row: int
    rows: int
    shared_pages: int  # how many leading pages all the rows' page tables have in common
    first_page: int  # this and `stop_page` index the page table
    stop_page: int
    split: int  # which of the tile's tasks this is
    splits: int
    first_partial: int  # where its rows go in `partial_out` and `partial_lse`


_TASK_DTYPE = np.dtype([(name, np.int32) for name in Task._fields], align=True)


class AttentionPlan(NamedTuple):
    tasks: np.ndarray  # records with the fields of `Task`
    positions: Ints  # [tokens]
    table_offsets: Ints  # [tokens] where each token's page table begins in `page_tables`
    page_tables: Ints
    shard_first: int  # a `KVShard`, in two fields because Numba's dispatcher is slow on named tuples
    shard_step: int
    gqa_group: int
    # The kernel writes these.
    partial_out: Floats  # [KV heads, rows of all tasks, head size]
    partial_lse: Floats  # [KV heads, rows of all tasks]
    lse: Floats  # [tokens, heads] in base 2


class _Tile(NamedTuple):
    first_row: int
    rows: int
    shared_pages: int
    pages: int  # how many its rows attend to
    tiles_in_group: int


def plan_attention(
    metadata: AttentionMetadata, shape: ModelShape, threads: int, shard: KVShard
) -> AttentionPlan:
    tasks, partials = [], 0
    for first_row, rows, shared_pages, pages, tiles_in_group in _tiles(metadata, shape.gqa_group):
        split_k = tiles_in_group * shape.kv_heads < _TASKS_PER_THREAD * threads
        task_pages = SEGMENT_PAGES * shard.step if split_k else pages
        first_pages = range(0, pages, task_pages)
        for split, first in enumerate(first_pages):
            stop = min(first + task_pages, pages)
            tasks.append(Task(first_row, rows, shared_pages, first, stop, split, len(first_pages), partials))
            partials += rows

    positions = metadata.positions()
    return AttentionPlan(
        np.array(tasks, _TASK_DTYPE),
        positions,
        metadata.table_offsets.repeat(metadata.query_lens),
        metadata.page_tables,
        shard.first,
        shard.step,
        shape.gqa_group,
        partial_out=np.empty((shape.kv_heads, partials, shape.head_size), np.float32),
        partial_lse=np.empty((shape.kv_heads, partials), np.float32),
        lse=np.empty((len(positions), shape.heads), np.float32),
    )


def _tiles(metadata: AttentionMetadata, gqa_group: int) -> Iterator[_Tile]:
    """Cut the rows of each chunk, or of each group of decodes that share a prefix, into equal tiles."""
    context_lens, query_lens = metadata.context_lens.tolist(), metadata.query_lens.tolist()
    first_row = 0
    for first, stop, shared_pages in shared_prefix_groups(metadata):
        rows = sum(query_lens[first:stop]) * gqa_group
        tiles = -(-rows // MAX_TILE_ROWS)
        for tile in reversed(range(tiles)):  # a prefill's last rows see the most keys, so they start first
            low, high = tile * rows // tiles, (tile + 1) * rows // tiles
            if stop - first == 1:
                last_position = context_lens[first] + (high - 1) // gqa_group
                pages = shared_pages = last_position // PAGE_SIZE + 1
            else:
                pages = max(context_lens[first:stop]) // PAGE_SIZE + 1
            yield _Tile(first_row + low, high - low, shared_pages, pages, tiles)
        first_row += rows
