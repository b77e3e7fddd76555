"""Each family, as a tiny random model, against transformers on every backend."""

import pytest
from transformers import AutoConfig, Gemma3Config, Gemma3ForConditionalGeneration

from support.driving import BACKENDS, EACH_BACKEND, Driver
from support.models import (
    EACH_FAMILY,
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


def test_a_multimodal_gemma_serves_its_text_model(tmp_path):
    text = AutoConfig.from_pretrained(write_model(tmp_path, family="gemma3_text"))
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    expected = Driver.load(tmp_path).run(token_ids(90))
    whole = Gemma3ForConditionalGeneration(Gemma3Config(text_config=text, vision_config=vision))
    whole.model.language_model.load_state_dict(
        type(whole.model.language_model).from_pretrained(tmp_path).state_dict()
    )
    whole.save_pretrained(tmp_path / "whole")
    assert Driver.load(tmp_path / "whole").run(token_ids(90)) == expected
