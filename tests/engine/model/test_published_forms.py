"""Checkpoints in the forms that their makers publish: multimodal, or with older spellings in the config."""

import json
import logging
from array import array

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

from longreach_engine import StartupError
from longreach_engine.tuning.recipe import Recipe
from longreach_engine.tuning.trainer import Trainer
from support.driving import Driver
from support.models import (
    END_OF_TURN,
    WINDOW,
    YARN,
    assert_matches_transformers,
    edit_config,
    token_ids,
    write_model,
)

pytestmark = pytest.mark.slow

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "out_hidden_size": 64}
GEMMA4_TOWERS = {
    "vision_config": TOWER | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 16},
    "audio_config": {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "output_proj_dims": 16,
    },
}
PIXTRAL = {"vision_config": TOWER | {"model_type": "pixtral", "head_dim": 16}, "tie_word_embeddings": False}
MULTIMODAL = [  # the `model_type`, that of its text model, its other settings, and the text model's prefix
    ("gemma3", "gemma3_text", {"vision_config": TOWER}, "language_model.model."),
    ("gemma4", "gemma4_text", GEMMA4_TOWERS, "model.language_model."),
    ("qwen3_5", "qwen3_5_text", {"vision_config": QWEN_TOWER}, "model.language_model."),
    ("qwen3_5_moe", "qwen3_5_moe_text", {"vision_config": QWEN_TOWER}, "model.language_model."),
    ("mistral3", "ministral3", PIXTRAL, "language_model.model."),
    ("mistral3", "mistral", PIXTRAL, "language_model.model."),
]
EACH_MULTIMODAL = pytest.mark.parametrize(
    ("model_type", "family", "settings", "prefix"), MULTIMODAL, ids=[row[1] for row in MULTIMODAL]
)


def write_multimodal(folder, model_type, family, settings):
    text = AutoModel.from_pretrained(write_model(folder / "text", family=family, pad_token_id=0))
    config = AutoConfig.for_model(model_type, text_config=text.config, **json.loads(json.dumps(settings)))
    whole = AutoModelForImageTextToText.from_config(config).eval()
    whole.model.language_model.load_state_dict(text.state_dict())
    whole.save_pretrained(folder)
    return whole


