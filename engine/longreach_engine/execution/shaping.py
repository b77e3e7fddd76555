"""Changing logits before a token is drawn from them, on any device."""

import numpy as np
import torch
from torch import Tensor

from longreach_engine.plan import Draw


def shape_logits(logits: Tensor, draws: list[Draw]) -> Tensor:
    """logits: [draws, vocabulary], which are left as they are."""
    if not any(draw.shaping for draw in draws):
        return logits

    def tensor(values: object) -> Tensor:
        return torch.from_numpy(np.array(values)).to(logits.device)

    shaped = logits.clone()
    for row, draw in zip(shaped, draws, strict=True):
        if not (shaping := draw.shaping):
            continue
        if shaping.seen:
            seen, penalty = tensor(shaping.seen), draw.sampling.repetition_penalty
            values = row[seen]
            row[seen] = torch.where(values > 0, values / penalty, values * penalty)
        if shaping.shifted:
            row[tensor(shaping.shifted)] += tensor(shaping.shifts)
        if shaping.allowed is not None:
            bits = np.unpackbits(np.frombuffer(shaping.allowed, np.uint8), count=len(row), bitorder="little")
            row.masked_fill_(tensor(bits == 0), -torch.inf)
    return shaped
