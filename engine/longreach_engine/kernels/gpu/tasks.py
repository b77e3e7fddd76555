"""Cutting a batch's attention into tasks that fill the device. Done once a step, for all layers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.kernels.batch import AttentionMetadata
from longreach_engine.kernels.shared_prefix import SharedPrefixGroup

Ints = NDArray[np.int32]

# A task's columns: its first row and row count; where its page table starts; its first key and the
# one past its last; what to add to a token's index for its position; and two numbers, a and b, such
# that token t's result goes to partial a + t * b.
TASK_COLUMNS = 8

# Triton divides its stages between the page table's load and the page's: fewer than five leave
# keys and values with one buffer, and so no load in flight during the arithmetic.
_STAGES = 5
SHARED_WAVES = 2  # of tasks that read shared prefixes


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    warps: int
    stages: int
    wave: int  # how many tasks the device runs at once, for each KV head

    def capacity(self, blocks: int) -> int:
        """The most tasks that `blocks` blocks of rows are split into: a few whole waves."""
        return self.wave * -(-min(4 * blocks, blocks + 2 * self.wave) // self.wave)


def choose_tilings(shape: ModelShape, number_size: int, processors: int) -> tuple[Tiling, Tiling]:
    """A narrow tiling for decodes and a wide one for prompts. Both fit in 99 KiB of shared memory."""
    shrink = max(1, (1 << (shape.head_size - 1).bit_length()) * number_size // 256)
    keys, wave = max(16, PAGE_SIZE // shrink), max(1, processors // shape.kv_heads)
    narrow = Tiling(
        rows=16, keys=keys, warps=4, stages=_STAGES, wave=max(1, 2 * processors // shape.kv_heads)
    )
    return narrow, Tiling(
        rows=max(16, 128 // shrink**2), keys=keys, warps=8 if shrink == 1 else 4, stages=_STAGES, wave=wave
    )


@dataclass(frozen=True)
class TaskPlan:
    tasks: list[Ints]  # [tasks, TASK_COLUMNS] for each tiling
    edges: Ints  # [tokens + 1] where each token's partials begin


def _ceil(numerator: Ints, denominator: int) -> Ints:
    return -(-numerator // denominator)


def plan_tasks(
    metadata: AttentionMetadata,
    group: int,
    tilings: tuple[Tiling, Tiling],
    spare: Ints,
    alike: Sequence[SharedPrefixGroup] = (),
) -> TaskPlan:
    """Each token of span i also gets spare[i] partials, after the tasks' own, for others to fill.

    The tokens of each party in `alike` get equally many partials. When all spans are single tokens,
    the sizes of the result depend on their number alone.
    """
    counts, pages = metadata.query_lens, _ceil(metadata.context_lens + metadata.query_lens, PAGE_SIZE)
    is_narrow = (counts == 1) | (counts * group <= tilings[0].rows)
    blocks = [
        _ceil(counts * group, tiling.rows) * (is_narrow == (tiling is tilings[0])) for tiling in tilings
    ]

    # Long pasts are split, so that all tasks of a tiling are about equally long.
    splits = np.zeros_like(counts)
    for tiling, own in zip(tilings, blocks, strict=True):
        total = int(own.sum())
        stride = max(1, -(-int((own * pages).sum()) // (tiling.capacity(total) - total + 1)))
        splits += _ceil(pages, stride) * (own > 0)
    for first, stop, _ in alike:
        splits[first:stop] = splits[first:stop].min()
    parts = splits + spare
    edges = np.append(0, parts.repeat(counts).cumsum()).astype(np.int32)
    first_tokens = counts.cumsum() - counts

    def tasks_of(tiling: Tiling, own: Ints) -> Ints:
        sizes = own * splits
        span = np.arange(len(counts)).repeat(sizes)
        block, split = np.divmod(np.arange(len(span)) - (sizes.cumsum() - sizes)[span], splits[span])
        token, row = first_tokens[span], block * tiling.rows
        rows = np.minimum(tiling.rows, counts[span] * group - row)
        visible = metadata.context_lens[span] + (row + rows - 1) // group + 1
        start, stop = (
            _ceil(visible, PAGE_SIZE) * edge // splits[span] * PAGE_SIZE for edge in (split, split + 1)
        )
        columns = (
            *(token * group + row, rows, metadata.table_offsets[span], start, np.minimum(stop, visible)),
            *(metadata.context_lens[span] - token, edges[token] + split - token * parts[span], parts[span]),
        )
        size = tiling.capacity(int(own.sum())) if tiling is tilings[0] else len(span)
        tasks = np.zeros((size, TASK_COLUMNS), np.int32)
        tasks[: len(span)] = np.stack(columns, axis=1)[::-1]  # a prompt's longest blocks first
        return tasks

    return TaskPlan([tasks_of(tiling, own) for tiling, own in zip(tilings, blocks, strict=True)], edges)


def most_partials(tokens: int, group: int, tilings: tuple[Tiling, Tiling]) -> int:
    """A bound on the partials that the tasks of `tokens` tokens fill."""
    narrow, wide = (tiling.wave * -(-tiling.rows // group) for tiling in tilings)
    return 2 * tokens + 3 * (narrow + wide) + SHARED_WAVES * wide
