"""Planning split-K and cascade attention at an H100's size. No kernel runs here."""

from itertools import product

import numpy as np
import pytest

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.kernels.batch import AttentionMetadata
from longreach_engine.kernels.gpu.shared_prefix import max_prefix_tasks, plan_cascade
from longreach_engine.kernels.gpu.split_k import Task, max_partials, max_tasks, plan_split_k
from longreach_engine.kernels.gpu.tiles import GPUModel, choose_tiles


def h100_tiles(gqa_group, kv_heads):
    shape = ModelShape(1, 1, 1, gqa_group * kv_heads, kv_heads, 128, 1, True)
    return choose_tiles(shape, dtype_size=2, gpu=GPUModel(num_sms=132))


def all_tasks(plan):
    return [Task(*columns) for columns in (*plan.decode_tasks, *plan.prefill_tasks)]


def test_a_shared_prefix_is_read_once():
    decodes, prefix_pages = 32, 2000

    def plan(tables):
        metadata = AttentionMetadata(
            context_lens=np.full(decodes, prefix_pages * PAGE_SIZE + 5, np.int32),
            query_lens=np.ones(decodes, np.int32),
            table_offsets=np.arange(0, tables.size, prefix_pages + 1, dtype=np.int32),
            page_tables=tables.flatten(),
        )
        return plan_cascade(metadata, 4, h100_tiles(4, 8), np.zeros(decodes, np.int32))

    tables = np.arange(decodes * (prefix_pages + 1), dtype=np.int32).reshape(decodes, -1)
    tables[:, :prefix_pages] = tables[0, :prefix_pages]
    shared = plan(tables)
    keys_read = sum(task.key_stop - task.key_start for task in all_tasks(shared))
    assert keys_read == prefix_pages * PAGE_SIZE + decodes * 6


@pytest.mark.parametrize("seed", range(40))
def test_tasks_fill_each_partial_once_and_cover_each_visible_key_once(seed):
    rng = np.random.default_rng(seed)
    gqa_group, kv_heads = rng.choice([1, 4, 7, 32]), rng.choice([1, 8, 32])
    tiles = h100_tiles(gqa_group, kv_heads)
    query_lens = rng.choice([1, 1, 1, 2, 5, 40, 700], rng.choice([1, 3, 40])).astype(np.int32)
    context_lens = rng.choice([0, 100, 30_000, 1_000_000], len(query_lens)).astype(np.int32)
    context_lens[:: seed % 3 + 1] = context_lens[0]  # so that some decodes share a prefix
    zeros = np.zeros_like(query_lens)
    metadata = AttentionMetadata(context_lens, query_lens, zeros, np.arange(16_000, dtype=np.int32))
    planner = plan_cascade if seed % 2 else plan_split_k
    plan = planner(metadata, gqa_group, tiles, extra_partials=zeros)
    num_partials = plan.partial_starts[-1]
    assert num_partials <= max_partials(query_lens.sum(), gqa_group, tiles)

    writes, keys_seen = np.zeros((num_partials, gqa_group), int), np.zeros(query_lens.sum() * gqa_group, int)
    for task in all_tasks(plan):
        rows = np.arange(task.first_row, task.first_row + task.num_rows)
        tokens, heads = np.divmod(rows, gqa_group)
        writes[tokens * task.partial_stride + task.partial_offset, heads] += 1
        causal_stop = np.minimum(task.key_stop, tokens + task.position_offset + 1)
        keys_seen[rows] += (causal_stop - task.key_start).clip(0)
    assert (writes == 1).all()
    assert (keys_seen == metadata.positions().repeat(gqa_group) + 1).all()


@pytest.mark.parametrize(("gqa_group", "kv_heads"), [(1, 32), (4, 8), (7, 4), (8, 1), (32, 1)])
def test_any_cut_of_a_graphs_tokens_into_chunks_fits_its_task_tables(gqa_group, kv_heads):
    rng, tiles = np.random.default_rng(0), h100_tiles(gqa_group, kv_heads)
    for tokens, chunk_size in product([1, 2, 4, 24, 256], [1, 2, 3, 5, 17, 33, 256]):
        query_lens = np.diff([*range(0, tokens, chunk_size), tokens]).astype(np.int32)
        chunks = np.arange(len(query_lens), dtype=np.int32)
        context_lens = rng.choice([30_000, 31_000], len(chunks)).astype(np.int32)
        tables = chunks // 3 * 512  # the smallest groups that share a prefix
        metadata = AttentionMetadata(context_lens, query_lens, tables, np.arange(50_000, dtype=np.int32))
        decode_bound, prefill_bound = max_tasks(tokens, gqa_group, tiles)
        for planner, extra in (plan_split_k, 0), (plan_cascade, max_prefix_tasks(tokens, gqa_group, tiles)):
            plan = planner(metadata, gqa_group, tiles, np.zeros_like(chunks))
            assert len(plan.decode_tasks) <= decode_bound
            assert len(plan.prefill_tasks) <= prefill_bound + extra
