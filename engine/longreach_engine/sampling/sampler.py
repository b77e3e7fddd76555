"""The CPU sampler: temperature, min-p, top-k and top-p, without sorting the vocabulary.

The GPU's sampler is a Triton kernel, in `kernels/gpu/sampling.py`.
"""

import math
import random

import numpy as np
from numpy.typing import NDArray

from longreach_engine.messages import Logprobs
from longreach_engine.plan import SampledToken, SamplingMetadata

type Floats = NDArray[np.float32]

_BLOCK = 256  # tokens


def sample(logits: Floats, raw_logits: Floats, metadata: SamplingMetadata) -> SampledToken | None:
    """Sample from `logits`, with logprobs from `raw_logits`. None if the largest logit is not finite."""
    token = int(logits.argmax())  # finds a NaN if there is one
    if not math.isfinite(logits[token]):
        return None
    params = metadata.params
    if not params.greedy:
        weights = logits - logits[token]  # so the likeliest token has weight 1, and min_p is a threshold
        if params.temperature != 1:
            weights /= params.temperature
        np.exp(weights, out=weights)
        threshold = params.min_p
        if 0 < params.top_k < len(weights):
            threshold = max(threshold, np.partition(weights, -params.top_k)[-params.top_k])
        if threshold:
            weights *= weights >= threshold
        token = _sample_top_p(weights, params.top_p, random.Random(metadata.seed))
    if params.logprobs is None:
        return SampledToken(token)
    return SampledToken(token, _logprobs(raw_logits, token, params.logprobs))


def _sample_top_p(weights: Floats, top_p: float, rng: random.Random) -> int:
    """Rejection sampling. A token is in the nucleus if the likelier ones hold less than `top_p` of the mass.

    A rejection also rules out every token that is no likelier, which is about half of the remaining
    mass, and leaves the proportions inside the nucleus as they were.
    """
    if top_p == 1:
        return _multinomial(weights, rng)
    nucleus_mass = top_p * float(weights.sum())
    while True:
        token = _multinomial(weights, rng)
        weights *= weights > weights[token]
        if float(weights.sum()) < nucleus_mass:
            return token


def _multinomial(weights: Floats, rng: random.Random) -> int:
    """Sample a block by its total, and then a token in it. One cumulative sum over all is far slower."""

    def sample_index(masses: Floats) -> int:
        cumulative = masses.cumsum(dtype=float)
        return int(cumulative.searchsorted((1 - rng.random()) * cumulative[-1]))

    start = _BLOCK * sample_index(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
    return start + sample_index(weights[start : start + _BLOCK])


def _logprobs(logits: Floats, token: int, count: int) -> Logprobs:
    shifted, count = logits - logits.max(), min(count, len(logits))
    log_total = math.log(np.exp(shifted).sum())
    likeliest = shifted.argpartition(-count)[-count:].tolist() if count else []
    top = [(other, float(shifted[other]) - log_total) for other in likeliest]
    top.sort(key=lambda pair: (-pair[1], pair[0]))
    return Logprobs(float(shifted[token]) - log_total, tuple(top))