@torch.inference_mode()
def assert_same_logprobs(output, network, prompt):
    expected = network(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    assert max(abs(logprob - expected[token]) for token, logprob in output.logprobs.top) < 1e-3


def add_tensors(folder, more):
    path = folder / "model.safetensors"
    save_file(load_file(path) | more, folder / "next", {"format": "pt"})
    (folder / "next").replace(path)


@EACH_MULTIMODAL
def test_a_multimodal_checkpoint_serves_its_text_model(
    tmp_path, caplog, model_type, family, settings, prefix
):
    whole, prompt = write_multimodal(tmp_path, model_type, family, settings), token_ids(90)
    assert f"{prefix}embed_tokens.weight" in load_file(tmp_path / "model.safetensors")
    edit_config(tmp_path, eos_token_id=[7, 8])
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": 9}))
    caplog.clear()
    driver = Driver.load(tmp_path)
    assert not [
        each for each in caplog.records if each.levelno >= logging.WARNING and "longreach" in each.name
    ]
    assert driver.core.info.eos_tokens == {END_OF_TURN, 7, 8, 9}
    (output,) = driver.run(prompt, 1)
    assert_same_logprobs(output, whole, prompt)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(("model_type", "family", "settings", "prefix"), [MULTIMODAL[i] for i in (1, 2, 4)])
def test_a_multimodal_checkpoint_is_tuned_and_served(tmp_path, model_type, family, settings, prefix):
    model, context = tmp_path / "model", WINDOW + 20
    write_multimodal(model, model_type, family, settings)
    tokens = array("i", token_ids(23) * 24)
    recipe = Recipe(str(model), context, steps=1, learning_rate=3e-3, dtype="float32")
    first, *_, last = Trainer(recipe, model, tokens, tmp_path, "cpu").train(100)
    driver = Driver.load(model, adapter=str(tmp_path))
    scores = driver.run(list(tokens[-context:]), 1, prompt_logprobs=0)[0].prompt_logprobs
    assert last.loss < first.loss - 0.01
    assert -sum(score.chosen for score in scores) / len(scores) == pytest.approx(last.loss, abs=1e-3)


QWEN_ROPE = {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
PUBLISHED = {  # the keys that transformers saves and the makers do not, and the makers' own
    "qwen3_5_text": (
        ["partial_rotary_factor"],
        {
            "rope_parameters": QWEN_ROPE | {"rope_type": "default", "mrope_interleaved": True},
            **{"attn_output_gate": True, "output_gate_type": "swish", "full_attention_interval": 2},
            **{"mlp_only_layers": [], "mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32"},
        },
    ),
    "gemma4_text": (
        ["per_layer_config"],
        {"global_head_dim": 64, "num_global_key_value_heads": 2, "use_bidirectional_attention": "vision"},
    ),
    "nemotron_h": (
        ["layers_block_type", "time_step_limit"],
        {"hybrid_override_pattern": "M-*ME", "num_hidden_layers": 5, "norm_eps": 1e-5, "rope_theta": 10000},
    ),
    "gpt_oss": (
        ["rope_parameters", "swiglu_alpha"],
        {"rope_scaling": YARN, "rope_theta": 150000, "experts_per_token": 2, "initial_context_length": 32},
    ),
}
UNUSED_TENSORS = {  # the layer for multi-token prediction, and the projections of a layer that shares KV
    "qwen3_5_text": {"mtp.fc.weight": (64, 128), "mtp.layers.0.input_layernorm.weight": (64,)},
    "gemma4_text": {
        "model.layers.2.self_attn.k_proj.weight": (128, 64),
        "model.layers.2.self_attn.v_proj.weight": (128, 64),
        "model.layers.3.self_attn.k_norm.weight": (64,),
    },
}


@pytest.mark.parametrize("family", PUBLISHED)
def test_the_makers_spellings_and_spare_tensors_load_with_no_warning(tmp_path, caplog, family):
    absent, own = PUBLISHED[family]
    path = write_model(tmp_path, family=family) / "config.json"
    saved = {name: value for name, value in json.loads(path.read_text()).items() if name not in absent}
    path.write_text(json.dumps(saved | own))
    add_tensors(tmp_path, {name: torch.ones(size) for name, size in UNUSED_TENSORS.get(family, {}).items()})
    outputs = Driver.load(tmp_path).run(token_ids(90), 2)
    assert not [
        each for each in caplog.records if each.levelno >= logging.WARNING and "longreach" in each.name
    ]
    assert_matches_transformers(tmp_path, token_ids(90), outputs)


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("gpt_oss", ["q_proj", "v_proj", "o_proj"]),
        ("nemotron_h", ["in_proj", "k_proj"]),
        ("qwen3_5_text", "all-linear"),
        ("gemma4_text", "all-linear"),
    ],
)
def test_a_peft_adapter_gives_the_logits_of_peft(tmp_path, family, modules):
    model, prompt = write_model(tmp_path / "model", family=family), token_ids(40)
    lora = peft.LoraConfig(r=2, lora_alpha=2, target_modules=modules, init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), lora)
    adapted.save_pretrained(tmp_path)
    (output,) = Driver.load(model, adapter=str(tmp_path)).run(prompt, 1)
    assert_same_logprobs(output, adapted, prompt)


def test_nemotron_is_read_under_its_makers_tensor_names(tmp_path):
    names = load_file(write_model(tmp_path, family="nemotron_h") / "model.safetensors").keys()
    assert {"backbone.embeddings.weight", "backbone.layers.4.mixer.experts.0.up_proj.weight"} <= names
    assert_matches_transformers(tmp_path, token_ids(20), Driver.load(tmp_path).run(token_ids(20), 1))


@pytest.mark.parametrize("model_type", ["gpt_oss", "qwen3_5"])
def test_an_unknown_quantization_is_refused_briefly_by_its_method(tmp_path, model_type):
    quantization = {"modules_to_not_convert": ["lm_head"] * 1000, "quant_method": "bitsandbytes"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    edit_config(tmp_path, quantization_config=quantization)
    with pytest.raises(StartupError, match="quantization_config for bitsandbytes") as refusal:
        Driver.load(tmp_path)
    assert "lm_head" not in str(refusal.value)
