"""The tensors that the attention kernels share.

Triton takes a NamedTuple as one argument. Its own tuple class hides any field named `values` or `type`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach_engine.config import ModelShape

_MIN_DOT_SIZE = 16  # `tl.dot` takes no shorter dimension


class LayerKV(NamedTuple):
    """One layer of the paged KV cache. Each page is contiguous, and other layers may lie between two."""

    page_stride: tl.constexpr  # in elements
    scales_page_stride: tl.constexpr
    k_cache: Tensor  # [pages, PAGE_SIZE, KV heads, head size]
    v_cache: Tensor
    k_scales: Tensor | None = None  # [pages, PAGE_SIZE, KV heads, 1] in float32, if the KV is int8
    v_scales: Tensor | None = None

    @staticmethod
    def unstack(tensors: list[Tensor]) -> "LayerKV":
        """From the result of `by_page` or `layer_views` in `tensor_pages.py`."""
        strides = tl.constexpr(tensors[0].stride(1)), tl.constexpr(tensors[-1].stride(1))
        return LayerKV(*strides, *(half for tensor in tensors for half in tensor))


class Partials(NamedTuple):
    """Split-K's workspace, in float32. A partial is one token's attention over some of its keys."""

    out: Tensor  # [partials, heads, head size]
    lse: Tensor  # [partials, heads] the log-sum-exp of the scores, in base e as cuDNN and FlashAttention give

    @staticmethod
    def allocate(count: int, shape: ModelShape, device: torch.device) -> "Partials":
        out = torch.empty(count, shape.heads, shape.head_size, device=device)
        return Partials(out, torch.empty(count, shape.heads, device=device))


def padded_head_size(head_size: int) -> int:
    """A tile's dimensions are powers of two."""
    return int(max(_MIN_DOT_SIZE, triton.next_power_of_2(head_size)))
