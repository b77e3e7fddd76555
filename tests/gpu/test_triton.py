"""The Triton kernels against the reference backend: on a GPU if there is one, else in the interpreter."""

import numpy as np
import pytest
import torch

from longreach_engine.config import ModelShape
from longreach_engine.kernels.batch import AttentionMetadata
from longreach_engine.kernels.gpu import autotune
from longreach_engine.kernels.gpu.backend import TritonKernels
from longreach_engine.kernels.gpu.library import Library, operations
from longreach_engine.kernels.gpu.shared_prefix import plan_shared_tasks
from longreach_engine.kernels.gpu.tasks import choose_tilings, most_partials, plan_tasks
from support.driving import TRITON_DEVICE
from support.kernels import MIXED_STEPS, QUESTIONS, UNPAIRED_STEPS, Subject, climbing

pytestmark = pytest.mark.slow

DEVICE = torch.device(TRITON_DEVICE)
TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-3}
if DEVICE.type == "cuda":
    TOLERANCES[torch.bfloat16] = 0.02


def subject(dtype, quantized_kv=False):
    return Subject(
        lambda shape: TritonKernels(shape, dtype, DEVICE, 512, quantized_kv),
        lambda x: x.to(DEVICE, dtype, copy=True),
        0.02 if quantized_kv else TOLERANCES[dtype],
        dtype,
    )


def small_library(operation, name="small"):
    return Library(name, operation, query_sizes=(64, 32), least_pages=1)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "biased"), [(0, 16, 16, False), (3, 1100, 200, True), (9, 64, 64, False)]
)
def test_linear_layers_match(dtype, rows, outputs, inputs, biased):
    subject(dtype).check_linear_layers(rows, outputs, inputs, biased)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("head_size", "group"), [(64, 3), (80, 1), (96, 7), (128, 4), (256, 2)])
def test_attention_matches_for_prompts_and_decodes_in_one_batch(dtype, head_size, group):
    subject(dtype).check_attention(head_size, group, MIXED_STEPS)


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
@pytest.mark.parametrize(("rows", "biased"), [(0, False), (1, False), (17, True), (70, True)])
def test_quantized_linear_layers_match(quantization, rows, biased):
    if quantization == "fp8" and DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    subject(torch.float16).check_linear_layers(rows, 40, 300, biased, quantization)


def test_a_group_may_be_larger_than_a_block_of_rows():
    subject(torch.float32).check_attention(16, 21, [(20, 3), (1, 1)])


def test_a_long_past_is_split_and_merged():
    subject(torch.float32).check_attention(32, 2, [(500, 2), (1, 1), (20, 0), (1, 0)])


@pytest.mark.parametrize("sliding_window", [1, 100])
def test_a_sliding_layer_sees_only_its_reach(sliding_window):
    subject(torch.float32).check_attention(32, 1, [(300, 10), (1, 1)], sliding_window=sliding_window)


def test_grouped_attention_matches():
    subject(torch.float16).check_attention(80, 1, [(250, 10), (150, 1), (1, 1)], rule="grouped")


def test_int8_kv_matches_and_hides_an_earlier_owners_nan():
    subject(torch.float16, quantized_kv=True).check_attention(80, 2, [(70, 3), (1, 1)], stale=np.nan)


@pytest.mark.parametrize("options", [{}, {"sliding_window": 100}, {"rule": "grouped"}])
def test_attention_over_stripes_merges_to_the_whole(options):
    subject(torch.float16, not options).check_attention(32, 1, [(300, 2), (1, 1)], shards=3, **options)


def test_decodes_that_share_a_prefix_match_each_alone():
    torch.testing.assert_close(*subject(torch.float32).check_sharing(3, QUESTIONS))


def test_a_shared_prefix_is_read_once_by_tasks_of_a_fixed_number():
    tilings = choose_tilings(ModelShape(1, 1, 1, 32, 8, 128, 1, True), 2, 132)

    def plan(tables):
        starts, counts, offsets = np.array(
            [[2000 * 64 + 5] * 32, [1] * 32, range(0, tables.size, 2001)], np.int32
        )
        return plan_shared_tasks(
            AttentionMetadata(starts, counts, offsets, tables.flatten()), 4, tilings, 0 * counts
        )

    apart = np.arange(32 * 2001, dtype=np.int32).reshape(32, -1)
    together = np.where(np.arange(2001) < 2000, apart[0], apart)
    assert [len(tasks) for tasks in plan(together).tasks] == [len(tasks) for tasks in plan(apart).tasks]
    tasks = np.concatenate(plan(together).tasks)
    assert (tasks[:, 4] - tasks[:, 3]).sum() == 2000 * 64 + 32 * 6


