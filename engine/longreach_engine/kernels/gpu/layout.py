"""The tensors that the attention kernels share.

Triton takes a NamedTuple as one argument. Its own tuple class hides any field named `values` or `type`.
"""

from typing import NamedTuple

import triton
from torch import Tensor

_MIN_DOT_SIZE = 16  # `tl.dot` takes no shorter dimension


class LayerKV(NamedTuple):
    """One layer of the paged KV cache. A slot is page id * PAGE_SIZE + offset in the page.

    Consecutive pages therefore form an ordinary tensor, which cuDNN or FlashAttention can read in place.
    """

    k_cache: Tensor  # [slots, KV heads, head size]
    v_cache: Tensor
    k_scales: Tensor | None = None  # [slots, KV heads, 1] in float32, if the KV is int8
    v_scales: Tensor | None = None

    @staticmethod
    def unstack(tensors: list[Tensor]) -> "LayerKV":
        """From the result of `TensorPages.layer` or `TensorPages.gather_pages`."""
        return LayerKV(*(half for tensor in tensors for half in tensor))


class Partials(NamedTuple):
    """Split-K's workspace, in float32. A partial is one token's attention over some of its keys."""

    out: Tensor  # [partials, heads, head size]
    lse: Tensor  # [partials, heads] the log-sum-exp of the scores, in base e as cuDNN and FlashAttention give


def padded_head_size(head_size: int) -> int:
    """A tile's dimensions are powers of two."""
    return int(max(_MIN_DOT_SIZE, triton.next_power_of_2(head_size)))
