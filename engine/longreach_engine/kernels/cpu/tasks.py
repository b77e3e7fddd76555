"""Cutting a batch's attention into tasks for the threads. Done once a step, for all layers."""

import numpy as np

from longreach_engine.config import PAGE_SIZE
from longreach_engine.kernels.batch import AttentionMetadata
from longreach_engine.kernels.cpu.memory import Ints
from longreach_engine.kernels.shared_prefix import shared_prefix_groups

BLOCK_ROWS = 96
SEGMENT_PAGES = 32  # of one stripe
_TASKS_PER_THREAD = 16  # enough that the last one to end leaves the others idle only briefly

# A task's columns: its rows; how many first pages all of them share; its range of pages; where its
# result goes; and how many tasks share its block of rows.
FIRST_ROW, ROWS, SHARED, FIRST_PAGE, STOP_PAGE, PARTIAL, PARTS = range(7)


def plan_tasks(
    metadata: AttentionMetadata, kv_heads: int, group: int, threads: int, shards: int
) -> tuple[Ints, int]:
    """Return the tasks of one KV head, and the number of result rows that they need."""
    tasks, starts, counts = [], metadata.context_lens.tolist(), metadata.query_lens.tolist()
    first_row = partial = 0
    for first, stop, shared in shared_prefix_groups(metadata):
        rows, alone = sum(counts[first:stop]) * group, stop - first == 1
        blocks = -(-rows // BLOCK_ROWS)
        split = blocks * kv_heads < _TASKS_PER_THREAD * threads
        for block in reversed(range(blocks)):  # the longest first
            low, high = block * rows // blocks, (block + 1) * rows // blocks
            last = starts[first] + (high - 1) // group if alone else max(starts[first:stop])
            pages = last // PAGE_SIZE + 1
            stride = SEGMENT_PAGES * shards if split else pages
            parts = -(-pages // stride)
            block_of_rows = (first_row + low, high - low, pages if alone else shared)
            for page in range(0, pages, stride):
                tasks.append((*block_of_rows, page, min(page + stride, pages), partial, parts))
                partial += high - low
        first_row += rows
    return np.array(tasks, np.int32).reshape(-1, PARTS + 1), partial
