"""Each layer's attention options, as one value that the Numba and Triton kernels can take."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from longreach_engine.config import ModelShape
from longreach_engine.kernels.batch import AttentionMetadata
from longreach_engine.positions.grouped import GroupedPositions

# Empty, but of the real tables' types, so that a layer without them needs no kernel of its own.
_NO_TABLES = np.empty((0, 0), np.int32), np.empty((0, 0, 0), np.float32), np.empty(0, np.float32)


class AttentionOptions(NamedTuple):
    softmax_scale: float
    sliding_window: int  # `FULL_ATTENTION` if the layer does not slide
    # The rest is `GroupedPositions`, for `--rope grouped`. The tables are in the backend's own memory.
    grouped_block: int  # 0 if the layer is not grouped
    page_shifts: Any
    rotations: Any
    score_scales: Any


def attention_options(
    shape: ModelShape, grouping: GroupedPositions | None, to_device: Callable[[np.ndarray], Any]
) -> list[AttentionOptions]:
    """One for each layer. `to_device` puts a table where the kernels can read it."""
    plain = grouped = (0, *map(to_device, _NO_TABLES))
    if grouping:
        rotations = np.ascontiguousarray(grouping.rotations[..., : shape.head_size // 2])
        tables = grouping.page_shifts, rotations, grouping.score_scales
        grouped = (grouping.block, *map(to_device, tables))
    options = []
    for kind in map(shape.kind, range(shape.layers)):
        positions = grouped if grouping and grouping.applies_to(kind) else plain
        options.append(AttentionOptions(shape.softmax_scale, kind.sliding_window, *positions))
    return options


def query_scales(shape: ModelShape, metadata: AttentionMetadata) -> NDArray[np.float32] | None:
    """[rows, 1] what each row's queries are multiplied by, if the model scales them by position."""
    if not (scale := shape.query_scale):
        return None
    return np.asarray(1 + scale.beta * np.log1p(metadata.positions()[:, None] // scale.period), np.float32)
