"""The logprobs of a prompt's own tokens, on any device."""

import torch
from torch import Tensor

from longreach_engine.messages import Logprobs
from longreach_engine.plan import Plan


def take_scores(plan: Plan, logits: Tensor) -> tuple[dict[int, list[Logprobs]], Tensor]:
    """Score the chunks that ask for it. Also returns the rows of `logits` that tokens are drawn from."""
    if not any(chunk.scoring for chunk in plan):
        return {}, logits
    scores, drawing, end = {}, [], 0
    for chunk in plan:
        start, end = end, end + chunk.wanted
        if chunk.draw:
            drawing.append(end - 1)
        if scoring := chunk.scoring:
            logprobs = logits[start : start + len(scoring.targets)].log_softmax(1)
            chosen = logprobs.gather(1, torch.tensor(scoring.targets, device=logits.device)[:, None])[:, 0]
            values, tokens = logprobs.topk(min(scoring.top, logits.shape[1]))
            rows = zip(chosen.tolist(), tokens.tolist(), values.tolist(), strict=True)
            scores[chunk.request_id] = [Logprobs(own, tuple(zip(*top, strict=True))) for own, *top in rows]
    return scores, logits[drawing]
