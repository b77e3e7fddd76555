import numpy as np
import pytest
import torch

from longreach_engine import RequestError, Sampling
from longreach_engine.plan import SamplingMetadata
from longreach_engine.sampling.sampler import sample
from support.models import assert_drawn_as_transformers_filters

LOGITS = np.random.default_rng(0).normal(0, 2.5, 700).astype(np.float32)
DRAWS = 10_000


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 7},
        {"top_p": 0.6},
        {"top_p": 0.01},
        {"min_p": 0.1},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.02},
    ],
    ids=str,
)
def test_tokens_follow_the_distribution_that_transformers_filters_give(settings):
    sampling = Sampling(**settings)
    tokens = [sample(LOGITS, LOGITS, SamplingMetadata(sampling, seed)).token for seed in range(DRAWS)]
    assert_drawn_as_transformers_filters(tokens, LOGITS, sampling)


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 1e-40}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}]
)
def test_extreme_settings_take_the_likeliest_token(settings):
    assert {
        sample(LOGITS, LOGITS, SamplingMetadata(Sampling(**settings), seed)).token for seed in range(20)
    } == {LOGITS.argmax()}


def test_logprobs_are_the_models_own_whatever_the_filters():
    drawn = sample(LOGITS, LOGITS, SamplingMetadata(Sampling(temperature=2, top_k=3, logprobs=5), 0))
    exact = torch.tensor(LOGITS).log_softmax(0)
    assert drawn.logprobs.chosen == pytest.approx(exact[drawn.token].item(), abs=1e-5)
    assert [token for token, _ in drawn.logprobs.top] == exact.topk(5).indices.tolist()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_finite_give_no_token(bad):
    assert sample(np.append(LOGITS, np.float32(bad)), LOGITS, SamplingMetadata(Sampling(), 0)) is None


@pytest.mark.parametrize(
    "settings",
    [{"temperature": float("nan")}, {"top_p": 1.5}, {"top_k": 2.5}, {"max_tokens": 0}, {"seed": 0.5}],
)
def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises(RequestError, match=next(iter(settings))):
        Sampling(**settings)
