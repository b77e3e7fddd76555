import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from longreach_engine import EngineConfig, StartupError
from longreach_engine.startup.cache import check_cache_dir
from support.driving import Driver
from support.models import WINDOW, edit_config, token_ids, write_model


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def refusal(folder, **settings):
    with pytest.raises(StartupError) as caught:
        Driver.load(folder, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0, "twist": 1}}, "twist"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4}}, "factor"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 0}}, "factor"),
        ({"model_type": "qwen3_next"}, "qwen3_next"),
        ({"sliding_window": 64}, "sliding_window"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"max_position_embeddings": 0}, "max_position_embeddings"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"intermediate_size": 128}, "gate_proj"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(copy, changes, named):
    edit_config(copy, **changes)
    assert named in refusal(copy)


def test_an_unexplained_tensor_is_refused(copy):
    tensors = load_file(copy / "model.safetensors") | {
        "model.layers.0.self_attn.q_norm.weight": torch.ones(32)
    }
    save_file(tensors, copy / "model.safetensors")
    assert "q_norm" in refusal(copy)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_cut_or_missing_file_is_named(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-100])
    assert name in refusal(copy)
    (copy / name).unlink()
    assert name in refusal(copy)


def test_a_config_saved_on_windows_reads_the_same(tiny, copy):
    path = copy / "config.json"
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert Driver.load(copy).run(token_ids(5)) == Driver.load(tiny).run(token_ids(5))


def test_the_generation_config_adds_end_tokens(copy):
    (copy / "generation_config.json").write_text('{"eos_token_id": [7, 8, 400, -1]}')
    assert Driver.load(copy).core.info.eos_tokens == {1, 7, 8}


def test_a_cache_dir_that_cannot_be_made_is_refused_before_the_weights_are_sought(copy):
    (copy / "model.safetensors").unlink()
    assert "--cache-dir" in refusal(copy, cache_dir=str(copy / "config.json" / "kv"))


def test_a_read_only_cache_dir_is_accepted_but_none_can_be_made_in_it(copy, monkeypatch):
    monkeypatch.setattr("os.access", lambda path, mode: False)  # no permission bits stop root
    check_cache_dir(EngineConfig(str(copy), cache_dir=str(copy)))
    with pytest.raises(StartupError, match="--cache-dir"):
        check_cache_dir(EngineConfig(str(copy), cache_dir=str(copy / "kv")))


def test_loading_reports_its_progress(tmp_path, caplog, monkeypatch):
    write_model(tmp_path, num_hidden_layers=8)
    monkeypatch.setattr("longreach_engine.model.decoder._PROGRESS_PARAMS", 1)
    with caplog.at_level("INFO", "longreach_engine"):
        Driver.load(tmp_path, kv_memory=2**23)
    starts = ["Reading the weights", "Read 2 of 8", "Read 4 of 8", "Read 6 of 8", "Warming up"]
    assert all(line.startswith(start) for line, start in zip(caplog.messages[:-1], starts, strict=True))
    assert caplog.messages[-1] == "The KV cache holds 2048 tokens in 8 MiB."


@pytest.mark.parametrize(
    ("pages", "max_context", "warns"), [(2, None, True), (2, 128, False), (WINDOW // 64, None, False)]
)
def test_a_warning_says_when_memory_holds_the_limit_below_the_window(tiny, caplog, pages, max_context, warns):
    Driver.load(tiny, kv_memory=pages * 2**16, max_context=max_context)
    assert ("limit to 128 tokens, below the model's window of 256" in caplog.text) == warns
    assert ("--kv-memory" in caplog.text) == warns


def test_a_shape_that_numba_cannot_run_falls_back_or_is_refused(tmp_path):
    folder = write_model(tmp_path, head_dim=24)
    assert Driver.load(folder, dtype="auto").core.info.kernels == "reference"
    assert "head size, 24" in refusal(folder, dtype="auto", kernels="numba")


def test_the_default_limit_is_twice_the_window(tiny):
    assert Driver.load(tiny, max_context=None).core.info.limit == 2 * WINDOW
