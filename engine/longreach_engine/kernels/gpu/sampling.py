"""Sampling on the GPU, with no sort and no sync with the host.

A token is sampled by the Gumbel-max trick. Top-k and min-p set a lowest logit. Top-p is rejection sampling:
if the token lies outside the nucleus, it and every token that is no likelier are ruled out, and the best of
the rest is taken under the same noise.

    logits       [rows, vocabulary] in float32
    settings     [rows, 3] as `_settings` gives them
    kth_logits   [rows] the lowest logit that top-k allows
    seeds        [rows]
    sampled      [rows] token ids, or -1 where the logits were not finite
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
import xxhash
from torch import Tensor

from longreach_engine.kernels.gpu.transfer import download, upload
from longreach_engine.messages import Logprobs, Sampling
from longreach_engine.plan import SampledToken, SamplingMetadata

_MAX_TILE = 4096
_INFINITY = tl.constexpr(math.inf)


class _Distribution(NamedTuple):
    """One row's distribution before top-p."""

    logits: tl.tensor  # a pointer
    max_logit: tl.tensor
    min_logit: tl.tensor  # top-k and min-p rule out anything lower
    inverse_temperature: tl.tensor


@triton.jit
def _gumbel_noise(seed: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    # Small uniforms give the winning noise. float32 resolves them well but 1 - u loses that, so use a series.
    uniform = tl.rand(seed, tokens) + 2.0**-32
    exponential = tl.where(uniform < 2.0**-10, uniform + uniform * uniform / 2, -tl.log(1 - uniform))
    return -tl.log(exponential)


@triton.jit
def _reduce_argmax(scores: tl.tensor, tokens: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tl.tuple:
    """The best score, and the lowest token id that has it."""
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, tokens, VOCAB_SIZE))


