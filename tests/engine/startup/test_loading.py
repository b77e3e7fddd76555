import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from longreach_engine import EngineConfig, StartupError
from longreach_engine.config import ModelShape
from longreach_engine.execution.backend import MemoryBudget
from longreach_engine.startup.capacity import size_kv_cache
from longreach_engine.system import host
from support.driving import Driver
from support.models import WINDOW, edit_config, token_ids, write_model

GIB = 2**30
LLAMA_8B = ModelShape(32, 4096, 14336, 32, 8, 128, 128256, False)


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
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0, "twist": 1}}, "twist"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4}}, "factor"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 0}}, "factor"),
        ({"model_type": "qwen3_next"}, "qwen3_next"),
        ({"sliding_window": 64}, "sliding_window"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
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
    (copy / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    assert Driver.load(copy).core.info.eos_tokens == {1, 7, 8}


def test_a_shape_that_numba_cannot_run_falls_back_or_is_refused(tmp_path):
    folder = write_model(tmp_path, head_dim=24)
    assert Driver.load(folder, dtype="auto").core.info.kernels == "reference"
    assert "head size, 24" in refusal(folder, dtype="auto", kernels="numba")


def test_the_default_limit_is_twice_the_window(tiny):
    assert Driver.load(tiny, max_context=None).core.info.limit == 2 * WINDOW


def test_the_default_limit_shrinks_to_what_memory_holds():
    capacity = size_kv_cache(EngineConfig("m"), LLAMA_8B, 262144, 2, 2, MemoryBudget.of_host(24 * GIB))
    assert 30_000 < capacity.limit == capacity.pages * 64 < 70_000


@pytest.mark.parametrize(
    ("settings", "free", "advice"),
    [
        ({}, 8, "smaller model"),
        ({"kv_memory": 20 * GIB}, 24, "Lower it"),
        ({"max_context": 2**20}, 24, "lower --max-context"),
        ({"max_context": 16384, "kv_memory": GIB}, 24, "Raise --kv-memory, or lower --max-context to 8192"),
    ],
)
def test_too_little_memory_says_what_to_do(settings, free, advice):
    with pytest.raises(StartupError, match=advice):
        size_kv_cache(
            EngineConfig("m", **settings),
            LLAMA_8B,
            settings.get("max_context", 262144),
            2,
            2,
            MemoryBudget.of_host(free * GIB),
        )


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/outer/inner\n",
            "sys/fs/cgroup/outer/inner/memory.max": "max\n",
            "sys/fs/cgroup/outer/memory.max": "5000\n",
            "sys/fs/cgroup/outer/memory.stat": "anon 1000\nfile 3000\n",
            "sys/fs/cgroup/outer/cpu.max": "150000 100000\n",
        },
        {
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
            "sys/fs/cgroup/memory/memory.stat": "total_rss 1000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_a_containers_limits_count(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (host.free_memory(tmp_path), host.usable_cores(tmp_path)) == (4000, 1)
