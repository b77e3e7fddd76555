"""Choosing a token from logits, with no sort of the vocabulary."""

import math
import random

import numpy as np
from numpy.typing import NDArray

from longreach_engine.messages import Logprobs
from longreach_engine.plan import Draw, Sample

Floats = NDArray[np.float32]

_BLOCK = 256


def sample(logits: Floats, raw: Floats, draw: Draw) -> Sample | None:
    """Draw from `logits`, with logprobs from `raw`. None if the largest is not finite."""
    token = int(logits.argmax())  # finds a NaN if there is one
    if not math.isfinite(logits[token]):
        return None
    sampling = draw.sampling
    if not sampling.greedy:
        weights = logits - logits[token]
        if sampling.temperature != 1:
            weights /= sampling.temperature
        np.exp(weights, out=weights)
        floor = sampling.min_p
        if 0 < sampling.top_k < len(weights):
            floor = max(floor, np.partition(weights, -sampling.top_k)[-sampling.top_k])
        if floor:
            weights *= weights >= floor
        token = _pick_from_nucleus(weights, sampling.top_p, random.Random(draw.seed))
    return Sample(
        token, None if sampling.logprobs is None else _logprobs(raw - raw.max(), token, sampling.logprobs)
    )


def _pick_from_nucleus(weights: Floats, top_p: float, rng: random.Random) -> int:
    """Draw until a token lies in the nucleus, which is when those above it hold less than `top_p`.

    A rejection also rules out every token that is no likelier, about half the remaining mass, and
    leaves the proportions inside the nucleus as they were.
    """
    if top_p == 1:
        return _pick(weights, rng)
    bound = top_p * float(weights.sum())
    while True:
        token = _pick(weights, rng)
        weights *= weights > weights[token]
        if float(weights.sum()) < bound:
            return token


def _pick(weights: Floats, rng: random.Random) -> int:
    """Draw a block by its total and then a token in it: a running sum over all would be far slower."""

    def index_by(masses: Floats) -> int:
        running = masses.cumsum(dtype=float)
        return int(running.searchsorted((1 - rng.random()) * running[-1]))

    start = _BLOCK * index_by(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
    return start + index_by(weights[start : start + _BLOCK])


def _logprobs(gaps: Floats, token: int, count: int) -> Logprobs:
    total, count = math.log(np.exp(gaps).sum()), min(count, len(gaps))
    likeliest = gaps.argpartition(-count)[-count:].tolist() if count else []
    top = sorted(
        ((other, float(gaps[other]) - total) for other in likeliest), key=lambda pair: (-pair[1], pair[0])
    )
    return Logprobs(float(gaps[token]) - total, tuple(top))
