"""Paged causal attention on tensor cores: one FlashAttention-style kernel for prefill and decode.

A program runs one task of `split_k.py` for one KV head, and writes a partial for each of its tokens.
`merge.py` then combines each token's partials.

    qkv           [tokens, heads and any others, head size]; only the queries are read
    page_tables   [entries, tables] the page ids of all chunks, end to end. A layer uses one column.
    tasks         [tasks, TASK_COLUMNS]
    layer_kv      as in `layout.py`, and so are the partials
"""

import math
from numbers import Real
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longreach_engine.config import FULL_ATTENTION, PAGE_SIZE, ModelShape
from longreach_engine.kernels.attention_options import AttentionOptions
from longreach_engine.kernels.gpu.dependent_launch import wait_for_inputs
from longreach_engine.kernels.gpu.int8_pairs import dot_keys, dot_values
from longreach_engine.kernels.gpu.layout import LayerKV, Partials, padded_head_size
from longreach_engine.kernels.gpu.merge import EMPTY_LSE
from longreach_engine.kernels.gpu.split_k import TASK_COLUMNS, Task
from longreach_engine.kernels.gpu.tiles import TileConfig
from longreach_engine.kernels.interface import KVShard

_PAGE_SIZE = tl.constexpr(PAGE_SIZE)
_FULL_ATTENTION = tl.constexpr(FULL_ATTENTION)
_TASK_COLUMNS = tl.constexpr(TASK_COLUMNS)
_LN_2 = tl.constexpr(math.log(2))
_INT8_GAIN = tl.constexpr(64)  # keeps softmax weights times the values' scales from underflowing float16


class _Sizes(NamedTuple):
    """Compile-time constants. A plain assignment in a kernel would turn one into a run-time value."""

    gqa_group: tl.constexpr
    kv_heads: tl.constexpr
    head_size: tl.constexpr
    padded_head_size: tl.constexpr
    tile_rows: tl.constexpr
    tile_keys: tl.constexpr
    num_shards: tl.constexpr
    num_tables: tl.constexpr


class _QueryTile(NamedTuple):
    queries: tl.tensor  # [tile rows, padded head size]
    positions: tl.tensor  # [tile rows]
    min_position: tl.tensor


class _SequenceKV(NamedTuple):
    """One KV head of one sequence."""

    layer: LayerKV
    head: tl.tensor
    page_table: tl.tensor
    shard: tl.tensor  # which KV shard this rank holds, under context parallelism


class _Softmax(NamedTuple):
    """The state of an online softmax, in base 2."""

    weighted_values: tl.tensor  # [tile rows, padded head size] not yet divided by `weight_sum`
    max_score: tl.tensor  # [tile rows]
    weight_sum: tl.tensor  # [tile rows]


@triton.jit
def _load_task(columns: tl.tensor) -> Task:
    return Task(
        first_row=tl.load(columns),
        num_rows=tl.load(columns + 1),
        table_offset=tl.load(columns + 2),
        key_start=tl.load(columns + 3),
        key_stop=tl.load(columns + 4),
        position_offset=tl.load(columns + 5),
        partial_offset=tl.load(columns + 6),
        partial_stride=tl.load(columns + 7),
    )


@triton.jit
def _shard_keys_before(position: tl.tensor, shard: tl.tensor, NUM_SHARDS: tl.constexpr) -> tl.tensor:
    """How many of a KV shard's keys lie before a position. The shards take pages in turn."""
    rounds = position // (NUM_SHARDS * _PAGE_SIZE)
    past_own_page_start = position - (rounds * NUM_SHARDS + shard) * _PAGE_SIZE
    return rounds * _PAGE_SIZE + tl.minimum(tl.maximum(past_own_page_start, 0), _PAGE_SIZE)


