"""Each family, as a tiny random model, against transformers on every backend."""

import math
import re

import pytest
from safetensors.torch import load_file

from longreach_engine import StartupError
from longreach_engine.model.checkpoint.config import read_model_config
from support.driving import BACKENDS, EACH_BACKEND, Driver
from support.models import (
    EACH_FAMILY,
    LIMIT,
    WINDOW,
    assert_matches_transformers,
    edit_config,
    fresh_pass,
    token_ids,
    write_model,
)


@pytest.mark.parametrize("backend", EACH_BACKEND)
@pytest.mark.parametrize("family", EACH_FAMILY)
def test_each_family_matches_inside_and_past_its_window(tmp_path, family, backend):
    settings, tolerance = BACKENDS[backend]
    window = 80 if backend == "triton" else WINDOW  # the interpreter is slow
    folder = write_model(tmp_path, family=family, max_position_embeddings=window)
    driver, prompt = Driver.load(folder, **settings), token_ids(window - 1)
    assert driver.core.info.kernels == backend
    assert_matches_transformers(folder, prompt, driver.run(prompt, 4), window, tolerance=tolerance)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"use_sliding_window": False}),
        (
            "qwen3_moe",
            {"norm_topk_prob": False, "mlp_only_layers": [], "use_sliding_window": True, "sliding_window": 9},
        ),
        ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": []}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    ],
)
def test_a_familys_other_settings_match(tmp_path, family, changes):
    folder, prompt = write_model(tmp_path, family=family, **changes), token_ids(WINDOW + 70)
    assert_matches_transformers(folder, prompt, Driver.load(folder, max_step_tokens=90).run(prompt))


@pytest.mark.parametrize("kind", ["longrope", "su", "yarn"])
def test_longrope_changes_factors_at_the_original_window_even_in_mid_reply(tmp_path, kind):
    factors = {"short_factor": [1, 1, 1.1, 1.2, 1.3, 1.5], "long_factor": [1, 1.5, 2, 3, 5, 8]}
    folder = write_model(tmp_path, family="phi3")
    edit_config(
        folder,
        rope_parameters=None,
        rope_scaling={"type": kind} | factors,
        original_max_position_embeddings=100,
        partial_rotary_factor=0.75,
    )
    driver, prompt = Driver.load(folder), token_ids(97)
    outputs = driver.run(prompt, 8)
    for count, output in enumerate(outputs):
        expected = fresh_pass(folder, prompt + [each.token for each in outputs[:count]])[-1, output.token]
        assert output.logprobs.chosen == pytest.approx(expected.item(), abs=1e-3)
    assert driver.core.info.window == WINDOW


DENSE_GEMMA4 = {"enable_moe_block": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma4_text", DENSE_GEMMA4 | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}),
        ("gemma4_text", DENSE_GEMMA4 | {"attention_k_eq_v": False, "num_key_value_heads": 1}),
        ("gemma4_text", DENSE_GEMMA4 | {"num_kv_shared_layers": 1, "sliding_window": 2 * LIMIT}),
        ("gemma4_text", DENSE_GEMMA4 | {"global_head_dim": 32, "final_logit_softcapping": None}),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 2, "linear_num_key_heads": 4, "head_dim": 256}),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 2 + ["full_attention"]}),
        ("nemotron_h", {"hybrid_override_pattern": "*EM-*", "norm_topk_prob": False, "use_conv_bias": False}),
        ("nemotron_h", {"time_step_limit": [0.0, math.inf], "layer_norm_epsilon": 0.1}),
        ("gpt_oss", {"sliding_window": 2 * LIMIT, "swiglu_alpha": 3.0, "attention_bias": False}),
        ("ministral3", {"sliding_window": 50}),
    ],
)
def test_other_arrangements_of_layers_match(tmp_path, family, changes):
    folder, prompt = write_model(tmp_path, family=family, **changes), token_ids(140)
    for settings, tolerance in (BACKENDS["reference"], BACKENDS["numba"]):
        outputs = Driver.load(folder, max_step_tokens=50, **settings).run(prompt, 2)
        assert_matches_transformers(folder, prompt, outputs, tolerance=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "gemma4_text"])
def test_prompt_logprobs_match_though_the_last_layers_skip_other_rows(tmp_path, family):
    folder, prompt = write_model(tmp_path, family=family), token_ids(100)
    driver = Driver.load(folder, max_step_tokens=70)
    driver.add(token_ids(30, seed=1))
    scores = driver.run(prompt, 1, prompt_logprobs=0)[0].prompt_logprobs
    expected = fresh_pass(folder, prompt)[range(99), prompt[1:]]
    assert [score.chosen for score in scores] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_the_count_of_parameters_that_sizes_memory_is_that_of_the_matrices(tmp_path, family):
    """A shared expert is padded to a whole number of routed ones, so here it needs no padding."""
    folder = write_model(tmp_path, family=family, shared_expert_intermediate_size=64)
    left_out = re.compile(r"bias|conv1d|router|\.gate\.|expert_gate")
    tensors = load_file(folder / "model.safetensors").items()
    matrices = sum(each.numel() for name, each in tensors if each.ndim > 1 and not left_out.search(name))
    assert read_model_config(folder).shape.num_params == matrices


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "qwen3_5_text",
            {"linear_num_value_heads": 3, "attn_output_gate": False, "output_gate_type": "sigmoid"},
        ),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 3, "linear_conv_kernel_dim": 0}),
        ("qwen3_5_moe_text", {"num_experts_per_tok": 6, "shared_expert_intermediate_size": 0}),
        ("nemotron_h", {"moe_latent_size": 16, "n_group": 2, "mlp_hidden_act": "silu", "use_bias": True}),
        ("nemotron_h", {"time_step_limit": [1.0, 0.5], "n_groups": 3}),
        ("gemma4_text", {"use_bidirectional_attention": "all", "vocab_size_per_layer_input": 9}),
        ("gemma4_text", {"num_kv_shared_layers": 3, "top_k_experts": 6, "final_logit_softcapping": 0.0}),
        ("gpt_oss", {"swiglu_limit": -1.0, "hidden_act": "gelu_pytorch_tanh"}),
        ("ministral3", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}),
    ],
)
def test_each_setting_that_a_family_cannot_follow_is_refused_by_name(tmp_path, family, changes):
    saved = (write_model(tmp_path, family=family) / "config.json").read_text()
    for name, value in changes.items():
        (tmp_path / "config.json").write_text(saved)
        edit_config(tmp_path, **{name: value})
        with pytest.raises(StartupError) as refusal:
            read_model_config(tmp_path)
        assert name in str(refusal.value).replace(str(tmp_path), "")
