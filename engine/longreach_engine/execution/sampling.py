"""Choosing a token from logits, with no sort of the vocabulary."""

import math
import random

import torch
from torch import Tensor

from longreach_engine.messages import Logprobs
from longreach_engine.plan import Draw, Sample

_GREEDY_BELOW = 1e-5  # temperatures whose inverse would overflow the logits
_BLOCK = 256


def sample(logits: Tensor, draw: Draw) -> Sample | None:
    """logits: [vocabulary], in float32. Returns None if the model produced NaN or infinity."""
    peak = logits.amax().item()
    if not math.isfinite(peak):
        return None
    sampling = draw.sampling
    if sampling.temperature < _GREEDY_BELOW or sampling.top_k == 1 or sampling.top_p == 0:
        token = int(logits.numpy().argmax())
    else:
        weights = (logits - peak).div_(sampling.temperature).exp_()
        floor = sampling.min_p
        if 0 < sampling.top_k < len(weights):
            floor = max(floor, weights.topk(sampling.top_k, sorted=False).values.min().item())
        if floor:
            weights.masked_fill_(weights < floor, 0)
        token = _pick_from_nucleus(weights, sampling.top_p, random.Random(draw.seed))
    return Sample(token, None if sampling.logprobs is None else _logprobs(logits, token, sampling.logprobs))


def _pick_from_nucleus(weights: Tensor, top_p: float, rng: random.Random) -> int:
    """Draw until a token lies in the nucleus, which is when those above it hold less than `top_p`.

    A rejection also rules out every token that is no likelier, about half the remaining mass, and
    leaves the proportions inside the nucleus as they were.
    """
    if top_p == 1:
        return _pick(weights, rng)
    bound = top_p * weights.sum().item()
    while True:
        token = _pick(weights, rng)
        weights = torch.threshold(weights, weights[token].item(), 0)
        above = weights.sum().item()
        if above < bound or above == 0:
            return token


def _pick(weights: Tensor, rng: random.Random) -> int:
    """Draw a block by its total and then a token in it: a running sum over all would be far slower."""

    def index_by(masses: Tensor) -> int:
        running = masses.numpy().cumsum(dtype=float)
        return int(running.searchsorted((1 - rng.random()) * running[-1]))

    if spare := -len(weights) % _BLOCK:
        weights = torch.nn.functional.pad(weights, (0, spare))
    blocks = weights.view(-1, _BLOCK)
    block = index_by(blocks.sum(1))
    return block * _BLOCK + index_by(blocks[block])


def _logprobs(logits: Tensor, token: int, count: int) -> Logprobs:
    logprobs = logits.log_softmax(0)
    values, tokens = logprobs.topk(min(count, len(logprobs)))
    return Logprobs(logprobs[token].item(), tuple(zip(tokens.tolist(), values.tolist(), strict=True)))
