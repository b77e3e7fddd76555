"""Scoring: the logprobs of a prompt's own tokens, on any device."""

import torch
from torch import Tensor

from longreach_engine.messages import Logprobs
from longreach_engine.plan import Plan, Scoring


def score_prompts(plan: Plan, logits: Tensor) -> tuple[dict[int, list[Logprobs]], Tensor]:
    """Returns prompt logprobs by request id, and the rows of `logits` that tokens are sampled from."""
    if not any(chunk.scoring for chunk in plan):
        return {}, logits
    prompt_logprobs, sampled_rows, stop = {}, [], 0
    for chunk in plan:
        start, stop = stop, stop + chunk.num_logits
        if chunk.sampling:
            sampled_rows.append(stop - 1)
        if chunk.scoring:
            prompt_logprobs[chunk.request_id] = _score(logits[start:stop], chunk.scoring)
    return prompt_logprobs, logits[sampled_rows]


def _score(logits: Tensor, scoring: Scoring) -> list[Logprobs]:
    logprobs = logits[: len(scoring.targets)].log_softmax(1)
    chosen = logprobs.gather(1, torch.tensor(scoring.targets, device=logits.device)[:, None])[:, 0]
    top_values, top_tokens = logprobs.topk(min(scoring.top, logits.shape[1]))
    rows = zip(chosen.tolist(), top_tokens.tolist(), top_values.tolist(), strict=True)
    return [Logprobs(own, tuple(zip(tokens, values, strict=True))) for own, tokens, values in rows]
