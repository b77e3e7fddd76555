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
