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


def grouped_shifts(length, window):
    """[query, key] how much nearer the key seems, by docs/context.md."""
    block = max(window // 1024, 1) * 64
    near, span = max(window // 16 // 64 * 64, block), window * 5 // 8 // 64 * 64

    def shift(query, key):
        if query < window or query - key <= near:
            return 0
        return (
            query - key - near - 64 * math.ceil((query - key - near) * (span - near) / ((query - near) * 64))
        )

    starts = range(0, length, block)
    shifts = torch.tensor([[shift(query, key) for key in starts] for query in starts])
    blocks = torch.arange(length) // block
    return shifts[blocks][:, blocks]


@torch.inference_mode()
def grouped_pass(folder, tokens, window):
    """transformers in float64, with each query and key at its grouped distance."""
    positions = torch.arange(len(tokens))
    distances = positions[:, None] - positions - grouped_shifts(len(tokens), window)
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


@pytest.mark.slow
@pytest.mark.parametrize("backend", EACH_BACKEND)
def test_grouped_follows_its_rule_across_the_window_and_reuses_a_prefix_at_any_length(tiny, backend):
    settings, tolerance = BACKENDS[backend]
    driver, text = Driver.load(tiny, rope="grouped", max_step_tokens=150, **settings), token_ids(1000)
    for length, cached in [(254, 0), (330, 192), *[(1000, 320), (700, 640)] * (backend != "triton")]:
        outputs = driver.run(text[:length], 4)
        assert outputs[0].cached_tokens >= cached
        assert_follows_the_grouped_rule(tiny, text[:length], outputs, tolerance)


@pytest.mark.slow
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


@torch.inference_mode()
def grouped_pass_of_any_family(folder, tokens):
    """transformers rotates as usual, and then each query of a full layer is turned back for each key."""
    positions, shifts = torch.arange(len(tokens)), grouped_shifts(len(tokens), WINDOW)
    distances = positions[:, None] - positions

    def turned_back(queries, shift):
        rotary = network.model.rotary_emb
        frequencies = rotary.inv_freq if hasattr(rotary, "inv_freq") else rotary.full_attention_inv_freq
        angles = -shift * frequencies.repeat(2)
        turning, rest = queries.tensor_split([len(angles)], -1)
        return torch.cat([turning * angles.cos() + rotate_half(turning) * angles.sin(), rest], -1)

    def attention(module, queries, keys, values, *_, scaling, sliding_window=None, s_aux=None, **__):
        keys, values = (each.repeat_interleave(module.num_key_value_groups, 1) for each in (keys, values))
        scores = queries @ keys.mT
        if not sliding_window:
            scores = sum(
                turned_back(queries, shift) @ keys.mT * (shifts == shift) for shift in shifts.unique()
            )
            scores *= torch.where(positions < WINDOW, 1, 1.2)[:, None]
        hidden = (distances < 0) | (distances >= (sliding_window or math.inf))
        scores = (scores * scaling).masked_fill(hidden, -math.inf)
        total = scores.logsumexp(-1, keepdim=True)
        total = total if s_aux is None else total.logaddexp(s_aux[:, None, None])
        return ((scores - total).exp() @ values).transpose(1, 2), None

    AttentionInterface.register("turned", attention)
    network = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="turned")
    return network(torch.tensor([tokens])).logits[0].log_softmax(-1)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text", "gpt_oss", "ministral3"])
def test_grouped_follows_its_rule_with_partial_rotaries_sinks_and_shared_kv(tmp_path, family):
    folder, prompt = write_model(tmp_path, family=family), token_ids(WINDOW + 140)
    expected = grouped_pass_of_any_family(folder, prompt)[-1]
    for settings, tolerance in (BACKENDS["reference"], BACKENDS["numba"]):
        (output,) = Driver.load(folder, rope="grouped", max_step_tokens=150, **settings).run(prompt, 1)
        assert max(abs(logprob - expected[token]) for token, logprob in output.logprobs.top) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "theirs"),
    [
        ("qwen3_5_text", {"rope": "yarn", "rope_factor": 3}, yarn(3.0, WINDOW)),
        ("qwen3_5_text", {"rope": "linear", "rope_factor": 3}, {"rope_type": "linear", "factor": 3.0}),
        ("gemma4_text", {"rope": "linear", "rope_factor": 3}, {"factor": 3.0}),
        ("gemma4_text", {"rope": "ntk", "rope_factor": 3}, {"scale": 3}),
        ("gpt_oss", {"rope": "ntk", "rope_factor": 3}, {"scale": 3}),
        ("ministral3", {"rope": "none", "rope_base": 500}, {"rope_theta": 500.0}),
    ],
)
def test_a_static_rule_scales_each_kind_of_rope_as_transformers_does(tmp_path, family, settings, theirs):
    folder, prompt = write_model(tmp_path, family=family), token_ids(90)
    (output,) = Driver.load(folder, **settings).run(prompt, 1)
    expected = fresh_pass(folder, prompt, **theirs)[-1]
    assert max(abs(logprob - expected[token]) for token, logprob in output.logprobs.top) < 1e-3


@pytest.mark.slow
def test_a_model_without_rope_refuses_the_flags_that_scale_it(tmp_path):
    folder = write_model(tmp_path, family="nemotron_h")
    assert Driver.load(folder, max_context=None).core.info.limit == WINDOW
    for name, value in {"rope": "grouped", "rope_factor": 2, "rope_base": 500}.items():
        with pytest.raises(StartupError, match=f"no RoPE, so --{name.replace('_', '-')} "):
            Driver.load(folder, **{name: value})
