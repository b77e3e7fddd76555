"""Applying the logits processors' edits to a batch of logits, on any device."""

import numpy as np
import torch
from torch import Tensor

from longreach_engine.kernels.gpu.transfer import upload
from longreach_engine.plan import SamplingMetadata


def process_logits(logits: Tensor, sampling: list[SamplingMetadata]) -> Tensor:
    """`logits` has a row for each of `sampling`. It is left unchanged, since logprobs are taken from it."""
    if not any(metadata.logits_edits for metadata in sampling):
        return logits

    def to_device(values: object) -> Tensor:
        """A copy from pageable memory would wait for the forward pass that is queued on a GPU."""
        return upload([np.asarray(values)], logits.device)[0]

    processed = logits.clone()
    for row, metadata in zip(processed, sampling, strict=True):
        if not (edits := metadata.logits_edits):
            continue
        if edits.repeated_tokens:
            repeated, penalty = to_device(edits.repeated_tokens), metadata.params.repetition_penalty
            values = row[repeated]
            row[repeated] = torch.where(values > 0, values / penalty, values * penalty)
        if edits.biased_tokens:
            row[to_device(edits.biased_tokens)] += to_device(edits.biases)
        if edits.grammar_bitmask is not None:
            bitmask = np.frombuffer(edits.grammar_bitmask, np.uint8)
            allowed = np.unpackbits(bitmask, count=len(row), bitorder="little")
            row.masked_fill_(to_device(allowed == 0), -torch.inf)
    return processed
