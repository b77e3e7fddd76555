"""`--rope grouped`: past the window, distant blocks of keys are given nearer positions, so all fit inside it.

It is related to Self-Extend and dual chunk attention. Keys keep the rotation that they were stored with,
so one cached prefix serves every length. Instead, for each block of keys, the query is rotated back by a
whole number of pages, which makes that block seem nearer.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from longreach_engine.config import PAGE_SIZE, LayerKind, pages_for
from longreach_engine.errors import StartupError
from longreach_engine.positions.rope_config import Frequencies

_BLOCKS_PER_WINDOW = 16
_EXACT_FRACTION = 1 / 16  # of the window: blocks that start this near the query's keep their true distance
_SPAN_FRACTION = 5 / 8  # of the window: how far back the sequence's first block seems to start
_SCORE_SCALE = 1.2  # sharpens the softmax, which would otherwise spread over more keys than in training
CONSTANTS = _BLOCKS_PER_WINDOW, _EXACT_FRACTION, _SPAN_FRACTION, _SCORE_SCALE  # in the disk cache's key
_MAX_WINDOWS = 128  # `page_shifts` grows with the square of the limit


@dataclass(frozen=True)
class GroupedPositions:
    window: int
    block: int  # tokens, in whole pages
    page_shifts: NDArray[np.int32]  # [query's block, key's block] how many pages nearer the keys seem
    rotations: NDArray[np.float32]  # [page shift, cos or sin, head size / 2] the query's extra rotation
    score_scales: NDArray[np.float32]  # [query's block] what its attention scores are multiplied by

    def applies_to(self, kind: LayerKind) -> bool:
        return kind.rope == 0 and kind.sliding_window > self.window


def group_positions(frequencies: Frequencies, window: int, limit: int) -> GroupedPositions:
    if window < 4 * PAGE_SIZE or limit > _MAX_WINDOWS * window:
        raise StartupError(
            f"--rope grouped needs a window of at least {4 * PAGE_SIZE} tokens, and a limit of at most "
            f"{_MAX_WINDOWS} windows; they are {window} and {limit}."
        )
    # All distances here are in pages.
    block = max(window // _BLOCKS_PER_WINDOW // PAGE_SIZE, 1)
    exact = max(int(window * _EXACT_FRACTION) // PAGE_SIZE, block)
    span = int(window * _SPAN_FRACTION) // PAGE_SIZE
    block_starts = np.arange(0, pages_for(limit), block)

    # The distance beyond `exact` is compressed linearly, rounding up, so that the first block lies at `span`.
    excess = (block_starts[:, None] - block_starts - exact).clip(0)
    first_block_excess = (block_starts[:, None] - exact).clip(1)
    compressed = -(-excess * (span - exact) // first_block_excess)
    page_shifts = excess - compressed

    inside_window = block_starts * PAGE_SIZE < window
    page_shifts[inside_window] = 0
    angles = -PAGE_SIZE * np.arange(page_shifts.max() + 1)[:, None] * frequencies
    return GroupedPositions(
        window,
        block * PAGE_SIZE,
        page_shifts.astype(np.int32),
        rotations=np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32),
        score_scales=np.where(inside_window, 1, _SCORE_SCALE).astype(np.float32),
    )
