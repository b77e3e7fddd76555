"""The Triton kernels of recurrent layers, against the reference."""

from functools import partial
from itertools import accumulate

import numpy as np
import pytest
import torch

from longreach_engine.config import RecurrentShape
from longreach_engine.kernels.gpu.recurrence.layer import TritonRecurrence
from longreach_engine.kernels.gpu.recurrence.plan import allocate_plan_buffer, upload_plan
from longreach_engine.kernels.recurrence import Segments
from support.driving import TRITON_DEVICE
from support.recurrence import SHAPES, RecurrenceSubject

DEVICE = torch.device(TRITON_DEVICE)
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3}
if DEVICE.type == "cuda":
    TOLERANCES[torch.bfloat16] = 0.04
# The published heads, but few of them, since the interpreter is slow.
REAL_HEADS = {
    "qwen3.5": RecurrentShape(2, 1, 128, 128, 4, delta_rule=True),
    "nemotron": RecurrentShape(2, 1, 128, 64, 4, delta_rule=False),
}


def subject(dtype=torch.float32, buffer=None):
    return RecurrenceSubject(
        partial(TritonRecurrence, device=DEVICE),
        lambda pool: pool.to(DEVICE),
        lambda rows: rows.to(DEVICE, dtype),
        TOLERANCES[dtype],
        partial(upload_plan, device=DEVICE, buffer=buffer),
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["uneven delta", "uneven mamba"])
def test_prefills_checkpoints_decodes_and_drafts_in_one_batch_match(name):
    subject().check(SHAPES[name])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", REAL_HEADS)
def test_the_published_head_sizes_match_in_a_graphs_padded_plan(name, dtype):
    buffer = allocate_plan_buffer(200, 3, DEVICE)
    steps = [[(1,), (3, 130, 1)], [(1, 1), (1,)]]
    subject(dtype, buffer).check(REAL_HEADS[name], steps, lambda rows: rows.to(dtype).float())


@pytest.mark.slow
@pytest.mark.parametrize("a", [-20, 60], ids=["no decay", "forgets at once"])
def test_a_repeated_token_matches_at_either_extreme_of_decay(a):
    """Equal keys with a beta near 1 are the worst case for inverting a tile's matrix."""
    shape = SHAPES["tiny delta"]

    def repeat_first_row(rows):
        gates = rows[0, shape.conv_channels + shape.heads * shape.value_size :]
        gates[: shape.heads], gates[shape.heads : 2 * shape.heads] = a, 8
        return rows[:1].repeat(len(rows), 1)

    subject().check(shape, [[(150,)]], repeat_first_row)


@pytest.mark.parametrize("rows", [1, 15, 16, 80, 256])
def test_a_plan_in_a_buffer_has_the_same_addresses_for_any_batch_of_its_rows(rows):
    rng, buffer, layouts = np.random.default_rng(0), allocate_plan_buffer(rows, 5, DEVICE), set()
    for lengths in ([1], [16], [65], [rows], [1, 1, 65, 65, 65], [1, 17, 64, 130]) * 5:
        stops = accumulate(rng.choice(lengths, rows))
        row_starts = np.array([0, *(stop for stop in stops if stop < rows), rows], np.int32)
        continues, pages = rng.integers(2, size=len(row_starts) - 1), np.zeros((len(row_starts) - 1, 5))
        continues[0] = 0
        plan = upload_plan(Segments(row_starts, pages, pages, continues), DEVICE, buffer)
        layouts.add(tuple((table.storage_offset(), len(table)) for table in plan))
    assert len(layouts) == 1
