"""Paged causal attention on tensor cores, for prompts and decoding alike.

A *row* is one query head of one token. The rows that share a KV head are numbered token by token,
so that a group reads its keys once. A *task* takes a block of rows over a range of keys, and
leaves a *partial*: an output and its log-sum-exp. `merge` then folds each token's partials.
Partials are [partial][head][head size] and [partial][head] in float32; `pages.py` has the KV layout.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from longreach_engine.config import FULL_ATTENTION, PAGE_SIZE, ModelShape
from longreach_engine.kernels.attention_options import AttentionOptions
from longreach_engine.kernels.gpu.tasks import TASK_COLUMNS, Tiling
from longreach_engine.kernels.interface import KVShard

_PAGE = tl.constexpr(PAGE_SIZE)
_FULL_ATTENTION = tl.constexpr(FULL_ATTENTION)
_COLUMNS = tl.constexpr(TASK_COLUMNS)
_NOTHING = tl.constexpr(-1e30)  # the log-sum-exp of no keys; finite, so that differences are not NaN
_LN_2 = tl.constexpr(math.log(2))
_FEW_TOKENS = 128  # up to here a token has many partials, and beyond it few


@triton.jit
def _own_keys(position: tl.tensor, shard: tl.tensor, SHARDS: tl.constexpr) -> tl.tensor:
    """How many of a stripe's keys lie before a position."""
    whole = position // (SHARDS * _PAGE)
    return whole * _PAGE + tl.minimum(tl.maximum(position - (whole * SHARDS + shard) * _PAGE, 0), _PAGE)


