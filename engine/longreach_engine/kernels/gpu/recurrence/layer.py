"""One recurrent layer between its two projections: three launches, and two more in a step with a prefill."""

import torch
import triton.language as tl
from torch import Tensor

from longreach_engine.kernels.gpu.layout import padded_head_size
from longreach_engine.kernels.gpu.recurrence.chunked import scan_tiles
from longreach_engine.kernels.gpu.recurrence.convolution import convolve
from longreach_engine.kernels.gpu.recurrence.gated_norm import gated_norm
from longreach_engine.kernels.gpu.recurrence.layout import Gates, Sizes, States
from longreach_engine.kernels.gpu.recurrence.plan import RecurrencePlan
from longreach_engine.kernels.gpu.recurrence.stepwise import scan_rows
from longreach_engine.kernels.recurrence import LayerState, RecurrentWeights


class TritonRecurrence:
    def __init__(self, weights: RecurrentWeights, device: torch.device) -> None:
        self._shape, self._norm_epsilon = weights.shape, weights.norm_epsilon
        self._conv, self._conv_bias = weights.conv.to(device).contiguous(), weights.conv_bias.to(device)
        self._norm, self._skip = (
            weights.norm.to(device),
            None if weights.skip is None else weights.skip.to(device),
        )
        dt_limits = (tl.constexpr(float(limit)) for limit in weights.dt_limits)
        self._gates = Gates(weights.decay_rate.to(device), weights.dt_bias.to(device), *dt_limits)

    def __call__(self, projected: Tensor, state: LayerState) -> Tensor:
        plan: RecurrencePlan = state.segments
        shape, sizes, states = self._shape, self._sizes(projected), self._states(state)
        qkv = convolve(projected, self._conv, self._conv_bias, plan, states, state.first_record, sizes)
        mixed = projected.new_empty(len(projected), shape.heads, shape.value_size, dtype=torch.float32)
        for scan, chains in ((scan_rows, plan.stepwise_chains), (scan_tiles, plan.chunked_chains)):
            if len(chains):
                scan(projected, qkv, self._gates, plan, states, state.first_record, mixed, sizes)
        return gated_norm(mixed, projected, qkv, self._norm, self._norm_epsilon, self._skip, sizes)

    def _sizes(self, projected: Tensor) -> Sizes:
        shape = self._shape
        return Sizes(
            delta_rule=tl.constexpr(shape.delta_rule),
            heads=tl.constexpr(shape.heads),
            key_heads=tl.constexpr(shape.key_heads),
            key_size=tl.constexpr(shape.key_size),
            padded_key_size=tl.constexpr(padded_head_size(shape.key_size)),
            value_size=tl.constexpr(shape.value_size),
            channels=tl.constexpr(shape.conv_channels),
            projected_width=tl.constexpr(projected.shape[1]),
        )

    def _states(self, state: LayerState) -> States:
        plan: RecurrencePlan = state.segments
        return States(
            state.pool,
            plan.sources,
            plan.targets,
            pages=tl.constexpr(len(plan.sources) // (len(plan.row_starts) - 1)),
            page_elements=tl.constexpr(state.records_per_page * self._shape.head_state),
            page_stride=tl.constexpr(state.pool.stride(0)),
        )
