"""The Numba kernels against the reference backend in float32."""

import os
from array import array

import numpy as np
import pytest
import torch

from longreach_engine import Sampling
from longreach_engine.config import ModelShape, pages_for
from longreach_engine.execution.runner import build_batch
from longreach_engine.kernels.cpu import compiler
from longreach_engine.kernels.cpu.backend import NumbaKernels
from longreach_engine.kernels.interface import Dense, Norm
from longreach_engine.kernels.reference import ReferenceKernels
from longreach_engine.plan import Chunk, Draw
from longreach_engine.positions.angles import Angles
from longreach_engine.positions.checkpoint import read_rotary
from longreach_engine.positions.tiers import Tiers


def backends(head_size=64, group=1, kv_heads=2):
    torch.manual_seed(0)
    shape = ModelShape(1, 64, 64, kv_heads * group, kv_heads, head_size, 100, True)
    return NumbaKernels(shape, threads=2), ReferenceKernels(shape, torch.float32)


def dense(outputs, inputs):
    return Dense((torch.randn(outputs, inputs) / inputs**0.5).bfloat16(), torch.randn(outputs))


def assert_close(ours, exact, tolerance=0.01):
    """Row by row, within what rounding the inputs to bfloat16 explains."""
    assert ours.shape == exact.shape
    assert ((torch.as_tensor(ours) - exact).norm(dim=1) <= tolerance * exact.norm(dim=1)).all()


@pytest.mark.skipif("EXPECTED_VECTORS" not in os.environ, reason="only when run for a named CPU")
def test_the_named_cpu_chooses_the_instruction_set():
    assert f"{compiler.AVX512} {compiler.AVX512_BF16}" == os.environ["EXPECTED_VECTORS"]


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 5, 6, 7, 17, 50, 97, 401])
@pytest.mark.parametrize(("outputs", "inputs"), [(16, 16), (176, 208), (576, 1552)])
def test_linear_layers_match(rows, outputs, inputs):
    ours, exact = backends()
    first, second, norm = dense(outputs, inputs), dense(outputs, inputs), Norm(torch.rand(inputs) + 0.5, 1e-5)
    x, residual = 30 * torch.randn(rows, inputs), torch.randn(rows, outputs)
    assert_close(ours.projection(first, norm)(x.numpy()), exact.projection(first, norm)(x))
    gated = ours.gated_projection(first, second, norm), exact.gated_projection(first, second, norm)
    assert_close(gated[0](x.numpy()), gated[1](x))
    added = ours.residual_projection(first)(x.numpy() / 30, residual.numpy().copy())
    assert_close(added, exact.residual_projection(first)(x / 30, residual))


def test_the_gate_survives_huge_activations():
    ours, exact = backends()
    gate = Dense(torch.zeros(16, 16), torch.tensor([-1e30, -1e4, -90.0, 0, 90.0, 1e4, 1e30, 1] * 2))
    up, norm, x = Dense(torch.zeros(16, 16), torch.ones(16)), Norm(torch.ones(16), 1e-5), torch.ones(1, 16)
    result = ours.gated_projection(gate, up, norm)(x.numpy())
    np.testing.assert_allclose(result, exact.gated_projection(gate, up, norm)(x), rtol=1e-3, atol=1e-30)


@pytest.mark.parametrize("tied", [True, False])
def test_the_vocabulary_matches(tied):
    backend_pair = backends()
    weights = dense(203, 64).weight, None if tied else dense(203, 64).weight, Norm(torch.rand(64), 1e-5)
    ours, exact = (backend.vocabulary(*weights) for backend in backend_pair)
    tokens = np.array([0, 63, 64, 202], np.int32)
    rows = exact.embed(torch.from_numpy(tokens))
    assert (ours.embed(tokens) == rows.numpy()).all()
    assert_close(ours.logits(rows.numpy()), exact.logits(rows))


def attend_in_steps(head_size, group, steps, edit=lambda qkv: qkv, stale=0.0, tolerance=0.015):
    """Run sequences on shuffled pages, each step taking the given number of tokens from each."""
    lengths = np.sum(steps, axis=0)
    count = sum(pages_for(length) for length in lengths)
    memories = [backend.kv_memory(count) for backend in backends(head_size, group)]
    angles = Angles(read_rotary({"rope_type": "default", "rope_theta": 1e4}, head_size, 256), Tiers(256))
    pages = iter(torch.randperm(count).tolist())
    tables = [array("i", [next(pages) for _ in range(pages_for(length))]) for length in lengths]
    width, draw = 2 * (group + 2) * head_size, Draw(Sampling(), 0)

    everything = Chunk(0, array("i", [0] * 64 * count), 0, 1, array("i", range(count)), None)
    memories[0].bind(build_batch([everything], angles)).store(
        0, np.full((64 * count, width), stale, np.float32)
    )

    starts = np.zeros_like(lengths)
    for counts in steps:
        plan = [
            Chunk(
                index, array("i", [0] * size), starts[index], 2**index, tables[index], None if index else draw
            )
            for index, size in enumerate(counts)
            if size
        ]
        starts += counts
        ours, exact = (memory.bind(build_batch(plan, angles)) for memory in memories)
        qkv = edit(torch.randn(sum(counts), width))
        our_queries, exact_queries = ours.store(0, qkv.numpy().copy()), exact.store(0, qkv)
        expected = exact.attend(0, exact_queries)
        assert_close(ours.attend(0, our_queries), expected, tolerance)
        assert_close(ours.attend_wanted(0, ours.wanted(our_queries)), exact.wanted(expected), tolerance)


@pytest.mark.parametrize("group", [1, 3, 4, 7])
@pytest.mark.parametrize("head_size", [16, 64, 80, 96, 128, 256])
def test_attention_matches_for_prompts_and_decodes_in_one_batch(head_size, group):
    attend_in_steps(head_size, group, [(130, 1, 63), (1, 1, 1), (0, 70, 1), (5, 1, 0)])


def test_a_group_may_be_larger_than_a_block_of_rows():
    attend_in_steps(16, 101, [(70, 3), (1, 1)])


def test_attention_merges_segments_of_a_long_past():
    attend_in_steps(64, 3, [(2030, 10), (40, 1), (2100, 1), (1, 1), (30, 1)])


def test_an_earlier_owners_nan_does_not_leak_from_a_page():
    attend_in_steps(64, 3, [(1, 33), (1, 1), (1, 30), (64, 1)], stale=np.nan)


def test_scores_that_climb_past_float32s_range_are_rescaled():
    def climbing(qkv):
        # Only the slowest pair of dimensions scores, and rotation hardly turns it.
        heads = qkv.view(len(qkv), 6, 64)
        heads[:, :4] = 0
        heads[:, :2, 31] = 8 * np.log(2)
        heads[:, 2:4, 31] = (torch.arange(len(qkv)) // 50 * 64 - 128)[:, None]
        return qkv

    attend_in_steps(64, 1, [(400,)], climbing, tolerance=0.15)
