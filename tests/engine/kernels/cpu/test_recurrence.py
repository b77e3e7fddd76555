"""The Numba kernel for recurrent layers."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from longreach_engine.config import ModelShape
from longreach_engine.kernels.cpu.backend import unsupported_reason
from longreach_engine.kernels.cpu.recurrence import numba_recurrence
from support.recurrence import SHAPES, RecurrenceSubject, random_rows, random_weights

pytestmark = pytest.mark.slow


def subject(threads=2):
    as_array = torch.Tensor.numpy
    return RecurrenceSubject(partial(numba_recurrence, threads=threads), as_array, as_array, tolerance=3e-4)


@pytest.mark.parametrize("threads", [1, 8])
@pytest.mark.parametrize("name", SHAPES)
def test_prefills_decodes_and_drafts_in_one_batch_match(name, threads):
    subject(threads).check(SHAPES[name])


@pytest.mark.parametrize("name", ["qwen3.5", "nemotron"])
def test_saturated_gates_and_activations_match(name):
    subject().check(SHAPES[name], edit=lambda projected: projected * 40)


@pytest.mark.parametrize("name", SHAPES)
def test_the_bits_depend_on_neither_chunks_nor_threads(name):
    weights, rows = random_weights(SHAPES[name]), random_rows(SHAPES[name], 100)

    def run(chunks, threads):
        inputs = rows.split([sum(lengths) for lengths in chunks])
        outputs, pool, latest = subject(threads).run(weights, [[lengths] for lengths in chunks], inputs)
        return torch.cat(outputs), pool[latest[0]]

    whole, cut = run([(100,)], threads=1), run([(1,), (33, 2), (1, 1, 1), (60,), (1,)], threads=3)
    for one, other in zip(whole, cut, strict=True):
        np.testing.assert_array_equal(one, other)


def test_heads_that_are_not_whole_vectors_are_refused_by_name():
    recurrent = replace(SHAPES["tiny delta"], value_size=24)
    shape = ModelShape(1, 64, 64, 2, 2, 32, 100, True, recurrent=recurrent)
    assert "recurrent layers' value size, 24" in unsupported_reason(shape)