@triton.jit
def _attend_tile(
    state: _Softmax, rows: _QueryTile, kv: _SequenceKV, first_key: tl.tensor, stop: tl.tensor,
    options: AttentionOptions, sizes: _Sizes, MASKED: tl.constexpr,
) -> _Softmax:  # fmt: skip
    """One step of the online softmax, over the tile of keys that begins at position `first_key`."""
    # A prefill tile widens each key once for many rows, and gains nothing from pairs.
    SUITS_PAIRS: tl.constexpr = sizes.tile_rows == 16 and sizes.head_size % 32 == 0
    PAIRS: tl.constexpr = SUITS_PAIRS and kv.layer.k_scales is not None
    PACKED: tl.constexpr = 2 if PAIRS else 1
    k_cache, v_cache = kv.layer.k_cache, kv.layer.v_cache
    if PAIRS:
        k_cache, v_cache = k_cache.to(tl.pointer_type(tl.int16)), v_cache.to(tl.pointer_type(tl.int16))
    offsets, dims = tl.arange(0, sizes.tile_keys), tl.arange(0, sizes.padded_head_size // PACKED)[None, :]
    page = tl.load(kv.page_table + first_key // _PAGE_SIZE * sizes.num_tables).to(tl.int64)
    first_slot = first_key & (_PAGE_SIZE - 1)  # in the page
    SLOT_STRIDE: tl.constexpr = sizes.kv_heads * sizes.head_size // PACKED
    first_element = page * (kv.layer.page_stride // PACKED) + first_slot * SLOT_STRIDE
    elements = first_element + (offsets[:, None] * SLOT_STRIDE + dims)
    head_offset, mask = kv.head * (sizes.head_size // PACKED), dims < sizes.head_size // PACKED
    if MASKED:  # an unwritten slot may hold NaN from the page's last owner, and 0 * NaN is NaN
        mask = mask & (first_key + offsets[:, None] < stop)

    keys = tl.load(k_cache + head_offset + elements, mask, 0)
    if PAIRS:
        scores = dot_keys(rows.queries, keys)
    else:
        scores = tl.dot(rows.queries, tl.trans(keys.to(rows.queries.dtype)), input_precision="ieee")
    if kv.layer.k_scales is not None:
        scale_offsets = page * kv.layer.scales_page_stride + (first_slot + offsets) * sizes.kv_heads
        is_written = first_key + offsets < stop
        scores *= tl.load(kv.layer.k_scales + kv.head + scale_offsets, is_written, 0.0)[None, :]
    if MASKED:
        distances = rows.positions[:, None] - (first_key + offsets[None, :])
        scores = tl.where((distances >= 0) & (distances < options.sliding_window), scores, -float("inf"))

    BASE_2_SCALE: tl.constexpr = options.softmax_scale / _LN_2
    max_score = tl.maximum(state.max_score, tl.max(scores, 1) * BASE_2_SCALE)
    weights = tl.exp2(scores * BASE_2_SCALE - max_score[:, None])
    rescale = tl.exp2(state.max_score - max_score)
    weight_sum = state.weight_sum * rescale + tl.sum(weights, 1)
    if kv.layer.v_scales is not None:  # there are fewer weights to scale than values
        weights *= tl.load(kv.layer.v_scales + kv.head + scale_offsets, is_written, 0.0)[None, :] * _INT8_GAIN
    weights, weighted_values = weights.to(rows.queries.dtype), state.weighted_values * rescale[:, None]
    values = tl.load(v_cache + head_offset + elements, mask, 0)
    if PAIRS:
        weighted_values = dot_values(weights, values, weighted_values)
    else:
        weighted_values = tl.dot(weights, values.to(weights.dtype), weighted_values, input_precision="ieee")
    return _Softmax(weighted_values, max_score, weight_sum)


@triton.jit
def _attend_tiles(
    state: _Softmax, rows: _QueryTile, kv: _SequenceKV, start: tl.tensor, stop: tl.tensor,
    options: AttentionOptions, sizes: _Sizes, MASKED: tl.constexpr,
) -> _Softmax:  # fmt: skip
    """Loop over the keys from `start` up to `stop` that this KV shard holds."""
    shard_start, shard_stop = start, stop
    if sizes.num_shards > 1:
        shard_start = _shard_keys_before(start, kv.shard, sizes.num_shards)
        shard_stop = _shard_keys_before(stop, kv.shard, sizes.num_shards)
    for index_in_shard in range(shard_start, shard_stop, sizes.tile_keys):
        first_key = index_in_shard
        if sizes.num_shards > 1:
            other_shards_pages = first_key // _PAGE_SIZE * (sizes.num_shards - 1) + kv.shard
            first_key += other_shards_pages * _PAGE_SIZE
        state = _attend_tile(state, rows, kv, first_key, stop, options, sizes, MASKED)
    return state


@triton.jit
def _attend_range(
    state: _Softmax, rows: _QueryTile, kv: _SequenceKV, start: tl.tensor, stop: tl.tensor,
    options: AttentionOptions, sizes: _Sizes,
) -> _Softmax:  # fmt: skip
    """Full attention masks only the tiles on the diagonal. A sliding window skips the tiles before it."""
    if options.sliding_window == _FULL_ATTENTION:
        diagonal = (rows.min_position + 1) // sizes.tile_keys * sizes.tile_keys
        masked_start = tl.maximum(start, tl.minimum(stop, diagonal))
        state = _attend_tiles(state, rows, kv, start, masked_start, options, sizes, MASKED=False)
    else:
        window_start = tl.maximum(rows.min_position + 1 - options.sliding_window, 0)
        masked_start = tl.maximum(start, window_start // sizes.tile_keys * sizes.tile_keys)
    state = _attend_tiles(state, rows, kv, masked_start, stop, options, sizes, MASKED=True)
    return state


@triton.jit
def _load_rotated(
    queries: tl.tensor, cos_sin: tl.tensor, scale: tl.tensor, mask: tl.tensor, sizes: _Sizes
) -> tl.tensor:
    """Load queries, apply a further RoPE rotation, and scale them. Both pointers are [tile rows, 1]."""
    HALF: tl.constexpr = sizes.head_size // 2
    dims = tl.arange(0, sizes.padded_head_size)[None, :]
    own = tl.load(queries + dims, mask, 0.0)
    paired = tl.load(queries + (dims + HALF) % sizes.head_size, mask, 0.0).to(tl.float32)
    cos, sin = tl.load(cos_sin + dims % HALF, mask, 0.0), tl.load(cos_sin + HALF + dims % HALF, mask, 0.0)
    rotated = own.to(tl.float32) * cos + tl.where(dims < HALF, -paired, paired) * sin
    return (rotated * scale).to(own.dtype)


@triton.jit(do_not_specialize=["qkv_heads", "table", "shard"])
def _paged_attention(
    qkv: tl.tensor, qkv_heads: tl.tensor, layer_kv: LayerKV, page_tables: tl.tensor, table: tl.tensor,
    tasks: tl.tensor, shard: tl.tensor, partials: Partials, layer_options: AttentionOptions, sizes: _Sizes,
    GROUPED_BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    task, kv_head = _load_task(tasks + tl.program_id(0) * _TASK_COLUMNS), tl.program_id(1)
    if task.num_rows == 0:
        return
    rows, dims = task.first_row + tl.arange(0, sizes.tile_rows), tl.arange(0, sizes.padded_head_size)[None, :]
    tokens, heads = rows // sizes.gqa_group, kv_head * sizes.gqa_group + rows % sizes.gqa_group
    row_mask = rows < task.first_row + task.num_rows
    mask = row_mask[:, None] & (dims < sizes.head_size)
    queries = qkv + (tokens * qkv_heads + heads)[:, None] * sizes.head_size
    positions = tokens + task.position_offset
    min_position = task.first_row // sizes.gqa_group + task.position_offset
    kv = _SequenceKV(layer_kv, kv_head, page_tables + task.table_offset * sizes.num_tables + table, shard)

    state = _Softmax(
        weighted_values=tl.zeros((sizes.tile_rows, sizes.padded_head_size), tl.float32),
        max_score=tl.full((sizes.tile_rows,), EMPTY_LSE, tl.float32),
        weight_sum=tl.zeros((sizes.tile_rows,), tl.float32),
    )
    if layer_options.grouped_block:  # `--rope grouped` rotates the queries anew for each block of keys
        BLOCK: tl.constexpr = layer_options.grouped_block
        score_scale = tl.load(layer_options.score_scales + positions // BLOCK, row_mask, 1.0)[:, None]
        page_shifts = layer_options.page_shifts + positions // BLOCK * GROUPED_BLOCKS
        for block in range(task.key_start // BLOCK, tl.cdiv(task.key_stop, BLOCK)):
            shift = tl.load(page_shifts + block, row_mask, 0)
            cos_sin = layer_options.rotations + shift[:, None] * sizes.head_size
            rotated = _load_rotated(queries, cos_sin, score_scale, mask, sizes)
            start = tl.maximum(task.key_start, block * BLOCK)
            stop = tl.minimum(task.key_stop, (block + 1) * BLOCK)
            tile = _QueryTile(rotated, positions, min_position)
            state = _attend_range(state, tile, kv, start, stop, layer_options, sizes)
    else:
        tile = _QueryTile(tl.load(queries + dims, mask, 0.0), positions, min_position)
        state = _attend_range(state, tile, kv, task.key_start, task.key_stop, layer_options, sizes)

    weight_sum = tl.where(state.weight_sum == 0, 1.0, state.weight_sum)  # 0 if the row saw no key
    partial = tokens * task.partial_stride + task.partial_offset
    index = partial * sizes.gqa_group * sizes.kv_heads + heads
    out = state.weighted_values / weight_sum[:, None]
    if layer_kv.v_scales is not None:
        out /= _INT8_GAIN
    tl.store(partials.out + index[:, None] * sizes.head_size + dims, out, mask)
    tl.store(partials.lse + index, (state.max_score + tl.log2(weight_sum)) * _LN_2, row_mask)


def as_kernel_argument(options: AttentionOptions) -> AttentionOptions:
    """Make the numbers compile-time constants, and drop the tables of a layer that does not read them."""
    if not options.grouped_block:
        options = options._replace(page_shifts=None, rotations=None, score_scales=None)
    fields: list[Any] = [tl.constexpr(each) if isinstance(each, Real) else each for each in options]
    return AttentionOptions(*fields)


class AttentionLaunch:
    """One table of tasks on the device, ready to run for any layer."""

    def __init__(
        self, tasks: Tensor, shard: KVShard, tile: TileConfig, shape: ModelShape, num_tables: int
    ) -> None:
        self._tasks, self._shard, self._tile, self._head_size = tasks, shard.first, tile, shape.head_size
        self._grid = len(tasks) // TASK_COLUMNS, shape.kv_heads
        self._sizes = _Sizes(
            gqa_group=tl.constexpr(shape.gqa_group),
            kv_heads=tl.constexpr(shape.kv_heads),
            head_size=tl.constexpr(shape.head_size),
            padded_head_size=tl.constexpr(padded_head_size(shape.head_size)),
            tile_rows=tl.constexpr(tile.rows),
            tile_keys=tl.constexpr(tile.keys),
            num_shards=tl.constexpr(shard.step),
            num_tables=tl.constexpr(num_tables),
        )

    def run(
        self, qkv: Tensor, kv: LayerKV, page_tables: Tensor, table: int, options: AttentionOptions,
        partials: Partials,
    ) -> None:  # fmt: skip
        """`options` comes from `as_kernel_argument`."""
        grouped_blocks = 0 if options.page_shifts is None else len(options.page_shifts)
        _paged_attention[self._grid](
            qkv, qkv.shape[1] // self._head_size, kv, page_tables, table, self._tasks, self._shard, partials,
            options, self._sizes, grouped_blocks,
            num_warps=self._tile.num_warps, num_stages=self._tile.num_stages,
            launch_pdl=self._tile.pdl,
        )  # fmt: skip
