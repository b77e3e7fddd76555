"""Each `--rope` rule, against transformers or a direct statement of it."""

import math

import numpy as np
import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, rotate_half

from longreach_engine import EngineConfig, StartupError
from longreach_engine.positions.rope_config import read_rope_config
from longreach_engine.positions.rules import choose_tiers, scale_for_tier
from support.driving import BACKENDS, EACH_BACKEND, Driver
from support.models import WINDOW, fresh_pass, token_ids, write_model

PLAIN = read_rope_config({"rope_type": "default", "rope_theta": 1e4}, 128, 4096)


def rope_at(length, **settings):
    tiers = choose_tiers(EngineConfig("m", **settings), PLAIN)
    return scale_for_tier(PLAIN, tiers, tiers.of(length))


def yarn(factor, window):
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": window}


@pytest.mark.parametrize(
    ("settings", "length", "theirs"),
    [
        ({"rope": "none"}, 32768, {"rope_type": "default"}),
        ({"rope": "linear", "rope_factor": 8}, 5, {"rope_type": "linear", "factor": 8.0}),
        ({"rope": "linear", "max_context": 12288}, 5, {"rope_type": "linear", "factor": 3.0}),
        ({"rope": "ntk", "rope_factor": 8}, 32768, {"rope_type": "dynamic", "factor": 1.0}),
        ({"rope_factor": 1}, 32768, {"rope_type": "dynamic", "factor": 1.0}),
        ({}, 16384, {"rope_type": "dynamic", "factor": 2.0}),
        ({"rope": "yarn", "rope_factor": 8}, 5, yarn(8.0, 4096)),
        ({"rope": "dynamic-yarn"}, 4096, {"rope_type": "default"}),
        ({"rope": "dynamic-yarn"}, 9000, yarn(4.0, 4096)),
    ],
)
def test_a_rules_frequencies_equal_transformers(settings, length, theirs):
    config = LlamaConfig(
        head_dim=128, max_position_embeddings=4096, rope_parameters=theirs | {"rope_theta": 1e4}
    )
    embedding, ours = LlamaRotaryEmbedding(config), rope_at(length, **settings)
    embedding(torch.zeros(1), torch.tensor([[length - 1]]))
    np.testing.assert_allclose(ours.frequencies, embedding.inv_freq, rtol=1e-5)
    assert ours.attention_factor == pytest.approx(embedding.attention_scaling)


def test_the_worked_values_hold():
    assert rope_at(1, rope="ntk", rope_factor=8).frequencies[1] ** -64 == pytest.approx(82_700, rel=1e-3)
    ramped = rope_at(1, rope="yarn", rope_factor=8)
    slowing = PLAIN.frequencies / ramped.frequencies
    assert np.flatnonzero((slowing > 1.0001) & (slowing < 7.999))[[0, -1]].tolist() == [21, 45]
    assert ramped.attention_factor == pytest.approx(1.208, abs=1e-3)


@pytest.mark.parametrize("backend", EACH_BACKEND)
@pytest.mark.parametrize(
    ("settings", "theirs"),
    [
        ({"rope": "linear", "rope_factor": 3}, {"rope_type": "linear", "factor": 3.0}),
        ({"rope": "ntk", "rope_factor": 3}, {"scale": 3}),
        ({"rope": "dynamic-yarn"}, yarn(2.0, 64)),
        ({"rope": "yarn", "rope_factor": 3, "rope_base": 500}, yarn(3.0, 64) | {"rope_theta": 500.0}),
    ],
)
def test_a_served_rule_matches_transformers(tmp_path, settings, theirs, backend):
    (chosen, tolerance), prompt = BACKENDS[backend], token_ids(70)
    folder = write_model(tmp_path, max_position_embeddings=64, num_hidden_layers=1)
    (output,) = Driver.load(folder, **chosen | settings).run(prompt, 1)
    expected = fresh_pass(folder, prompt, **theirs)[-1]
    assert max(abs(logprob - expected[token]) for token, logprob in output.logprobs.top) < tolerance


@pytest.mark.parametrize(
    ("settings", "windows"),
    [
        ({"rope": "none"}, 1),
        ({"rope": "dynamic-yarn"}, 2),
        ({"rope": "yarn", "rope_factor": 3}, 3),
        ({"rope": "grouped"}, 4),
    ],
)
def test_the_default_limit_is_set_by_the_rule(tiny, settings, windows):
    assert Driver.load(tiny, max_context=None, **settings).core.info.limit == windows * WINDOW


