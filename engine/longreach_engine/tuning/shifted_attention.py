"""LongLoRA's shifted sparse attention (S2-Attn), as an attention function for transformers."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_NUM_GROUPS = 4


def shifted_attention(
    module: torch.nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, head size], and returns [batch, tokens, heads, head size].

    In training, the sequence is split into groups, and a token attends only within its own. For the second
    half of the heads, the groups are shifted by half a group. Their first and last groups are half as long,
    so nothing wraps around. In evaluation, attention is full.
    """
    _batch, heads, length, _head_size = queries.shape
    gqa_group = heads // keys.shape[1]
    queries = queries.to(values.dtype)
    keys = keys.repeat_interleave(gqa_group, dim=1).to(values.dtype)
    values = values.repeat_interleave(gqa_group, dim=1)
    qkv = queries, keys, values
    if sliding_window and sliding_window < length:  # such a layer is sparse already
        return _sliding_window_attention(qkv, sliding_window, scaling), None
    if not module.training:
        return _grouped_attention(qkv, [], scaling), None
    group_size = math.ceil(length / _NUM_GROUPS)
    unshifted, shifted = zip(*(tensor.tensor_split([heads // 2], dim=1) for tensor in qkv), strict=True)
    outputs = [
        _grouped_attention(unshifted, range(group_size, length, group_size), scaling),
        _grouped_attention(shifted, range(group_size // 2 or 1, length, group_size), scaling),
    ]
    return torch.cat(outputs, dim=2), None


def _grouped_attention(qkv: Sequence[Tensor], boundaries: Sequence[int], scale: float | None) -> Tensor:
    """Causal attention within each of the groups into which the boundaries split the tokens."""
    length = qkv[0].shape[2]
    sizes = [stop - start for start, stop in pairwise([0, *boundaries, length])]
    groups = zip(*(tensor.split(sizes, dim=2) for tensor in qkv), strict=True)
    outputs = (scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale) for q, k, v in groups)
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


def _sliding_window_attention(qkv: Sequence[Tensor], sliding_window: int, scale: float | None) -> Tensor:
    """One window of queries at a time, so that no mask is as large as the sequence squared."""
    queries, keys, values = qkv
    positions = torch.arange(queries.shape[2], device=queries.device)
    outputs = []
    for start in range(0, len(positions), sliding_window):
        query_range = slice(start, start + sliding_window)
        key_range = slice(max(start - sliding_window, 0), start + sliding_window)
        distances = positions[query_range, None] - positions[key_range]
        mask = (distances >= 0) & (distances < sliding_window)
        output = scaled_dot_product_attention(
            queries[:, :, query_range], keys[:, :, key_range], values[:, :, key_range], mask, scale=scale
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1)
