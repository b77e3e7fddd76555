"""The recurrence row by row, for decodes and draft tokens. Reading and writing the state bounds its speed.

The columns of S do not mix, so a program takes one chain, one head and a tile of columns.
"""

import triton
import triton.language as tl
from torch import Tensor

from longreach_engine.kernels.gpu.recurrence.layout import (
    Gates,
    Sizes,
    States,
    load_gates,
    load_state,
    qkv_columns,
    store_state,
)
from longreach_engine.kernels.gpu.recurrence.plan import RecurrencePlan

_TILE_COLUMNS = 32


@triton.jit(do_not_specialize=["first_record"])
def _scan_rows(
    projected: tl.tensor, qkv: tl.tensor, gates: Gates, chains: tl.tensor, row_starts: tl.tensor,
    states: States, first_record: tl.tensor, mixed: tl.tensor, sizes: Sizes, TILE_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    chain, head = chains + 2 * tl.program_id(2), tl.program_id(1)
    first_segment, stop_segment = tl.load(chain), tl.load(chain + 1)
    if first_segment == stop_segment:
        return
    dims = tl.arange(0, sizes.padded_key_size)
    columns = tl.program_id(0) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    is_dim, is_column = dims < sizes.key_size, columns < sizes.value_size
    record = (first_record + head) * (sizes.key_size * sizes.value_size)
    elements, mask = dims[:, None] * sizes.value_size + columns, is_dim[:, None] & is_column
    q_column, k_column, v_column = qkv_columns(head, sizes)

    matrix = load_state(states, first_segment, record, elements, mask)
    for segment in range(first_segment, stop_segment):
        for row in range(tl.load(row_starts + segment), tl.load(row_starts + segment + 1)):
            long_row = tl.cast(row, tl.int64)
            own = qkv + long_row * sizes.channels
            q = tl.load(own + q_column + dims, is_dim, 0.0).to(tl.float32)[:, None]
            k = tl.load(own + k_column + dims, is_dim, 0.0).to(tl.float32)[:, None]
            v = tl.load(own + v_column + columns, is_column, 0.0).to(tl.float32)
            log_decay, beta = load_gates(projected, long_row, head, gates, sizes)
            matrix *= tl.exp(log_decay)
            if sizes.delta_rule:
                v -= tl.sum(k * matrix, 0)
            matrix += k * (beta * v)[None, :]
            target = mixed + (long_row * sizes.heads + head) * sizes.value_size + columns
            tl.store(target, tl.sum(q * matrix, 0), is_column)
        store_state(states, segment, record, elements, matrix, mask)


def scan_rows(
    projected: Tensor, qkv: Tensor, gates: Gates, plan: RecurrencePlan, states: States, first_record: int,
    mixed: Tensor, sizes: Sizes,
) -> None:  # fmt: skip
    """Fill the stepwise chains' rows of `mixed`, and store their matrices."""
    _, heads, value_size = mixed.shape
    _scan_rows[triton.cdiv(value_size, _TILE_COLUMNS), heads, len(plan.stepwise_chains) // 2](
        projected, qkv, gates, plan.stepwise_chains, plan.row_starts, states, first_record, mixed, sizes,
        _TILE_COLUMNS,
    )  # fmt: skip
