"""Checks of a backend's recurrent kernel against the reference in `kernels/recurrence.py`."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from longreach_engine.config import RecurrentShape
from longreach_engine.kernels.recurrence import (
    NO_STATE,
    LayerState,
    RecurrentWeights,
    Segments,
    reference_recurrence,
)

SHAPES = {
    "qwen3.5": RecurrentShape(6, 2, 128, 128, 4, delta_rule=True),
    "nemotron": RecurrentShape(16, 2, 128, 64, 4, delta_rule=False),
    "tiny delta": RecurrentShape(4, 4, 16, 16, 4, delta_rule=True),
    "uneven delta": RecurrentShape(6, 3, 48, 80, 2, delta_rule=True),
    "uneven mamba": RecurrentShape(3, 1, 16, 48, 5, delta_rule=False),
}
# A step has the rows of each segment of each sequence: prefills, checkpoints, decodes and draft tokens.
MIXED_STEPS = [
    [(70,), (1,), (2,), ()],
    [(1,), (1,), (1,), (1,)],
    [(1, 1, 1, 1), (64, 33), (), (1, 2, 5)],
    [(1,), (3,), (1, 1), (1,)],
]
FIRST_RECORD, RECORDS_PER_PAGE = 5, 3  # so that a layer starts in the middle of a page


def random_weights(shape):
    torch.manual_seed(0)
    return RecurrentWeights(
        shape,
        conv=torch.randn(shape.conv_width, shape.conv_channels) / 2,
        conv_bias=torch.randn(shape.conv_channels) / 4,
        decay_rate=-torch.logspace(-3, 1, shape.heads),
        dt_bias=torch.randn(shape.heads),
        norm=torch.rand(shape.heads * shape.value_size) + 0.5,
        norm_epsilon=1e-5,
        skip=None if shape.delta_rule else torch.randn(shape.heads),
        dt_limits=(0.0, float("inf")) if shape.delta_rule else (0.1, 2.0),
    )


def random_rows(shape, rows):
    width = shape.conv_channels + shape.heads * (shape.value_size + 1 + shape.delta_rule)
    return torch.nn.functional.pad(torch.randn(rows, width), (0, -width % 16), value=torch.nan)


class StatePool:
    """Deals out states in scattered pages. What no kernel has written is NaN."""

    def __init__(self, shape, states):
        conv_records = -(-(shape.conv_width - 1) * shape.conv_channels // shape.head_state)
        pages = -(-(FIRST_RECORD + shape.heads + conv_records) // RECORDS_PER_PAGE)
        self.floats = torch.full((states * pages, RECORDS_PER_PAGE * shape.head_state + 64), torch.nan)
        self._free = iter(np.random.default_rng(0).permutation(states * pages).reshape(states, pages))
        self._no_state = np.full(pages, NO_STATE)
        self.latest = {}  # the pages of each sequence's state

    def segments(self, step):
        sources, targets, continues = [], [], []
        for sequence, lengths in enumerate(step):
            for index in range(len(lengths)):
                sources.append(self.latest.get(sequence, self._no_state))
                self.latest[sequence] = next(self._free)
                targets.append(self.latest[sequence])
                continues.append(index > 0)
        row_starts = [0, *accumulate(rows for lengths in step for rows in lengths)]
        return Segments(*(np.array(each, np.int32) for each in (row_starts, sources, targets, continues)))


def layer_state(pool, segments):
    return LayerState(pool, segments, FIRST_RECORD, RECORDS_PER_PAGE)


@dataclass(frozen=True)
class RecurrenceSubject:
    """A backend's recurrent kernel under test."""

    recurrence: Callable  # builds it from `RecurrentWeights`
    array: Callable  # turns a tensor of states into its own type
    rows: Callable  # turns a float32 tensor into its own type of activations
    tolerance: float  # the relative error of a row, and of a record
    plan: Callable = lambda segments: segments  # turns `Segments` into what its `LayerState` holds

    def run(self, weights, steps, inputs):
        """Each step's output, the pool afterwards, and the pages of each sequence's last state."""
        forward = self.recurrence(weights)
        states = StatePool(weights.shape, sum(len(lengths) for step in steps for lengths in step))
        pool, outputs = self.array(states.floats), []
        for step, projected in zip(steps, inputs, strict=True):
            out = forward(self.rows(projected), layer_state(pool, self.plan(states.segments(step))))
            outputs.append(torch.as_tensor(out).float().cpu())
        return outputs, torch.as_tensor(pool).cpu(), states.latest

    def check(self, shape, steps=MIXED_STEPS, edit=lambda projected: projected):
        """Compare the outputs and every stored state. `edit` changes the random inputs."""
        weights = random_weights(shape)
        inputs = [edit(random_rows(shape, sum(map(sum, step)))) for step in steps]
        outputs, pool, _ = self.run(weights, steps, inputs)
        exact_outputs, exact_pool, _ = REFERENCE.run(weights, steps, inputs)
        self._assert_close(torch.cat(outputs), torch.cat(exact_outputs))

        assert pool[exact_pool.isnan()].isnan().all(), "it wrote outside the layer's records"
        # The reference writes zeros past the convolution's inputs, where a kernel need write nothing.
        pool = torch.where(pool.isnan() & (exact_pool == 0) | exact_pool.isnan(), 0, pool)
        records = (each[:, :-64].reshape(-1, shape.head_state) for each in (pool, exact_pool.nan_to_num()))
        self._assert_close(*records)

    def _assert_close(self, ours, exact):
        assert ours.shape == exact.shape
        assert ((ours - exact).norm(dim=1) <= self.tolerance * exact.norm(dim=1)).all()


REFERENCE = RecurrenceSubject(reference_recurrence, lambda x: x, lambda x: x, tolerance=0)
