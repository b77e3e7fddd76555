"""Recurrent layers: what every backend's kernel takes, and the same computation in plain torch.

The gated delta rule and Mamba-2 are one recurrence over a matrix S, [key size, value size], for each head:

    S = decay * S
    S += outer(k, beta * (v - k @ S))    Mamba-2 leaves out k @ S; its q, k and v are called C, B and x
    out = q @ S

    projected  [rows][q, k, v, z, a, b]    q and k for each key head; v, the gate z and a for each head; b for
                                           each head under the delta rule only. Further columns are padding.
    out        [rows][heads * value size]

q, k and v first go through a causal depthwise convolution and SiLU. With dt = softplus(a + dt_bias),
decay = exp(dt * decay_rate). Head h uses key head h // (heads / key heads).

|        | Gated delta rule                             | Mamba-2                                    |
| q, k   | L2-normalized; q is scaled by key size^-0.5  | As they are                                |
| beta   | sigmoid(b)                                   | dt, after it is clamped to `dt_limits`     |
| Output | RMSNorm of each head, times silu(z)          | (out + skip * v) * silu(z), then RMSNorm   |
|        |                                              | over the heads of each key head            |

A layer's state is its `heads` records, each an S, and then the convolution's last inputs as
[conv width - 1][channels], oldest first, running on from one record to the next (`layout.StateGroup`).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from longreach_engine.config import RecurrentShape

NO_STATE = -1  # in place of a source's pages: the sequence starts here, from zeros
L2_EPSILON = 1e-6


@dataclass(frozen=True)
class RecurrentWeights:
    """Of one rank's heads, in float32."""

    shape: RecurrentShape
    conv: Tensor  # [conv width, channels], the oldest input's weights first
    conv_bias: Tensor  # [channels]
    decay_rate: Tensor  # [heads] -exp(A_log)
    dt_bias: Tensor  # [heads]
    norm: Tensor  # [heads * value size]
    norm_epsilon: float
    skip: Tensor | None = None  # [heads] Mamba-2's D
    dt_limits: tuple[float, float] = (0.0, math.inf)


class Segments(NamedTuple):
    """A batch's rows, cut wherever a state is to be stored. Int32 arrays in the backend's own memory.

    A segment reads its source and writes its target, which is never the same state. So a step can be run
    again, and a checkpoint or a draft token costs no copy.
    """

    row_starts: Any  # [segments + 1]
    sources: Any  # [segments, pages of a state]
    targets: Any  # [segments, pages of a state]
    continues: Any  # [segments] 1 if its source is the target of the segment before it, which must run first


class LayerState(NamedTuple):
    """Record r of a state with these `pages` is at pool[pages[r // per page], r % per page * record size]."""

    pool: Any  # [pages, elements] float32
    segments: Any  # `Segments`, or on a GPU the plan that is made of them
    first_record: int  # of this layer
    records_per_page: int


def reference_recurrence(weights: RecurrentWeights) -> Callable[[Tensor, LayerState], Tensor]:
    shape = weights.shape
    conv_size = (shape.conv_width - 1) * shape.conv_channels
    records = shape.heads + -(-conv_size // shape.head_state)

    def forward(projected: Tensor, state: LayerState) -> Tensor:
        per_page, segments = state.records_per_page, state.segments
        pool = torch.as_tensor(state.pool)[:, : per_page * shape.head_state].unflatten(1, (per_page, -1))
        indices = torch.arange(state.first_record, state.first_record + records)
        out = projected.new_empty(len(projected), shape.heads * shape.value_size)

        def place(pages: Any) -> tuple[Tensor, Tensor]:
            return torch.as_tensor(pages).long()[indices // per_page], indices % per_page

        for index, (source, target) in enumerate(zip(segments.sources, segments.targets, strict=True)):
            rows = slice(int(segments.row_starts[index]), int(segments.row_starts[index + 1]))
            own = torch.zeros(records, shape.head_state) if source[0] == NO_STATE else pool[place(source)]
            matrices = own[: shape.heads].view(shape.heads, shape.key_size, shape.value_size)
            conv_inputs = own[shape.heads :].flatten()[:conv_size].view(-1, shape.conv_channels)
            out[rows] = _run_segment(weights, projected[rows].float(), matrices, conv_inputs)
            pool[place(target)] = own
        return out

    return forward


def _run_segment(
    weights: RecurrentWeights, projected: Tensor, matrices: Tensor, conv_inputs: Tensor
) -> Tensor:
    """This updates `matrices` and `conv_inputs` in place."""
    shape, rows = weights.shape, len(projected)
    keys_width, values_width = shape.key_heads * shape.key_size, shape.heads * shape.value_size
    widths = [shape.conv_channels, values_width, shape.heads, shape.heads if shape.delta_rule else 0]
    inputs, z, a, b = projected[:, : sum(widths)].split(widths, dim=1)

    inputs = torch.cat([conv_inputs, inputs])
    conv_inputs.copy_(inputs[rows:])
    taps = (inputs[tap : tap + rows] * weight for tap, weight in enumerate(weights.conv))
    q, k, v = functional.silu(sum(taps, weights.conv_bias)).split(
        [keys_width, keys_width, values_width], dim=1
    )
    q, k = (
        each.unflatten(1, (shape.key_heads, -1)).repeat_interleave(shape.heads // shape.key_heads, dim=1)
        for each in (q, k)
    )
    v = v.unflatten(1, (shape.heads, -1))
    dt = functional.softplus(a + weights.dt_bias).clamp(*weights.dt_limits)
    decay, beta = (dt * weights.decay_rate).exp(), b.sigmoid() if shape.delta_rule else dt
    if shape.delta_rule:
        q, k = (each * (each.square().sum(-1, keepdim=True) + L2_EPSILON).rsqrt() for each in (q, k))
        q = q * shape.key_size**-0.5

    out = torch.empty_like(v)
    for row in range(rows):
        matrices *= decay[row, :, None, None]
        recalled = (k[row, :, None] @ matrices)[:, 0] if shape.delta_rule else 0
        matrices += k[row, :, :, None] * (beta[row, :, None] * (v[row] - recalled))[:, None]
        out[row] = (q[row, :, None] @ matrices)[:, 0]

    def normalize(groups: Tensor) -> Tensor:
        return (
            functional.rms_norm(groups, groups.shape[-1:], eps=weights.norm_epsilon).flatten(1) * weights.norm
        )

    if weights.skip is None:
        return normalize(out) * functional.silu(z)
    gated = (out + weights.skip[:, None] * v).flatten(1) * functional.silu(z)
    return normalize(gated.unflatten(1, (shape.key_heads, -1)))
