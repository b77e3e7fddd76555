"""The recurrence a tile of rows at a time, on tensor cores, for prefills.

Let S be the state before a tile, d[i] the product of its decays up to row i, and D[i, j] = d[i] / d[j] for
j <= i. Row i adds outer(k[i], u[i]) to the state, where

    u = beta * v                                                         Mamba-2
    u = inverse(I + beta * below_diagonal(D * k @ k.T)) @ (beta * (v - d * k @ S))    the delta rule

Then out = d * q @ S + (D * q @ k.T) @ u, and S becomes d[-1] * S + k.T @ (d[-1] / d * u). One kernel computes
what does not depend on S, for all tiles at once. Another carries S through each chain's tiles in turn.
"""

from typing import NamedTuple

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
from longreach_engine.kernels.gpu.recurrence.plan import TILE_ROWS, RecurrencePlan

_TILE_COLUMNS = 32
_TILE_ROWS = tl.constexpr(TILE_ROWS)
# For float32 inputs. "ieee" runs off the tensor cores, where these tiles spill and take minutes to compile.
_PRECISION = tl.constexpr("tf32x3")
_DOUBLINGS = tl.constexpr(TILE_ROWS.bit_length() - 1)


class _Prepared(NamedTuple):
    """Each is [heads, rows, ...]. A row of a matrix has a column for each row of its tile."""

    log_decays: Tensor  # log(d), in float32
    betas: Tensor  # in float32
    scores: Tensor  # D * q @ k.T
    inverses: Tensor | None  # under the delta rule


@triton.jit
def _invert_unit_lower(below_diagonal: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """inverse(I + below_diagonal), by doubling the inverted blocks along the diagonal:

        inverse([[A, 0], [C, B]]) = [[A', 0], [-B' @ C @ A', B']]

    The shorter way, a product of the matrix's powers, loses every digit when keys repeat.
    """
    i, j = tl.arange(0, _TILE_ROWS)[:, None], tl.arange(0, _TILE_ROWS)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -below_diagonal, 0.0))
    for level in range(1, _DOUBLINGS):
        corners = tl.where((i ^ j) >> level == 1, below_diagonal, 0.0)
        inverse -= tl.dot(
            inverse, tl.dot(corners, inverse, input_precision=PRECISION), input_precision=PRECISION
        )
    return inverse


@triton.jit
def _load_rows(
    source: tl.tensor, rows: tl.tensor, is_row: tl.tensor, STRIDE: tl.constexpr, is_column: tl.tensor
) -> tl.tensor:
    """`source` points to the columns of row 0."""
    return tl.load(source[None, :] + rows[:, None] * STRIDE, is_row[:, None] & is_column[None, :], 0.0)


@triton.jit(do_not_specialize=["num_rows"])
def _prepare_tiles(
    projected: tl.tensor, qkv: tl.tensor, gates: Gates, tiles: tl.tensor, prepared: _Prepared,
    num_rows: tl.tensor, sizes: Sizes,
) -> None:  # fmt: skip
    tile, head = tiles + 2 * tl.program_id(0), tl.program_id(1)
    first, stop = tl.load(tile).to(tl.int64), tl.load(tile + 1)
    if first == stop:
        return
    offsets, dims = tl.arange(0, _TILE_ROWS), tl.arange(0, sizes.padded_key_size)
    rows, is_row = first + offsets, first + offsets < stop
    q_column, k_column, _ = qkv_columns(head, sizes)
    q = _load_rows(qkv + q_column + dims, rows, is_row, sizes.channels, dims < sizes.key_size)
    k = _load_rows(qkv + k_column + dims, rows, is_row, sizes.channels, dims < sizes.key_size)
    log_decay, beta = load_gates(projected, tl.minimum(rows, stop - 1), head, gates, sizes)
    log_decay, index = tl.cumsum(log_decay, 0), head * num_rows + rows
    tl.store(prepared.log_decays + index, log_decay, is_row)
    tl.store(prepared.betas + index, beta, is_row)

    i, j = offsets[:, None], offsets[None, :]
    decays = tl.exp(tl.where(j <= i, log_decay[:, None] - log_decay[None, :], -float("inf")))
    elements = index[:, None] * _TILE_ROWS + j
    tl.store(
        prepared.scores + elements,
        decays * tl.dot(q, tl.trans(k), input_precision=_PRECISION),
        is_row[:, None],
    )
    if sizes.delta_rule:
        overlaps = beta[:, None] * decays * tl.dot(k, tl.trans(k), input_precision=_PRECISION)
        # TF32 has as many digits as the 16-bit types that the result is rounded to.
        inverse = _invert_unit_lower(
            tl.where(j < i, overlaps, 0.0), _PRECISION if k.dtype.is_fp32() else "tf32"
        )
        tl.store(prepared.inverses + elements, inverse, is_row[:, None])


