"""The Numba kernels against the reference backend in float32."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from longreach_engine.kernels.cpu import compiler
from longreach_engine.kernels.cpu.backend import NumbaKernels
from longreach_engine.kernels.interface import LinearWeights, NormWeights
from support.kernels import MIXED_STEPS, QUESTIONS, UNPAIRED_STEPS, Subject, climbing, dense

pytestmark = pytest.mark.slow

NUMBA = Subject(lambda shape: NumbaKernels(shape, threads=2), lambda x: x.numpy().copy(), tolerance=0.01)


@pytest.mark.skipif("EXPECTED_VECTORS" not in os.environ, reason="only when run for a named CPU")
def test_the_named_cpu_chooses_the_instruction_set():
    assert f"{compiler.AVX512} {compiler.AVX512_BF16}" == os.environ["EXPECTED_VECTORS"]


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 5, 6, 7, 17, 50, 97, 401])
@pytest.mark.parametrize(("outputs", "inputs"), [(16, 16), (176, 208), (576, 1552)])
def test_linear_layers_match(rows, outputs, inputs):
    NUMBA.check_linear_layers(rows, outputs, inputs)


@pytest.mark.parametrize("rows", [1, 6, 7, 97])
def test_int8_linear_layers_match(rows):
    NUMBA.check_linear_layers(rows, 176, 208, quantization="int8")


@pytest.mark.parametrize("rows", [1, 64])
def test_packed_weights_are_exact_down_to_a_32768th_of_their_outputs_largest(rows):
    ours, _ = NUMBA.backends()
    weight = torch.randn(80, 64) * 2.0 ** torch.randint(-20, 1, (80, 64))
    weight = (weight * torch.logspace(-9, 9, 80)[:, None]).bfloat16()
    weight[3], weight[4, :9] = 0, 0
    linear = ours.linear(LinearWeights(weight), None)
    unpacked = torch.cat([torch.from_numpy(linear(each.numpy())) for each in torch.eye(64).split(rows)]).T
    floors = weight.float().abs().amax(1, keepdim=True) / 2**15
    assert ((unpacked - weight).abs() <= floors * (weight.abs() < floors)).all()


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_the_gate_is_right_for_small_and_huge_activations(activation):
    ours, exact = NUMBA.backends()
    gate_values = torch.tensor([-1e30, -1e4, -90.0, 0, 90.0, 1e4, 1e30, 1, -3, -2, -1, -0.1, 0.1, 0.5, 2, 3])
    gate = LinearWeights(torch.zeros(16, 16), bias=gate_values)
    up = LinearWeights(torch.zeros(16, 16), bias=torch.ones(16))
    norm, x = NormWeights(torch.ones(16), 1e-5), torch.ones(1, 16)
    result = ours.gated_linear(gate, up, norm, activation)(x.numpy())
    np.testing.assert_allclose(
        result, exact.gated_linear(gate, up, norm, activation)(x), rtol=1e-3, atol=1e-30
    )


@pytest.mark.parametrize("tied", [True, False])
def test_the_embedding_and_the_lm_head_match(tied):
    backends = NUMBA.backends()
    embedding = dense(203, 64).weight
    lm_head = None if tied else dense(203, 64, biased=False)
    norm = NormWeights(torch.rand(64), 1e-5)
    ours, exact = (backend.vocabulary(embedding, lm_head, norm) for backend in backends)
    tokens = np.array([0, 63, 64, 202], np.int32)
    rows = exact.embed(torch.from_numpy(tokens))
    assert (ours.embed(tokens) == rows.numpy()).all()
    NUMBA.assert_close(ours.logits(rows.numpy()), exact.logits(rows))


@pytest.mark.parametrize("group", [1, 3, 4, 7])
@pytest.mark.parametrize("head_size", [16, 64, 80, 96, 128, 256, 512])
def test_attention_matches_for_prefills_and_decodes_in_one_batch(head_size, group):
    NUMBA.check_attention(head_size, group, MIXED_STEPS)


def test_a_gqa_group_may_be_larger_than_a_tile():
    NUMBA.check_attention(16, 101, [(70, 3), (1, 1)])


def test_attention_merges_segments_of_a_long_context():
    NUMBA.check_attention(64, 3, [(2030, 10), (40, 1), (2100, 1), (1, 1), (30, 1)])


def test_a_nan_left_in_a_reused_page_does_not_leak():
    NUMBA.check_attention(64, 3, UNPAIRED_STEPS, stale=np.nan)


def test_scores_that_climb_past_float32s_range_are_rescaled():
    NUMBA.check_attention(64, 1, [(400,)], climbing, slack=15)


@pytest.mark.parametrize("sliding_window", [1, 64, 100, 2100])
def test_a_sliding_window_hides_older_keys(sliding_window):
    NUMBA.check_attention(64, 3, [(2030, 10), (300, 130), (1, 1)], sliding_window=sliding_window)


@pytest.mark.parametrize("head_size", [64, 80])
def test_attention_matches_under_grouped_rope(head_size):
    NUMBA.check_attention(head_size, 3, [(250, 10), (2100, 1), (1, 400), (1, 1)], rule="grouped")


@pytest.mark.parametrize("head_size", [16, 64, 80, 256, 512])
def test_int8_kv_matches_and_hides_a_nan_left_in_a_reused_page(head_size):
    quantized = replace(
        NUMBA, kernels=lambda shape: NumbaKernels(shape, 2, quantized_kv=True), tolerance=0.02
    )
    for steps in (MIXED_STEPS, UNPAIRED_STEPS):
        quantized.check_attention(head_size, 3, steps, stale=np.nan)


@pytest.mark.parametrize("options", [{}, {"sliding_window": 100}])
@pytest.mark.parametrize("decodes", [QUESTIONS, [(0, 40, 40 * 64 + 1 + 2 * at) for at in range(40)]])
def test_decodes_that_share_a_prefix_are_batch_invariant(decodes, options):
    assert torch.equal(*NUMBA.check_sharing(7, decodes, **options))


@pytest.mark.parametrize("options", [{}, {"sliding_window": 100}, {"rule": "grouped"}])
@pytest.mark.parametrize("shards", [2, 3])
def test_attention_over_kv_shards_merges_to_the_whole(shards, options):
    NUMBA.check_attention(64, 3, [(4100, 10), (300, 130), (1, 1)], shards=shards, **options)
