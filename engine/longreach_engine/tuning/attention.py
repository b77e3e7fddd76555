"""Shifted sparse attention, in the form that transformers calls."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_GROUPS = 4


def shifted_attention(
    module: torch.nn.Module, queries: Tensor, keys: Tensor, values: Tensor, mask: None, *,
    scaling: float | None = None, sliding_window: int | None = None, **_: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """Takes [batch, heads, tokens, size], and returns [batch, tokens, heads, size].

    In training a token sees only its own group, and the second half of the heads has its groups
    shifted by half of one. Their first and last groups are half as long, so nothing wraps around.
    """
    _batch, heads, length, _size = queries.shape
    keys, values = (each.repeat_interleave(heads // each.shape[1], dim=1) for each in (keys, values))
    parts = [each.to(values.dtype) for each in (queries, keys, values)]
    if sliding_window and sliding_window < length:  # it is sparse already
        out = _sliding(parts, sliding_window, scaling)
    elif module.training:
        group = -(-length // _GROUPS)
        first, second = zip(*(each.tensor_split([heads // 2], dim=1) for each in parts), strict=True)
        out = torch.cat(
            [
                _in_groups(list(first), range(group, length, group), scaling),
                _in_groups(list(second), range(group // 2 or 1, length, group), scaling),
            ],
            dim=2,
        )
    else:
        out = _in_groups(parts, range(0), scaling)
    return out, None


def _in_groups(parts: list[Tensor], edges: range, scale: float | None) -> Tensor:
    sizes = [stop - start for start, stop in pairwise([0, *edges, parts[0].shape[2]])]
    groups = zip(*(each.split(sizes, dim=2) for each in parts), strict=True)
    outs = (scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale) for q, k, v in groups)
    return torch.cat([out.transpose(1, 2) for out in outs], dim=1)


def _sliding(parts: list[Tensor], sliding_window: int, scale: float | None) -> Tensor:
    (queries, keys, values), outs = parts, []
    positions = torch.arange(queries.shape[2], device=queries.device)
    for start in range(0, len(positions), sliding_window):
        own, seen = (
            slice(start, start + sliding_window),
            slice(max(start - sliding_window, 0), start + sliding_window),
        )
        distances = positions[own, None] - positions[seen]
        visible = (distances >= 0) & (distances < sliding_window)
        out = scaled_dot_product_attention(
            queries[:, :, own], keys[:, :, seen], values[:, :, seen], visible, scale=scale
        )
        outs.append(out.transpose(1, 2))
    return torch.cat(outs, dim=1)