@triton.jit(do_not_specialize=["first_record", "num_rows"])
def _scan_tiles(
    qkv: tl.tensor, prepared: _Prepared, chains: tl.tensor, row_starts: tl.tensor, states: States,
    first_record: tl.tensor, mixed: tl.tensor, num_rows: tl.tensor, sizes: Sizes, TILE_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    chain, head = chains + 2 * tl.program_id(2), tl.program_id(1)
    first_segment, stop_segment = tl.load(chain), tl.load(chain + 1)
    if first_segment == stop_segment:
        return
    offsets, dims = tl.arange(0, _TILE_ROWS), tl.arange(0, sizes.padded_key_size)
    columns = tl.program_id(0) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    is_dim, is_column = dims < sizes.key_size, columns < sizes.value_size
    record = (first_record + head) * (sizes.key_size * sizes.value_size)
    elements, mask = dims[:, None] * sizes.value_size + columns, is_dim[:, None] & is_column
    q_column, k_column, v_column = qkv_columns(head, sizes)

    matrix = load_state(states, first_segment, record, elements, mask)
    for segment in range(first_segment, stop_segment):
        stop = tl.load(row_starts + segment + 1)
        for first in range(tl.load(row_starts + segment), stop, _TILE_ROWS):
            rows, is_row = (first + offsets).to(tl.int64), first + offsets < stop
            index, last = head * num_rows + rows, head * num_rows + tl.minimum(first + _TILE_ROWS, stop) - 1
            log_decay = tl.load(prepared.log_decays + index, is_row, 0.0)[:, None]
            last_log_decay = tl.load(prepared.log_decays + last)
            k = _load_rows(qkv + k_column + dims, rows, is_row, sizes.channels, is_dim)
            rounded = matrix.to(k.dtype)

            u = _load_rows(qkv + v_column + columns, rows, is_row, sizes.channels, is_column).to(tl.float32)
            if sizes.delta_rule:
                u -= tl.exp(log_decay) * tl.dot(k, rounded, input_precision=_PRECISION)
            u *= tl.load(prepared.betas + index, is_row, 0.0)[:, None]
            if sizes.delta_rule:
                inverse = _load_rows(prepared.inverses + offsets, index, is_row, _TILE_ROWS, offsets >= 0)
                u = tl.dot(inverse, u.to(k.dtype), input_precision=_PRECISION)

            q = _load_rows(qkv + q_column + dims, rows, is_row, sizes.channels, is_dim)
            out = tl.exp(log_decay) * tl.dot(q, rounded, input_precision=_PRECISION)
            scores = _load_rows(prepared.scores + offsets, index, is_row, _TILE_ROWS, offsets >= 0)
            out = tl.dot(scores, u.to(k.dtype), out, input_precision=_PRECISION)
            target = mixed + (rows[:, None] * sizes.heads + head) * sizes.value_size + columns
            tl.store(target, out, is_row[:, None] & is_column)

            decayed = (u * tl.exp(last_log_decay - log_decay)).to(k.dtype)
            matrix = tl.dot(tl.trans(k), decayed, matrix * tl.exp(last_log_decay), input_precision=_PRECISION)
        store_state(states, segment, record, elements, matrix, mask)


def scan_tiles(
    projected: Tensor, qkv: Tensor, gates: Gates, plan: RecurrencePlan, states: States, first_record: int,
    mixed: Tensor, sizes: Sizes,
) -> None:  # fmt: skip
    """Fill the chunked chains' rows of `mixed`, and store their matrices."""
    rows, heads, value_size = mixed.shape
    scores = qkv.new_empty(heads, rows, TILE_ROWS)
    inverses = qkv.new_empty(scores.shape) if sizes.delta_rule else None
    prepared = _Prepared(mixed.new_empty(heads, rows), mixed.new_empty(heads, rows), scores, inverses)
    _prepare_tiles[len(plan.tiles) // 2, heads](projected, qkv, gates, plan.tiles, prepared, rows, sizes)
    _scan_tiles[triton.cdiv(value_size, _TILE_COLUMNS), heads, len(plan.chunked_chains) // 2](
        qkv, prepared, plan.chunked_chains, plan.row_starts, states, first_record, mixed, rows, sizes,
        _TILE_COLUMNS, num_stages=2 if qkv.itemsize == 2 else 1,
    )  # fmt: skip
