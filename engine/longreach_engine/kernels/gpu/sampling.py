"""Choosing tokens on the device, with no sort and no wait for the host.

A draw is the largest of the logits plus Gumbel noise. If it lies outside the nucleus, every token
that is no likelier is ruled out and the largest of the rest is taken, under the same noise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
import xxhash
from torch import Tensor

from longreach_engine.kernels.gpu.transfer import download, upload
from longreach_engine.messages import Logprobs
from longreach_engine.plan import SampledToken, SamplingMetadata

_BLOCK = 4096
_INFINITY = tl.constexpr(math.inf)


@triton.jit
def _gumbel(seed: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    # The winners come from the smallest uniforms, where float32 is finest but log(1 - u) is not.
    uniform = tl.rand(seed, tokens) + 2.0**-32
    return -tl.log(tl.where(uniform < 2.0**-10, uniform + uniform * uniform / 2, -tl.log(1 - uniform)))


@triton.jit
def _best(
    logits: tl.tensor, peak: tl.tensor, sharpness: tl.tensor, floor: tl.tensor, rejected: tl.tensor,
    seed: tl.tensor, NOISY: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The best score, and its token, among logits that are at least `floor` and above `rejected`."""
    scores, winners = tl.full((BLOCK,), -_INFINITY, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, SIZE, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        score = tl.load(logits + tokens, tokens < SIZE, -_INFINITY)
        if NOISY:
            allowed = (score >= floor) & (score > rejected)
            score = tl.where(allowed, (score - peak) * sharpness + _gumbel(seed, tokens), -_INFINITY)
        else:
            score = tl.where(score == score, score, _INFINITY)  # so that a NaN is noticed
        scores, winners = tl.maximum(scores, score), tl.where(score > scores, tokens, winners)
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, winners, SIZE))


@triton.jit
def _share_above(
    logits: tl.tensor, peak: tl.tensor, sharpness: tl.tensor, floor: tl.tensor, level: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of the probability at or above `floor`, the part that is above `level`."""
    above, total = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, SIZE, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        logit = tl.load(logits + tokens, tokens < SIZE, -_INFINITY)
        weight = tl.where(logit >= floor, tl.exp((logit - peak) * sharpness), 0.0)
        above, total = above + tl.where(logit > level, weight, 0.0), total + weight
    return tl.sum(above) / tl.sum(total)


@triton.jit
def _sample(
    logits: tl.tensor, settings: tl.tensor, floors: tl.tensor, seeds: tl.tensor, chosen: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    logits, seed, floor = logits + row * SIZE, tl.load(seeds + row), tl.load(floors + row)
    sharpness, top_p = tl.load(settings + 3 * row), tl.load(settings + 3 * row + 1)
    rejected = tl.full((), -_INFINITY, tl.float32)
    peak, token = _best(logits, floor, sharpness, floor, rejected, seed, False, SIZE, BLOCK)
    finite = tl.abs(peak) < _INFINITY
    floor = tl.maximum(floor, peak + tl.load(settings + 3 * row + 2))
    drawing = finite & (sharpness > 0)
    while drawing:
        token = _best(logits, peak, sharpness, floor, rejected, seed, True, SIZE, BLOCK)[1]
        rejected = tl.load(logits + token)
        drawing = (top_p < 1) & (rejected < peak)
        if drawing:
            drawing = _share_above(logits, peak, sharpness, floor, rejected, SIZE, BLOCK) >= top_p
    tl.store(chosen + row, tl.where(finite, token, -1))


@dataclass(frozen=True)
class Drawn:
    tokens: Tensor  # on the device, and valid ids even where the logits were not finite
    wait: Callable[[], list[SampledToken | None]]


def _settings(draw: SamplingMetadata) -> tuple[float, float, float]:
    """1 / temperature (0 for greedy), top_p, and how far below the peak min_p reaches."""
    sampling = draw.params
    if sampling.greedy:
        return 0, 1, 0
    sliding_window = math.log(sampling.min_p) * sampling.temperature if sampling.min_p else -math.inf
    return 1 / sampling.temperature, sampling.top_p, sliding_window


def sample(logits: Tensor, raw: Tensor, draws: list[SamplingMetadata]) -> Drawn:
    """Draw from `logits`, with logprobs from `raw`. Both: [draws, vocabulary], in float32."""
    size = logits.shape[1]
    ranks = [draw.params.top_k if 1 < draw.params.top_k < size else 0 for draw in draws]
    seeds = [xxhash.xxh3_64_intdigest(str(draw.seed).encode()) >> 1 for draw in draws]
    arrays = [
        np.array([_settings(draw) for draw in draws], np.float32),
        np.full(len(draws), -np.inf, np.float32),
    ]
    settings, floors, seeded, ranked = upload(
        [*arrays, np.array(seeds, np.int64), np.array(ranks, np.int64)], logits.device
    )
    if any(ranks):
        kth = logits.topk(max(ranks)).values.gather(1, (ranked[:, None] - 1).clamp(min=0))
        floors = torch.where(ranked > 0, kth[:, 0], floors)
    chosen = torch.empty(len(draws), dtype=torch.int32, device=logits.device)
    block = min(_BLOCK, triton.next_power_of_2(size))
    _sample[(len(draws),)](logits, settings, floors, seeded, chosen, size, block, num_warps=16)

    tokens, results = chosen.clamp(min=0), [chosen]
    counts = [draw.params.logprobs for draw in draws]
    if wanted := [count for count in counts if count is not None]:
        logprobs = raw.log_softmax(1)
        results += [logprobs.gather(1, tokens[:, None].long())[:, 0], *logprobs.topk(min(max(wanted), size))]
    fetch = download(results)

    def one(count: int | None, token: int, *scores: Any) -> SampledToken | None:
        if token < 0:
            return None
        if count is None:
            return SampledToken(token)
        logprob, values, likeliest = scores
        return SampledToken(
            token, Logprobs(logprob, tuple(zip(likeliest[:count], values[:count], strict=True)))
        )

    return Drawn(tokens, lambda: [one(*row) for row in zip(counts, *fetch(), strict=True)])
