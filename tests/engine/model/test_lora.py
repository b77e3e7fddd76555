"""Served adapters against PEFT."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from longreach_engine import EngineConfig, StartupError
from longreach_engine.startup.model import load_model
from longreach_engine.system.process_groups import SINGLE_RANK
from support.adapters import PROMPT, assert_matches, write_adapter
from support.driving import BACKENDS, TEST_DEFAULTS, Driver
from support.models import VOCABULARY, write_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": "all-linear", "use_rslora": True},
        {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"1\.self_attn\.v_proj": 40}},
        {"use_dora": True},
        {"modules_to_save": ["embed_tokens", "norm", "input_layernorm"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_served_adapter_matches_peft(tmp_path, options, tied):
    model = write_model(tmp_path / "model", tie_word_embeddings=tied)
    adapted = write_adapter(model, tmp_path / "adapter", **options)
    assert_matches(adapted, Driver.load(model, adapter=str(tmp_path / "adapter")))


@pytest.mark.slow
def test_the_numba_kernels_take_merged_weights(tiny, tmp_path):
    settings, tolerance = BACKENDS["numba"]
    adapted = write_adapter(tiny, tmp_path, modules_to_save=["embed_tokens"])
    assert_matches(adapted, Driver.load(tiny, adapter=str(tmp_path), **settings), tolerance)


def test_longloras_released_layout_needs_its_factor_and_matches(tiny, tmp_path):
    config = AutoConfig.from_pretrained(tiny)
    config.rope_parameters |= {"rope_type": "linear", "factor": 4.0}
    adapted = write_adapter(tiny, tmp_path, config)
    trained = {name: each for name, each in adapted.named_parameters() if "embed" in name or "norm" in name}
    for parameter in trained.values():
        parameter.data += 0.05 * torch.randn_like(parameter)
    name = "base_model.model.model.embed_tokens.weight"
    torch.save(
        trained | {name: torch.cat([trained[name], torch.ones(1, 64)])}, tmp_path / "trainable_params.bin"
    )
    torch.save(load_file(tmp_path / "adapter_model.safetensors"), tmp_path / "adapter_model.bin")
    (tmp_path / "adapter_model.safetensors").unlink()

    with pytest.raises(StartupError, match="--rope linear --rope-factor"):
        Driver.load(tiny, adapter=str(tmp_path))
    assert_matches(adapted, Driver.load(tiny, adapter=str(tmp_path), rope="linear", rope_factor=4))


def test_an_adapter_is_part_of_the_caches_identity(tiny, tmp_path):
    def cached(adapter):
        driver = Driver.load(
            tiny, adapter=adapter and str(tmp_path / adapter), cache_dir=str(tmp_path / "kv")
        )
        tokens = driver.run(PROMPT)[0].cached_tokens
        driver.core.cache.lower.flush(10)
        return tokens

    for name, options in {"a": {}, "same": {}, "other": {"seed": 1}, "louder": {"lora_alpha": 13}}.items():
        write_adapter(tiny, tmp_path / name, **options)
    assert [cached(name) for name in ("a", "same", "other", "louder", None)] == [0, 64, 0, 0, 0]


@pytest.mark.parametrize(
    ("family", "digest"),
    [
        ("llama", "c3a1da6f15a9ac137b08af3e4eb35df4"),
        ("phi3", "72af6f34c62f721a9e6fda839c921039"),
        ("qwen3_moe", "4dabc5611f098e5a9c0f6ea35728a075"),
        ("gemma3_text", "d49996f526c58e238a98e7110451d592"),
    ],
)
def test_an_adapters_digest_is_the_one_in_users_disk_caches(tmp_path, family, digest):
    """These digests are part of disk cache format 1, and must never change."""
    model, adapter, tensors = write_model(tmp_path / "model", family=family), tmp_path / "adapter", {}
    for name, tensor in load_file(model / "model.safetensors").items():
        if tensor.ndim == 1 or "embed" in name:
            tensors[name] = torch.ones_like(tensor)
        else:
            tensors[name.replace(".weight", ".lora_A.weight")] = torch.zeros(1, tensor.shape[1])
            tensors[name.replace(".weight", ".lora_B.weight")] = torch.zeros(tensor.shape[0], 1)
    adapter.mkdir()
    save_file(tensors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text('{"r": 1, "lora_alpha": 2}')
    if family == "llama":
        (adapter / "longreach.json").write_text(
            '{"format": 1, "rope": "yarn", "rope_factor": 2, "window": 512}'
        )
    config = EngineConfig(str(model), adapter=str(adapter), **TEST_DEFAULTS)
    assert load_model(config, SINGLE_RANK).weights_digest.split()[1] == digest


def with_option(**changes):
    def edit(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def with_tensor(name, *shape):
    def edit(folder):
        path = folder / "adapter_model.safetensors"
        save_file(load_file(path) | {f"base_model.model.{name}": torch.ones(shape)}, path)

    return edit


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (with_option(peft_type="IA3"), "peft_type = 'IA3'"),
        (with_option(bias="all"), "bias = 'all'"),
        (with_option(init_lora_weights="pissa"), "init_lora_weights"),
        (with_option(not_yet_invented=[1]), "not_yet_invented"),
        (with_option(lora_alpha="high"), "lora_alpha is 'high'"),
        (with_option(alpha_pattern={"(": 1}), "alpha_pattern"),
        (with_option(r=5), r"has the shape \(64, 4\)"),
        (with_tensor("model.layers.9.self_attn.q_proj.lora_A.weight", 4, 64), r"layers\.9.*cannot use"),
        (with_tensor("model.embed_tokens.weight", VOCABULARY, 65), "embed_tokens.weight has the shape"),
        (with_option(r=0), "r is 0"),
        (with_option(trainable_token_indices=[5]), "trainable_tokens_delta is missing"),
        (with_option(trainable_token_indices={"q_proj": [5]}), "trainable_token_indices"),
        (lambda folder: (folder / "adapter_model.safetensors").write_text("?"), "Cannot read tensors"),
        (lambda folder: (folder / "adapter_config.json").unlink(), "has no adapter_config"),
        (lambda folder: (folder / "longreach.json").write_text('{"format": 2}'), "must have format 1"),
    ],
)
def test_what_cannot_be_applied_is_refused_before_the_weights_are_sought(tiny, tmp_path, edit, cause):
    write_adapter(tiny, tmp_path / "adapter")
    edit(tmp_path / "adapter")
    shutil.copy(tiny / "config.json", tmp_path)
    with pytest.raises(StartupError, match=cause):
        Driver.load(tmp_path, adapter=str(tmp_path / "adapter"))


def test_an_adapter_in_the_models_own_folder_is_applied_only_by_the_flag(tmp_path, caplog):
    adapted = write_adapter(write_model(tmp_path), tmp_path)
    assert_matches(adapted, Driver.load(tmp_path, adapter=str(tmp_path)))
    assert "--adapter" not in caplog.text
    Driver.load(tmp_path)
    assert "--adapter" in caplog.text


def test_an_adapter_given_as_the_model_says_how_to_serve_it(tiny, tmp_path):
    write_adapter(tiny, tmp_path)
    with pytest.raises(StartupError, match="Serve its base model, with --adapter"):
        Driver.load(tmp_path)