@triton.jit
def _attend_keys(
    state: tl.tuple, queries: tl.tensor, positions: tl.tensor, kv: tl.tuple, table: tl.tensor,
    shard: tl.tensor, start: tl.tensor, stop: tl.tensor, MASKED: tl.constexpr, SHARDS: tl.constexpr,
    SCALE: tl.constexpr, SLIDING_WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, KEYS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Carry an online softmax, in base 2, over keys `start` up to `stop`.

    `kv` has one head's keys and values and, if they are int8, the scales of each.
    """
    mixed, peak, total = state
    offsets, dims = tl.arange(0, KEYS), tl.arange(0, SIZE_BLOCK)[None, :]
    low, high = start, stop
    if SHARDS > 1:
        low, high = _own_keys(start, shard, SHARDS), _own_keys(stop, shard, SHARDS)
    for own in range(low, high, KEYS):
        first = own if SHARDS == 1 else own + (own // _PAGE * (SHARDS - 1) + shard) * _PAGE
        index = first // _PAGE
        slot = (tl.load(table + index).to(tl.int64) - index) * _PAGE + first
        at, written = slot * KV_HEADS * SIZE + (offsets[:, None] * KV_HEADS * SIZE + dims), dims < SIZE
        if MASKED:  # a later slot may hold an earlier owner's NaN, which would survive a weight of 0
            written = written & (first + offsets[:, None] < stop)
        scores = tl.dot(
            queries, tl.trans(tl.load(kv[0] + at, written, 0).to(queries.dtype)), input_precision="ieee"
        )
        if len(kv) > 2:
            scores *= tl.load(kv[2] + (slot + offsets) * KV_HEADS, first + offsets < stop, 0.0)[None, :]
        if MASKED:
            distances = positions[:, None] - (first + offsets[None, :])
            scores = tl.where((distances >= 0) & (distances < SLIDING_WINDOW), scores, -float("inf"))
        raised = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights, fade = tl.exp2(scores * SCALE - raised[:, None]), tl.exp2(peak - raised)
        tile = tl.load(kv[1] + at, written, 0)
        if len(kv) > 2:
            tile *= tl.load(kv[3] + (slot + offsets) * KV_HEADS, first + offsets < stop, 0.0)[:, None]
        mixed = tl.dot(
            weights.to(queries.dtype), tile.to(queries.dtype), mixed * fade[:, None], input_precision="ieee"
        )
        peak, total = raised, total * fade + tl.sum(weights, 1)
    return mixed, peak, total


@triton.jit
def _attend_range(
    state: tl.tuple, queries: tl.tensor, positions: tl.tensor, earliest: tl.tensor, kv: tl.tuple,
    table: tl.tensor, shard: tl.tensor, start: tl.tensor, stop: tl.tensor, SHARDS: tl.constexpr,
    SCALE: tl.constexpr, SLIDING_WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, KEYS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`earliest` is the least of `positions`. Unless the layer slides, keys up to it need no mask."""
    if SLIDING_WINDOW == _FULL_ATTENTION:
        edge = tl.maximum(start, tl.minimum(stop, (earliest + 1) // KEYS * KEYS))
        state = _attend_keys(
            state, queries, positions, kv, table, shard, start, edge, False,
            SHARDS, SCALE, SLIDING_WINDOW, KV_HEADS, SIZE, SIZE_BLOCK, KEYS,
        )  # fmt: skip
    else:
        edge = tl.maximum(start, tl.maximum(earliest + 1 - SLIDING_WINDOW, 0) // KEYS * KEYS)
    return _attend_keys(
        state, queries, positions, kv, table, shard, edge, stop, True,
        SHARDS, SCALE, SLIDING_WINDOW, KV_HEADS, SIZE, SIZE_BLOCK, KEYS,
    )  # fmt: skip


@triton.jit
def _turned(
    source: tl.tensor,
    turn: tl.tensor,
    gain: tl.tensor,
    inside: tl.tensor,
    dims: tl.tensor,
    HALF: tl.constexpr,
) -> tl.tensor:
    """The queries at `source`, each rotated by the cosines and sines at its `turn`, times its `gain`."""
    own = tl.load(source + dims, inside, 0.0)
    partner = tl.load(source + (dims + HALF) % (2 * HALF), inside, 0.0).to(tl.float32)
    cos, sin = tl.load(turn + dims % HALF, inside, 0.0), tl.load(turn + HALF + dims % HALF, inside, 0.0)
    return ((own.to(tl.float32) * cos + tl.where(dims < HALF, -partner, partner) * sin) * gain).to(own.dtype)


@triton.jit(do_not_specialize=["stripe"])
def _attend(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor,
    tables: tl.tensor, tasks: tl.tensor, shard: tl.tensor, SHARDS: tl.constexpr,
    outs: tl.tensor, lses: tl.tensor, shifts: tl.tensor, turns: tl.tensor, gains: tl.tensor,
    SCALE: tl.constexpr, SLIDING_WINDOW: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:  # fmt: skip
    task, kv_head = tasks + tl.program_id(0) * _COLUMNS, tl.program_id(1)
    first_row, row_count = tl.load(task), tl.load(task + 1)
    if row_count == 0:
        return
    table, start, stop = tables + tl.load(task + 2), tl.load(task + 3), tl.load(task + 4)
    shift, partial, parts = tl.load(task + 5), tl.load(task + 6), tl.load(task + 7)

    rows, dims = first_row + tl.arange(0, ROWS), tl.arange(0, SIZE_BLOCK)[None, :]
    tokens, heads, real = rows // GROUP, kv_head * GROUP + rows % GROUP, rows < first_row + row_count
    inside = real[:, None] & (dims < SIZE)
    source = qkv + (tokens * (GROUP + 2) * KV_HEADS + heads)[:, None] * SIZE
    positions, earliest = tokens + shift, first_row // GROUP + shift
    if key_scales is None:
        kv = keys + kv_head * SIZE, values + kv_head * SIZE
    else:
        kv = keys + kv_head * SIZE, values + kv_head * SIZE, key_scales + kv_head, value_scales + kv_head  # type: ignore[assignment]
    state = (
        tl.zeros((ROWS, SIZE_BLOCK), tl.float32),
        tl.full((ROWS,), _NOTHING, tl.float32),
        tl.zeros((ROWS,), tl.float32),
    )
    if BLOCK:
        gain = tl.load(gains + positions // BLOCK, real, 1.0)[:, None]
        for block in range(start // BLOCK, tl.cdiv(stop, BLOCK)):
            turn = turns + tl.load(shifts + positions // BLOCK * BLOCKS + block, real, 0)[:, None] * SIZE
            state = _attend_range(
                state, _turned(source, turn, gain, inside, dims, SIZE // 2), positions, earliest, kv,
                table, shard, tl.maximum(start, block * BLOCK), tl.minimum(stop, (block + 1) * BLOCK),
                SHARDS, SCALE, SLIDING_WINDOW, KV_HEADS, SIZE, SIZE_BLOCK, KEYS,
            )  # fmt: skip
    else:
        state = _attend_range(
            state, tl.load(source + dims, inside, 0.0), positions, earliest, kv, table, shard, start, stop,
            SHARDS, SCALE, SLIDING_WINDOW, KV_HEADS, SIZE, SIZE_BLOCK, KEYS,
        )  # fmt: skip

    mixed, peak, total = state
    total = tl.where(total == 0, 1.0, total)
    at = (partial + tokens * parts) * GROUP * KV_HEADS + heads
    tl.store(outs + at[:, None] * SIZE + dims, mixed / total[:, None], inside)
    tl.store(lses + at, (peak + tl.log2(total)) * _LN_2, real)


@triton.jit
def _merge(
    outs: tl.tensor, lses: tl.tensor, edges: tl.tensor, merged: tl.tensor, merged_lses: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, PARTS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    heads, dims = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK), tl.arange(0, SIZE_BLOCK)
    start, stop = tl.load(edges + token), tl.load(edges + token + 1)
    mixed = tl.zeros((HEAD_BLOCK, SIZE_BLOCK), tl.float32)
    peak, total = tl.full((HEAD_BLOCK,), _NOTHING, tl.float32), tl.zeros((HEAD_BLOCK,), tl.float32)
    for first in range(start, stop, PARTS):
        parts = first + tl.arange(0, PARTS)[:, None]
        at, real = parts * HEADS + heads[None, :], (parts < stop) & (heads[None, :] < HEADS)
        lse = tl.load(lses + at, real, _NOTHING)
        out = tl.load(outs + at[:, :, None] * SIZE + dims, real[:, :, None] & (dims < SIZE), 0.0)
        raised = tl.maximum(peak, tl.max(lse, 0))
        weights, fade = tl.exp(lse - raised[None, :]), tl.exp(peak - raised)
        mixed = mixed * fade[:, None] + tl.sum(out * weights[:, :, None], 0)
        peak, total = raised, total * fade + tl.sum(weights, 0)
    inside = (heads[:, None] < HEADS) & (dims < SIZE)
    tl.store(merged + (token * HEADS + heads[:, None]) * SIZE + dims, mixed / total[:, None], inside)
    if merged_lses is not None:
        tl.store(merged_lses + token * HEADS + heads, peak + tl.log(total), heads < HEADS)


@dataclass(frozen=True)
class Partials:
    outs: Tensor
    lses: Tensor  # in base e, as libraries give them


def _size_block(shape: ModelShape) -> int:
    return int(max(16, triton.next_power_of_2(shape.head_size)))


def attend(
    qkv: Tensor, kv: list[Tensor], options: AttentionOptions, tables: Tensor, shard: KVShard, tasks: Tensor,
    partials: Partials, shape: ModelShape, tiling: Tiling,
) -> None:  # fmt: skip
    """qkv: [tokens, ...], rotated queries first; kv: as `TensorPages.layer`; tasks: [tasks * TASK_COLUMNS]."""
    scales = kv[1] if len(kv) > 1 else (None, None)
    grouping = (
        (options.page_shifts, options.rotations, options.score_scales)
        if options.grouped_block
        else (None, None, None)
    )
    _attend[len(tasks) // TASK_COLUMNS, shape.kv_heads](
        qkv, *kv[0], *scales, tables, tasks, *shard, partials.outs, partials.lses, *grouping,
        math.log2(math.e) * options.softmax_scale, options.sliding_window, options.grouped_block, len(options.page_shifts), shape.gqa_group, shape.kv_heads,
        shape.head_size, _size_block(shape), tiling.rows, tiling.keys,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip


def merge(partials: Partials, edges: Tensor, out: Tensor, lse: Tensor | None, shape: ModelShape) -> None:
    """Token t's partials are edges[t] up to edges[t + 1]. out: [tokens, heads * head size]."""
    parts, heads = (32, 1) if len(out) <= _FEW_TOKENS else (1, 16)
    _merge[len(out), triton.cdiv(shape.heads, heads)](
        partials.outs, partials.lses, edges, out, lse,
        shape.heads, shape.head_size, _size_block(shape), parts, heads,
    )  # fmt: skip
