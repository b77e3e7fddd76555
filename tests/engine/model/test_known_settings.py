"""The lists of known keys, against the keys that transformers reads."""

import json
import logging
from dataclasses import dataclass, fields

import pytest
import torch
import transformers

from longreach_engine import StartupError
from longreach_engine.model.checkpoint.config import read_model_config
from longreach_engine.model.checkpoint.known_settings import INERT, known_keys
from longreach_engine.model.families import FAMILIES
from support.driving import Driver
from support.models import UNEVEN_FAMILIES, assert_matches_transformers, edit_config, token_ids, write_model

# A value for each key that some family honours, unlike the one that the tiny models have.
CHANGES = {
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_activation": "silu",
    "rms_norm_eps": 0.5,
    "rope_theta": 70.0,
    "rope_scaling": {"rope_type": "linear", "factor": 3.0},
    "rope_local_base_freq": 70.0,
    "sliding_window": 7,
    "use_sliding_window": False,
    "max_window_layers": 0,
    "sliding_window_pattern": 1,
    "layer_types": ["full_attention", "sliding_attention"],
    "no_rope_layers": [0, 1],
    "no_rope_layer_interval": 1,
    "query_pre_attn_scalar": 3,
    "embedding_multiplier": 7.0,
    "residual_multiplier": 0.7,
    "attention_multiplier": 0.7,
    "logits_scaling": 7.0,
    "num_experts_per_tok": 3,
    "norm_topk_prob": False,
    "attn_logit_softcapping": 0.5,
    "final_logit_softcapping": 0.5,
    "use_bidirectional_attention": True,
    "is_causal": False,
    "partial_rotary_factor": 0.5,
}
OTHER_NAMES = {"rope_scaling": "rope_parameters", "layer_types": "layers_block_type"}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_key_that_transformers_reads_is_known(tmp_path, monkeypatch, family):
    config_class, read = getattr(transformers, FAMILIES[family].config_class), set()
    write_model(tmp_path, family=family)
    get_attribute = config_class.__getattribute__
    monkeypatch.setattr(
        config_class, "__getattribute__", lambda self, name: read.add(name) or get_attribute(self, name)
    )
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([token_ids(5)]))
    keys = {name for name in read if not name.startswith("_") and not hasattr(config_class, name)}
    keys |= {field.name for field in fields(config_class)} | set(config_class.attribute_map.values())
    assert "quantization_config" in keys and sorted(keys - known_keys(FAMILIES[family])) == []


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_changed_key_is_refused_by_name_or_gives_transformers_logits(tmp_path, family):
    path = write_model(tmp_path, family=family) / "config.json"
    saved = json.loads(path.read_text())
    for derived in ("no_rope_layers", "rope_parameters", "_sliding_window_pattern"):
        saved.pop(derived, None)
    if family not in UNEVEN_FAMILIES:
        saved.pop("layer_types", None)
    for name, value in CHANGES.items():
        path.write_text(json.dumps(saved | {name: value}))
        try:
            outputs = Driver.load(tmp_path).run(token_ids(80), 1)
        except StartupError as error:
            assert name in str(error) or OTHER_NAMES[name] in str(error)
        else:
            assert_matches_transformers(tmp_path, token_ids(80), outputs)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_inert_keys_leave_transformers_logits_alone(tmp_path, family):
    outputs = Driver.load(write_model(tmp_path, family=family)).run(token_ids(20), 1)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    numbers = {name: value for name in INERT if isinstance(value := getattr(config, name, None), int | float)}
    del numbers["return_dict"], numbers["num_labels"]
    changes = {
        name: not value if isinstance(value, bool) else (value + 1 if isinstance(value, int) else 0.5)
        for name, value in numbers.items()
    }
    edit_config(tmp_path, **changes)
    assert len(changes) > 5 and not read_model_config(tmp_path).ignored_keys
    assert_matches_transformers(tmp_path, token_ids(20), outputs)


def test_a_key_that_a_later_transformers_adds_is_refused_unless_it_has_its_default(tmp_path, monkeypatch):
    @dataclass(kw_only=True)
    class Later(transformers.LlamaConfig):
        twist: float = 1.0

    write_model(tmp_path)
    monkeypatch.setattr("longreach_engine.model.checkpoint.config.transformers.LlamaConfig", Later)
    edit_config(tmp_path, twist=1.0)
    assert not read_model_config(tmp_path).ignored_keys
    edit_config(tmp_path, twist=2.0)
    with pytest.raises(StartupError, match=r"twist = 2\.0"):
        read_model_config(tmp_path)


def test_the_harmless_keys_of_smollm2_load_with_no_warning(tmp_path, caplog):
    harmless = {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {"dtype": "q4"}}
    edit_config(write_model(tmp_path), **harmless)
    Driver.load(tmp_path)
    assert not [record.message for record in caplog.records if record.levelno >= logging.WARNING]


def test_keys_that_transformers_ignores_load_with_one_warning(tmp_path, caplog):
    ignored = {"clip_qkv": 0.1, "rope_interleaved": True, "unsloth_version": "2025.1.1"}
    edit_config(write_model(tmp_path), **ignored, _name_or_path="model", use_mrope=None)
    outputs = Driver.load(tmp_path).run(token_ids(20))
    [warning] = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert warning.endswith(f": {', '.join(ignored)}.")
    assert_matches_transformers(tmp_path, token_ids(20), outputs)