def test_an_earlier_owners_nan_does_not_leak_from_a_page():
    subject(torch.float32).check_attention(64, 3, UNPAIRED_STEPS, stale=np.nan)


def test_scores_that_climb_past_float32s_range_are_rescaled():
    subject(torch.float32).check_attention(64, 1, [(400,)], climbing)


@pytest.mark.parametrize("name", operations(DEVICE))
@pytest.mark.parametrize("order", [torch.arange, torch.randperm, lambda count: torch.arange(count).flip(0)])
def test_a_library_takes_runs_of_the_past_in_its_fixed_shapes(name, order):
    shapes = set()

    def operation(queries, keys, values, scale):
        shapes.add((queries.shape[2], keys.shape[2]))
        return operations(DEVICE)[name](queries, keys, values, scale=scale)

    steps = [(1, 210), (1, 120), (200, 107), (70, 1)]
    subject(torch.float16).check_attention(64, 2, steps, order=order, library=small_library(operation))
    assert shapes and shapes <= {(queries, keys) for queries in (32, 64) for keys in (64, 128, 256)}


def test_only_a_library_that_runs_agrees_and_is_faster_wins_and_it_is_fully_planned(monkeypatch):
    genuine, planned = operations(DEVICE)["flash"], set()

    def unsupported(*_, scale):
        raise RuntimeError("no such plan")

    def wrong(*tensors, scale):
        out, lse, *_ = genuine(*tensors, scale=scale)
        return out, lse * 1.44

    def right(queries, keys, values, scale):
        planned.add((queries.shape[2], keys.shape[2]))
        return genuine(queries, keys, values, scale=scale)

    def winner(seconds):
        times = iter(seconds)
        monkeypatch.setattr(autotune, "_timed", lambda work: (work().float(), next(times)))
        candidates = [small_library(each, each.__name__) for each in (unsupported, wrong, right)]
        return autotune.fastest_library(memory, candidates, tokens=64, limit=9 * 64)

    memory = subject(torch.float16).backends()[0].allocate_kv_cache(9)
    assert winner([2, 1, 3]) is None
    assert winner([3, 1, 2]).name == "right"
    assert planned == {(queries, keys) for queries in (32, 64) for keys in (64, 128, 256, 512)}


@pytest.mark.parametrize("seed", range(40))
def test_tasks_fill_each_partial_once_and_stay_within_their_bounds(seed):
    rng = np.random.default_rng(seed)
    group, kv_heads = rng.choice([1, 4, 7, 32]), rng.choice([1, 8, 32])
    tilings = choose_tilings(ModelShape(1, 1, 1, group * kv_heads, kv_heads, 128, 1, True), 2, 132)
    counts = rng.choice([1, 1, 1, 2, 5, 40, 700], rng.choice([1, 3, 40])).astype(np.int32)
    starts = rng.choice([0, 100, 30_000, 1_000_000], len(counts)).astype(np.int32)
    starts[:: seed % 3 + 1] = starts[0]  # so that some are parties
    metadata = AttentionMetadata(starts, counts, np.zeros_like(counts), np.arange(16_000, dtype=np.int32))
    plan = (plan_tasks, plan_shared_tasks)[seed % 2](metadata, group, tilings, np.zeros_like(counts))
    assert plan.edges[-1] <= most_partials(counts.sum(), group, tilings)

    filled, keys = np.zeros((plan.edges[-1], group), int), np.zeros(counts.sum() * group, int)
    for first_row, rows, _, start, stop, shift, partial, parts in np.concatenate(plan.tasks):
        tokens, members = np.divmod(np.arange(first_row, first_row + rows), group)
        filled[partial + tokens * parts, members] += 1
        keys[first_row : first_row + rows] += (np.minimum(stop, tokens + shift + 1) - start).clip(0)
    assert (filled == 1).all()
    assert (keys == metadata.positions().repeat(group) + 1).all()
