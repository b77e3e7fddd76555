"""Split-K (flash-decoding): cutting a batch's attention into enough equal tasks to fill the GPU.

A *row* is one query head of one token. The rows of a KV head are numbered token by token, so the heads of
a GQA group lie in one tile and read their keys once. A *task* is one tile of rows over one range of keys.
The plan is made on the host once a step, and serves every layer and KV head.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from longreach_engine.config import PAGE_SIZE
from longreach_engine.kernels.batch import AttentionMetadata
from longreach_engine.kernels.gpu.tiles import AttentionTiles, TileConfig
from longreach_engine.kernels.shared_prefix import SharedPrefixGroup

type Ints = NDArray[np.int32]


class Task(NamedTuple):
    """The columns of a task table. Each is an integer, or an array with one for each task."""

    first_row: Any
    num_rows: Any  # 0 in the tasks that pad a table
    table_offset: Any  # where the sequence's page table begins
    key_start: Any
    key_stop: Any
    position_offset: Any  # the batch's token t is at position t + position_offset of its sequence
    partial_offset: Any  # and its result goes to partial t * partial_stride + partial_offset
    partial_stride: Any


TASK_COLUMNS = len(Task._fields)
SHARED_PREFIX_WAVES = 2  # how many waves of tasks the shared prefixes of a step are split into


@dataclass(frozen=True)
class SplitKPlan:
    decode_tasks: Ints  # [tasks, TASK_COLUMNS]
    prefill_tasks: Ints
    partial_starts: Ints  # [tokens + 1] token t has the partials from entry t up to entry t + 1

    def padded(self, decode_tasks: int, prefill_tasks: int) -> "SplitKPlan":
        """With empty tasks added up to those numbers, since a CUDA graph's launches have fixed grids."""
        return SplitKPlan(
            _pad(self.decode_tasks, decode_tasks),
            _pad(self.prefill_tasks, prefill_tasks),
            self.partial_starts,
        )


def plan_split_k(
    metadata: AttentionMetadata,
    gqa_group: int,
    tiles: AttentionTiles,
    extra_partials: Ints,
    equal_splits: Sequence[SharedPrefixGroup] = (),
) -> SplitKPlan:
    """Each token of chunk i gets extra_partials[i] partials after its tasks' own, for the caller to fill.
    The chunks of each group in `equal_splits` are split equally many ways.
    """
    query_lens, context_lens = metadata.query_lens, metadata.context_lens
    rows = query_lens * gqa_group
    uses_decode_tile = (query_lens == 1) | (rows <= tiles.decode.rows)
    decode_tiles = _ceil_div(rows, tiles.decode.rows) * uses_decode_tile
    prefill_tiles = _ceil_div(rows, tiles.prefill.rows) * ~uses_decode_tile

    pages = _ceil_div(context_lens + query_lens, PAGE_SIZE)
    splits = np.zeros_like(query_lens)
    splits += _count_splits(tiles.decode, decode_tiles, pages)
    splits += _count_splits(tiles.prefill, prefill_tiles, pages)
    for first, stop, _ in equal_splits:
        splits[first:stop] = splits[first:stop].min()
    partials_per_token = splits + extra_partials
    partial_starts = np.append(0, partials_per_token.repeat(query_lens).cumsum()).astype(np.int32)
    first_tokens = query_lens.cumsum() - query_lens

    def task_table(tile: TileConfig, query_tiles: Ints) -> Ints:
        # From here on, each array has an entry for each task.
        chunk, index_in_chunk = _enumerate_tasks(query_tiles * splits)
        query_tile, split = np.divmod(index_in_chunk, splits[chunk])
        first_token, row_in_chunk = first_tokens[chunk], query_tile * tile.rows
        num_rows = np.minimum(tile.rows, rows[chunk] - row_in_chunk)
        visible_keys = context_lens[chunk] + (row_in_chunk + num_rows - 1) // gqa_group + 1
        visible_pages, partial_stride = _ceil_div(visible_keys, PAGE_SIZE), partials_per_token[chunk]
        columns = Task(
            first_row=first_token * gqa_group + row_in_chunk,
            num_rows=num_rows,
            table_offset=metadata.table_offsets[chunk],
            key_start=visible_pages * split // splits[chunk] * PAGE_SIZE,
            key_stop=np.minimum(visible_pages * (split + 1) // splits[chunk] * PAGE_SIZE, visible_keys),
            position_offset=context_lens[chunk] - first_token,
            partial_offset=partial_starts[first_token] + split - first_token * partial_stride,
            partial_stride=partial_stride,
        )
        return np.stack(columns, axis=1, dtype=np.int32)[::-1]  # a prefill's longest tasks start first

    return SplitKPlan(
        task_table(tiles.decode, decode_tiles),
        task_table(tiles.prefill, prefill_tiles),
        partial_starts,
    )


def max_tasks(tokens: int, gqa_group: int, tiles: AttentionTiles) -> tuple[int, int]:
    """Bounds on the decode and prefill tasks of any step of that many tokens."""
    decode_tiles = tokens * -(-gqa_group // tiles.decode.rows)
    prefill_chunks = tokens // max(2, tiles.decode.rows // gqa_group + 1)  # each may end in a partial tile
    prefill_tiles = prefill_chunks + tokens * gqa_group // tiles.prefill.rows if prefill_chunks else 0
    return tiles.decode.max_tasks(decode_tiles), tiles.prefill.max_tasks(prefill_tiles)


def max_partials(tokens: int, gqa_group: int, tiles: AttentionTiles) -> int:
    """A bound on the partials that the tasks of a step of that many tokens fill."""
    decode_wave_tokens, prefill_wave_tokens = (tile.wave * -(-tile.rows // gqa_group) for tile in tiles)
    own = 2 * tokens + 3 * (decode_wave_tokens + prefill_wave_tokens)
    return own + SHARED_PREFIX_WAVES * prefill_wave_tokens


def _pad(tasks: Ints, count: int) -> Ints:
    return np.concatenate([tasks, np.zeros((count - len(tasks), TASK_COLUMNS), np.int32)])


def _count_splits(tile: TileConfig, query_tiles: Ints, pages: Ints) -> Ints:
    """How many ways to split each chunk's keys, so that tasks are about equally long. 0 if it has no tile."""
    total_tiles, total_pages = int(query_tiles.sum()), int((query_tiles * pages).sum())
    spare_tasks = tile.max_tasks(total_tiles) - total_tiles  # rounding up adds at most one task a tile
    pages_per_task = max(1, -(-total_pages // (spare_tasks + 1)))
    return _ceil_div(pages, pages_per_task) * (query_tiles > 0)


def _enumerate_tasks(tasks_per_chunk: Ints) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Each task's chunk, and its index among that chunk's tasks."""
    chunk = np.arange(len(tasks_per_chunk)).repeat(tasks_per_chunk)
    first_tasks = tasks_per_chunk.cumsum() - tasks_per_chunk
    return chunk, np.arange(len(chunk)) - first_tasks[chunk]


def _ceil_div(numerator: Ints, denominator: int) -> Ints:
    return -(-numerator // denominator)