@pytest.mark.parametrize("settings", [{"rope_factor": 2}, {"max_context": 129 * WINDOW}])
def test_grouped_refuses_what_it_cannot_do(tiny, settings):
    with pytest.raises(StartupError, match="grouped"):
        Driver.load(tiny, rope="grouped", **settings)


@torch.inference_mode()
def grouped_pass(folder, tokens, window):
    """transformers in float64, with each query and key at the distance that docs/context.md gives."""
    block = max(window // 1024, 1) * 64
    near, span = max(window // 16 // 64 * 64, block), window * 5 // 8 // 64 * 64

    def shift(query, key):
        if query < window or query - key <= near:
            return 0
        return (
            query - key - near - 64 * math.ceil((query - key - near) * (span - near) / ((query - near) * 64))
        )

    starts = range(0, len(tokens), block)
    shifts = torch.tensor([[shift(query, key) for key in starts] for query in starts])
    positions = torch.arange(len(tokens))
    distances = positions[:, None] - positions - shifts[positions // block][:, positions // block]
    assert distances.max() < window

    def attention(module, queries, keys, values, *_, scaling, **__):
        keys, values = (each.repeat_interleave(module.num_key_value_groups, 1) for each in (keys, values))
        angles = torch.arange(window)[:, None] * 1e4 ** -(torch.arange(0, 32, 2, dtype=torch.float64) / 32)
        scores, visible_distances = 0, distances.clamp_min(0)
        for pair, pair_angles in enumerate(angles.T):
            pair_keys = keys[..., pair::16].mT
            for part, factors in ((queries, pair_angles.cos()), (rotate_half(queries), pair_angles.sin())):
                scores += (part[..., pair::16] @ pair_keys).mul_(factors.take(visible_distances))
        scores = (scores * scaling * torch.where(positions < window, 1, 1.2)[:, None]).masked_fill(
            positions[:, None] < positions, -math.inf
        )
        return (scores.softmax(-1) @ values).transpose(1, 2), None

    AttentionInterface.register("direct", attention)
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64, attn_implementation="direct")
    zero_positions = torch.zeros(1, len(tokens), dtype=torch.long)
    return network(torch.tensor([tokens]), position_ids=zero_positions).logits[0].log_softmax(-1)


def assert_follows_the_grouped_rule(folder, prompt, outputs, tolerance, window=WINDOW):
    expected = grouped_pass(folder, prompt + [output.token for output in outputs[:-1]], window)
    for row, output in zip(expected[len(prompt) - 1 :], outputs, strict=True):
        assert max(abs(logprob - row[token]) for token, logprob in output.logprobs.top) < tolerance


@pytest.mark.parametrize("backend", EACH_BACKEND)
def test_grouped_follows_its_rule_across_the_window_and_reuses_a_prefix_at_any_length(tiny, backend):
    settings, tolerance = BACKENDS[backend]
    driver, text = Driver.load(tiny, rope="grouped", max_step_tokens=150, **settings), token_ids(1000)
    for length, cached in [(254, 0), (330, 192), *[(1000, 320), (700, 640)] * (backend != "triton")]:
        outputs = driver.run(text[:length], 4)
        assert outputs[0].cached_tokens >= cached
        assert_follows_the_grouped_rule(tiny, text[:length], outputs, tolerance)


def test_grouped_follows_its_rule_with_blocks_of_several_pages(tmp_path):
    folder = write_model(
        tmp_path,
        max_position_embeddings=2048,
        num_attention_heads=1,
        num_key_value_heads=1,
        num_hidden_layers=1,
    )
    prompt = token_ids(2300)
    outputs = Driver.load(folder, rope="grouped", max_context=None).run(prompt)
    assert_follows_the_grouped_rule(folder, prompt, outputs, 1e-3, 2048)


@pytest.mark.slow
def test_grouped_replies_on_numba_are_the_same_to_the_bit_however_they_are_run(tiny):
    def reply(first=None, **settings):
        driver = Driver.load(tiny, rope="grouped", dtype="bfloat16", max_context=4096, **settings)
        driver.run(first or [5])
        return [output.logprobs for output in driver.run(token_ids(2600), 70)]

    assert reply() == reply(max_step_tokens=37) == reply(first=token_ids(2600)[:700])
