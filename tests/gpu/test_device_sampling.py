"""The Triton sampler, against transformers' filters and the CPU's sampler."""

import numpy as np
import pytest
import torch

from longreach_engine import Sampling
from longreach_engine.kernels.gpu import sampling as device
from longreach_engine.plan import SamplingMetadata
from longreach_engine.sampling import sampler as host
from support.driving import TRITON_DEVICE
from support.models import assert_drawn_as_transformers_filters

pytestmark = pytest.mark.slow

LOGITS = np.random.default_rng(0).normal(0, 1.5, 50).astype(np.float32)


def sample(rows, samplings):
    logits = torch.tensor(np.array(rows), device=TRITON_DEVICE)
    return device.sample(
        logits, logits, [SamplingMetadata(sampling, seed) for seed, sampling in enumerate(samplings)]
    )


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0.5}, {"temperature": 1.5, "top_k": 9, "top_p": 0.7, "min_p": 0.05}, {"min_p": 0.3}],
    ids=str,
)
def test_tokens_follow_the_distribution_that_transformers_filters_give(settings):
    sampling = Sampling(**settings)
    samples = sample([LOGITS] * 400, [sampling] * 400).wait()
    assert_drawn_as_transformers_filters([each.token for each in samples], LOGITS, sampling)


def test_rows_keep_their_own_settings_across_a_large_vocabulary():
    logits = np.random.default_rng(1).normal(0, 3, (6, 10_001)).astype(np.float32)
    logits[0, -1], logits[4, 5000], logits[5, 7] = 50, np.nan, np.inf
    samplings = [
        Sampling(temperature=0, logprobs=3),
        Sampling(top_p=1e-6, logprobs=0),
        Sampling(min_p=1),
        Sampling(top_k=2, top_p=0.5, logprobs=20),
        Sampling(logprobs=1),
        Sampling(top_k=5),
    ]
    pending = sample(logits, samplings)
    assert pending.tokens.min() >= 0
    for row, sampling, ours in zip(logits, samplings, pending.wait(), strict=True):
        expected = host.sample(row, row, SamplingMetadata(sampling, 0))
        assert (ours and ours.token) == (expected and expected.token)
        if ours and sampling.logprobs is not None:
            assert ours.logprobs.chosen == pytest.approx(expected.logprobs.chosen, abs=1e-4)
            assert dict(ours.logprobs.top) == pytest.approx(dict(expected.logprobs.top), abs=1e-4)
