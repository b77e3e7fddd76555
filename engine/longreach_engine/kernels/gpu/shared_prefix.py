"""Cascade attention: decodes read a shared prefix together, in prefill tiles, and their suffixes apart.

The tasks count positions from the end of the prefix, so this does not suit a sliding window or
`--rope grouped`.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from longreach_engine.config import PAGE_SIZE
from longreach_engine.kernels.batch import AttentionMetadata
from longreach_engine.kernels.gpu.split_k import (
    SHARED_PREFIX_WAVES,
    TASK_COLUMNS,
    Ints,
    SplitKPlan,
    Task,
    plan_split_k,
)
from longreach_engine.kernels.gpu.tiles import AttentionTiles
from longreach_engine.kernels.shared_prefix import SharedPrefixGroup, shared_prefix_groups

_MIN_GROUP_SIZE = 3  # fewer decodes gain too little


def plan_cascade(
    metadata: AttentionMetadata, gqa_group: int, tiles: AttentionTiles, extra_partials: Ints
) -> SplitKPlan:
    """As `plan_split_k`, with the shared prefixes as further prefill tasks."""
    decodes, tile = int((metadata.query_lens == 1).sum()), tiles.prefill
    if decodes < _MIN_GROUP_SIZE:
        return plan_split_k(metadata, gqa_group, tiles, extra_partials)
    groups = [each for each in shared_prefix_groups(metadata) if each.stop - each.first >= _MIN_GROUP_SIZE]
    query_tiles = sum(-(-(stop - first) * gqa_group // tile.rows) for first, stop, _ in groups)
    max_splits = max(1, SHARED_PREFIX_WAVES * tile.wave // max(query_tiles, 1))

    prefix_pages = np.zeros_like(extra_partials)
    for first, stop, pages in groups:
        prefix_pages[first:stop] = pages
    suffixes = replace(
        metadata,
        context_lens=metadata.context_lens - prefix_pages * PAGE_SIZE,
        table_offsets=metadata.table_offsets + prefix_pages,
    )
    prefix_splits = np.minimum(prefix_pages, max_splits)
    plan = plan_split_k(suffixes, gqa_group, tiles, extra_partials + prefix_splits, equal_splits=groups)

    def prefix_tasks(group: SharedPrefixGroup) -> Iterator[Task]:
        """They fill the last partials of each of the group's tokens."""
        first_token, splits = metadata.query_lens[: group.first].sum(), min(max_splits, group.pages)
        partials_start, partials_stop = plan.partial_starts[first_token : first_token + 2]
        partial_stride, rows = partials_stop - partials_start, (group.stop - group.first) * gqa_group
        table_offset = metadata.table_offsets[group.first]
        for split, row in product(range(splits), range(0, rows, tile.rows)):
            yield Task(
                first_row=first_token * gqa_group + row,
                num_rows=min(tile.rows, rows - row),
                table_offset=table_offset,
                key_start=group.pages * split // splits * PAGE_SIZE,
                key_stop=group.pages * (split + 1) // splits * PAGE_SIZE,
                position_offset=group.pages * PAGE_SIZE,  # past the prefix, so the causal mask hides no key
                partial_offset=partials_stop - splits + split - first_token * partial_stride,
                partial_stride=partial_stride,
            )

    tasks = [task for group in groups for task in prefix_tasks(group)]
    table = np.array(tasks, np.int32).reshape(-1, TASK_COLUMNS)
    return replace(plan, prefill_tasks=np.concatenate([plan.prefill_tasks, table]))


def max_prefix_tasks(tokens: int, gqa_group: int, tiles: AttentionTiles) -> int:
    """A bound on the tasks that shared prefixes add to any step of that many tokens."""
    if tokens < _MIN_GROUP_SIZE:
        return 0
    query_tiles = tokens // _MIN_GROUP_SIZE + tokens * gqa_group // tiles.prefill.rows
    return max(query_tiles, SHARED_PREFIX_WAVES * tiles.prefill.wave)