@triton.jit
def _argmax(logits: tl.tensor, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """The largest logit and its token. NaN counts as infinity, so that the caller notices it."""
    best, best_tokens = tl.full((TILE,), -_INFINITY, tl.float32), tl.zeros((TILE,), tl.int32)
    for first in range(0, VOCAB_SIZE, TILE):
        tokens = first + tl.arange(0, TILE)
        tile = tl.load(logits + tokens, tokens < VOCAB_SIZE, -_INFINITY)
        scores = tl.where(tile == tile, tile, _INFINITY)
        best, best_tokens = tl.maximum(best, scores), tl.where(scores > best, tokens, best_tokens)
    return _reduce_argmax(best, best_tokens, VOCAB_SIZE)


@triton.jit
def _gumbel_argmax(
    row: _Distribution, rejected_logit: tl.tensor, seed: tl.tensor, VOCAB_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Sample among the tokens whose logits are above `rejected_logit`."""
    best, best_tokens = tl.full((TILE,), -_INFINITY, tl.float32), tl.zeros((TILE,), tl.int32)
    for first in range(0, VOCAB_SIZE, TILE):
        tokens = first + tl.arange(0, TILE)
        tile = tl.load(row.logits + tokens, tokens < VOCAB_SIZE, -_INFINITY)
        allowed = (tile >= row.min_logit) & (tile > rejected_logit)
        noisy = (tile - row.max_logit) * row.inverse_temperature + _gumbel_noise(seed, tokens)
        scores = tl.where(allowed, noisy, -_INFINITY)
        best, best_tokens = tl.maximum(best, scores), tl.where(scores > best, tokens, best_tokens)
    return _reduce_argmax(best, best_tokens, VOCAB_SIZE)[1]


@triton.jit
def _probability_above(
    row: _Distribution, logit: tl.tensor, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The total probability of the tokens whose logits are above `logit`."""
    above, total = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
    for first in range(0, VOCAB_SIZE, TILE):
        tokens = first + tl.arange(0, TILE)
        tile = tl.load(row.logits + tokens, tokens < VOCAB_SIZE, -_INFINITY)
        weight = tl.where(
            tile >= row.min_logit, tl.exp((tile - row.max_logit) * row.inverse_temperature), 0.0
        )
        above, total = above + tl.where(tile > logit, weight, 0.0), total + weight
    return tl.sum(above) / tl.sum(total)


@triton.jit
def _sample(
    logits: tl.tensor, settings: tl.tensor, kth_logits: tl.tensor, seeds: tl.tensor, sampled: tl.tensor,
    VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0)
    logits, settings, seed = logits + index * VOCAB_SIZE, settings + index * 3, tl.load(seeds + index)
    inverse_temperature, top_p, min_p_offset = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    max_logit, token = _argmax(logits, VOCAB_SIZE, TILE)
    min_logit = tl.maximum(tl.load(kth_logits + index), max_logit + min_p_offset)
    row = _Distribution(logits, max_logit, min_logit, inverse_temperature)

    is_finite = tl.abs(max_logit) < _INFINITY
    needs_sample = is_finite & (inverse_temperature > 0)
    last_logit = tl.full((), -_INFINITY, tl.float32)
    while needs_sample:
        token = _gumbel_argmax(row, last_logit, seed, VOCAB_SIZE, TILE)
        last_logit = tl.load(logits + token)
        needs_sample = (top_p < 1) & (last_logit < max_logit)  # the likeliest token is always in the nucleus
        if needs_sample:
            needs_sample = _probability_above(row, last_logit, VOCAB_SIZE, TILE) >= top_p
    tl.store(sampled + index, tl.where(is_finite, token, -1))


@dataclass(frozen=True)
class PendingSamples:
    tokens: Tensor  # on the device. They are valid ids even where the logits were not finite.
    wait: Callable[[], list[SampledToken | None]]


def sample(logits: Tensor, raw_logits: Tensor, metadata: list[SamplingMetadata]) -> PendingSamples:
    """Queue the sampling of a token from each row of `logits`. Logprobs come from `raw_logits`."""
    sampled = _launch(logits, metadata)
    tokens, results = sampled.clamp(min=0), [sampled]
    top_counts = [each.params.logprobs for each in metadata]
    if requested := [count for count in top_counts if count is not None]:
        logprobs = raw_logits.log_softmax(1)
        token_logprobs = logprobs.gather(1, tokens[:, None].long())[:, 0]
        results += [token_logprobs, *logprobs.topk(min(max(requested), logits.shape[1]))]
    wait_for_results = download(results)

    def wait() -> list[SampledToken | None]:
        return [_sampled_token(*row) for row in zip(top_counts, *wait_for_results(), strict=True)]

    return PendingSamples(tokens, wait)


def _launch(logits: Tensor, metadata: list[SamplingMetadata]) -> Tensor:
    rows, vocab_size = len(metadata), logits.shape[1]
    top_ks = [each.params.top_k if 1 < each.params.top_k < vocab_size else 0 for each in metadata]
    int63_seeds = [xxhash.xxh3_64_intdigest(str(each.seed).encode()) >> 1 for each in metadata]
    settings, kth_logits, seeds, top_k = upload(
        [
            np.array([_settings(each.params) for each in metadata], np.float32),
            np.full(rows, -np.inf, np.float32),
            np.array(int63_seeds, np.int64),
            np.array(top_ks, np.int64),
        ],
        logits.device,
    )
    if any(top_ks):
        kth_largest = logits.topk(max(top_ks)).values.gather(1, (top_k[:, None] - 1).clamp(min=0))
        kth_logits = torch.where(top_k > 0, kth_largest[:, 0], kth_logits)
    sampled = torch.empty(rows, dtype=torch.int32, device=logits.device)
    tile = min(_MAX_TILE, triton.next_power_of_2(vocab_size))
    _sample[(rows,)](logits, settings, kth_logits, seeds, sampled, vocab_size, tile, num_warps=16)
    return sampled


def _settings(params: Sampling) -> tuple[float, float, float]:
    """1 / temperature (0 for greedy), top_p, and the lowest logit that min_p allows, less the largest."""
    if params.greedy:
        return 0, 1, 0
    min_p_offset = math.log(params.min_p) * params.temperature if params.min_p else -math.inf
    return 1 / params.temperature, params.top_p, min_p_offset


def _sampled_token(top_count: int | None, token: int, *logprobs: Any) -> SampledToken | None:
    if token < 0:
        return None
    if top_count is None:
        return SampledToken(token)
    token_logprob, top_logprobs, top_tokens = logprobs
    top = zip(top_tokens[:top_count], top_logprobs[:top_count], strict=True)
    return SampledToken(token, Logprobs(token_logprob, tuple(top)))
