"""Cutting a batch's attention into tasks for the threads. Done once a step, for all layers."""

import numpy as np

from longreach_engine.config import PAGE_SIZE
from longreach_engine.kernels.batch import Spans
from longreach_engine.kernels.cpu.memory import Ints

BLOCK_ROWS = 96
SEGMENT_PAGES = 32
_TASKS_PER_THREAD = 16  # enough that the last one to end leaves the others idle only briefly

# A task's columns: its rows; where its sequence's page table starts, and its range of that table;
# where its result goes; and how many tasks share its block of rows.
FIRST_ROW, ROWS, TABLE, FIRST_PAGE, STOP_PAGE, PARTIAL, PARTS = range(7)


def plan_tasks(spans: Spans, kv_heads: int, group: int, threads: int) -> tuple[Ints, int]:
    """Return the tasks of one KV head, and the number of result rows that they need."""
    tasks = []
    first_row = partial = 0
    for start, count, table in zip(
        spans.starts.tolist(), spans.counts.tolist(), spans.offsets.tolist(), strict=True
    ):
        rows = count * group
        blocks = -(-rows // BLOCK_ROWS)
        split = blocks * kv_heads < _TASKS_PER_THREAD * threads
        for block in reversed(range(blocks)):  # the longest first
            low, high = block * rows // blocks, (block + 1) * rows // blocks
            pages = (start + (high - 1) // group) // PAGE_SIZE + 1
            stride = SEGMENT_PAGES if split else pages
            parts = -(-pages // stride)
            for page in range(0, pages, stride):
                stop = min(page + stride, pages)
                tasks.append((first_row + low, high - low, table, page, stop, partial, parts))
                partial += high - low
        first_row += rows
    return np.array(tasks, np.int32).reshape(-1, PARTS + 1), partial
