"""Letting decodes read a common prefix together, in wide tasks, and only the rest each by itself.

The tasks do not know the keys' true positions, so this suits only layers that see a plain past.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from longreach_engine.config import PAGE_SIZE
from longreach_engine.kernels.batch import AttentionMetadata
from longreach_engine.kernels.gpu.tasks import SHARED_WAVES, TASK_COLUMNS, Ints, TaskPlan, Tiling, plan_tasks
from longreach_engine.kernels.shared_prefix import SharedPrefixGroup, shared_prefix_groups

_LEAST_PARTY = 3  # fewer decodes gain too little


def plan_shared_tasks(
    metadata: AttentionMetadata, group: int, tilings: tuple[Tiling, Tiling], spare: Ints
) -> TaskPlan:
    """As `plan_tasks`. The sizes of the result do not depend on who shares what, so graphs can replay it."""
    decodes, wide = int((metadata.query_lens == 1).sum()), tilings[1]
    if decodes < _LEAST_PARTY:
        return plan_tasks(metadata, group, tilings, spare)
    large = [party for party in shared_prefix_groups(metadata) if party.stop - party.first >= _LEAST_PARTY]
    blocks = sum(-(-(stop - first) * group // wide.rows) for first, stop, _ in large)
    most_splits, skipped = max(1, SHARED_WAVES * wide.wave // max(blocks, 1)), np.zeros_like(spare)
    for first, stop, pages in large:
        skipped[first:stop] = pages
    own = replace(
        metadata,
        context_lens=metadata.context_lens - skipped * PAGE_SIZE,
        table_offsets=metadata.table_offsets + skipped,
    )
    plan = plan_tasks(own, group, tilings, spare + np.minimum(skipped, most_splits), large)

    def tasks_of(party: SharedPrefixGroup) -> Iterator[tuple[int, ...]]:
        """They fill the last partials of each of the party's tokens."""
        token, table = metadata.query_lens[: party.first].sum(), metadata.table_offsets[party.first]
        parts, splits = plan.edges[token + 1] - plan.edges[token], min(most_splits, party.pages)
        rows, shift = (party.stop - party.first) * group, party.pages * PAGE_SIZE  # so that no key is masked
        for split, row in product(range(splits), range(0, rows, wide.rows)):
            start, stop = (party.pages * edge // splits * PAGE_SIZE for edge in (split, split + 1))
            partial = plan.edges[token + 1] - splits + split - token * parts
            yield token * group + row, min(wide.rows, rows - row), table, start, stop, shift, partial, parts

    most_blocks = decodes // _LEAST_PARTY + decodes * group // wide.rows
    shared = np.zeros((max(most_blocks, SHARED_WAVES * wide.wave), TASK_COLUMNS), np.int32)
    tasks = [task for party in large for task in tasks_of(party)]
    shared[: len(tasks)] = np.reshape(tasks, (-1, TASK_COLUMNS))
    return TaskPlan([plan.tasks[0], np.concatenate([plan.tasks[1], shared])], plan.edges)
