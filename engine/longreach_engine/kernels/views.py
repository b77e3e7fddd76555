"""How each layer's queries see its keys, in the flat form that compiled kernels take."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from longreach_engine.config import ModelShape
from longreach_engine.positions.grouped import Grouping

_UNGROUPED = np.empty((0, 0), np.int32), np.empty((0, 0, 0), np.float32), np.empty(0, np.float32)


class View(NamedTuple):
    """The last four are a `Grouping`'s, with a block of 0 for none."""

    scale: float
    reach: int
    block: int
    shifts: Any
    turns: Any
    gains: Any


def layer_views(
    shape: ModelShape, grouping: Grouping | None, place: Callable[[np.ndarray], Any]
) -> list[View]:
    """`place` puts a table where the kernels can read it."""
    plain = grouped = (0, *map(place, _UNGROUPED))
    if grouping:
        grouped = (grouping.block, *map(place, (grouping.shifts, grouping.turns, grouping.gains)))
    return [
        View(shape.score_scale, kind.reach, *(grouped if grouping and grouping.applies_to(kind) else plain))
        for kind in map(shape.kind, range(shape.layers))
    ]
