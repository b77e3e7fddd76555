"""The Triton kernels against the reference backend: on a GPU if there is one, else in the interpreter."""

import numpy as np
import pytest
import torch

from longreach_engine.kernels.gpu import autotune
from longreach_engine.kernels.gpu.backend import TritonKernels
from longreach_engine.kernels.gpu.library_attention import AttentionLibrary, attention_ops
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


def descending(count):
    return torch.arange(count).flip(0)


def small_library(op, name="small"):
    return AttentionLibrary(name, op, query_sizes=(64, 32), min_run_pages=1)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "biased"),
    [(0, 16, 16, False), (1, 37, 2200, True), (3, 1100, 200, True), (40, 64, 64, False), (70, 64, 64, False)],
)
def test_linear_layers_match(dtype, rows, outputs, inputs, biased):
    subject(dtype).check_linear_layers(rows, outputs, inputs, biased)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("head_size", "group"), [(64, 3), (80, 1), (96, 7), (128, 4), (256, 2)])
def test_attention_matches_for_prefills_and_decodes_in_one_batch(dtype, head_size, group):
    subject(dtype).check_attention(head_size, group, MIXED_STEPS)


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
@pytest.mark.parametrize(("rows", "biased"), [(0, False), (1, False), (17, True), (70, True)])
def test_quantized_linear_layers_match(quantization, rows, biased):
    if quantization == "fp8" and DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    subject(torch.float16).check_linear_layers(rows, 40, 300, biased, quantization)


def test_a_gqa_group_may_be_larger_than_a_tile():
    subject(torch.float32).check_attention(16, 21, [(20, 3), (1, 1)])


def test_split_k_over_a_long_context_matches():
    subject(torch.float32).check_attention(32, 2, [(500, 2), (1, 1), (20, 0), (1, 0)])


@pytest.mark.parametrize("sliding_window", [1, 100])
def test_sliding_window_attention_matches(sliding_window):
    subject(torch.float32).check_attention(32, 1, [(300, 10), (1, 1)], sliding_window=sliding_window)


def test_attention_under_grouped_rope_matches():
    subject(torch.float16).check_attention(80, 1, [(250, 10), (150, 1), (1, 1)], rule="grouped")


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("head_size", [80, 96, 128])
def test_int8_kv_matches_despite_stale_nan_in_its_pages(dtype, head_size):
    subject(dtype, quantized_kv=True).check_attention(head_size, 2, [(70, 3), (1, 1)], stale=np.nan)


@pytest.mark.parametrize("options", [{}, {"sliding_window": 100}, {"rule": "grouped"}])
def test_attention_over_kv_shards_merges_to_the_whole(options):
    subject(torch.float16, not options).check_attention(32, 1, [(300, 2), (1, 1)], shards=3, **options)


def test_cascade_attention_matches_each_decode_alone():
    torch.testing.assert_close(*subject(torch.float32).check_sharing(3, QUESTIONS))


def test_stale_nan_in_a_reused_page_does_not_reach_the_output():
    subject(torch.float32).check_attention(64, 3, UNPAIRED_STEPS, stale=np.nan)


def test_the_online_softmax_rescales_scores_whose_exponentials_overflow_float32():
    subject(torch.float32).check_attention(64, 1, [(400,)], climbing)


@pytest.mark.parametrize("name", attention_ops(DEVICE))
@pytest.mark.parametrize(
    ("order", "quantized_kv"), [(torch.arange, False), (torch.randperm, False), (descending, True)]
)
def test_a_library_takes_runs_of_the_context_in_its_fixed_shapes(name, order, quantized_kv):
    shapes = set()

    def recording_op(queries, keys, values, scale):
        shapes.add((queries.shape[2], keys.shape[2]))
        return attention_ops(DEVICE)[name](queries, keys, values, scale=scale)

    steps = [(1, 210), (1, 120), (200, 107), (70, 1)]
    subject(torch.float16, quantized_kv).check_attention(
        64, 2, steps, order=order, library=small_library(recording_op)
    )
    assert shapes and shapes <= {(queries, keys) for queries in (32, 64) for keys in (64, 128, 256)}


def test_autotune_picks_only_a_library_that_runs_agrees_and_is_faster_and_warms_it_up(monkeypatch):
    flash, shapes = attention_ops(DEVICE)["flash"], set()

    def unsupported(*_, scale):
        raise RuntimeError("no such plan")

    def wrong(*tensors, scale):
        out, lse, *_ = flash(*tensors, scale=scale)
        return out, lse * 1.44

    def right(queries, keys, values, scale):
        shapes.add((queries.shape[2], keys.shape[2]))
        return flash(queries, keys, values, scale=scale)

    def winner(seconds):
        """`seconds` are the times of Triton, `wrong` and `right`."""
        times = iter(seconds)
        monkeypatch.setattr(autotune, "_timed", lambda work: (work().float(), next(times)))
        candidates = [small_library(each, each.__name__) for each in (unsupported, wrong, right)]
        return autotune.fastest_library(kv_cache, candidates, query_len=64, limit=9 * 64)

    kv_cache = subject(torch.float16).backends()[0].allocate_kv_cache(9)
    assert winner([2, 1, 3]) is None
    assert winner([3, 1, 2]).name == "right"
    assert shapes == {(queries, keys) for queries in (32, 64) for keys in (64, 128, 256, 512)}
