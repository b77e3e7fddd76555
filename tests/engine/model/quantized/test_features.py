"""Quantized checkpoints with adapters, the disk cache and the sizing of memory."""

import pytest
import torch
from transformers import AutoConfig

from longreach_engine import StartupError
from longreach_engine.execution.backend import CPUBackend, MemoryBudget
from support.adapters import assert_matches, write_adapter
from support.driving import Driver
from support.models import token_ids, write_model
from support.quantized_checkpoints import SAMPLES, copy_sample, edit_tensors, write_gptq, write_unpacked

PROMPT = [token % 48 for token in token_ids(70)]


@pytest.mark.parametrize("sample", ["awq", "compressed-mixed", "gptq-act-order"])
def test_an_adapter_matches_peft_and_widens_only_what_it_changes(tmp_path, caplog, sample):
    unpacked = write_unpacked(SAMPLES / sample, tmp_path / "unpacked")
    config = AutoConfig.from_pretrained(unpacked, dtype=torch.float32)
    adapted = write_adapter(unpacked, tmp_path / "adapter", config, target_modules=["q_proj", "down_proj"])
    assert_matches(adapted, Driver.load(SAMPLES / sample, adapter=str(tmp_path / "adapter")), prompt=PROMPT)
    assert "Widening the 2 quantized matrices" in caplog.text


def cached_tokens(folder, cache):
    driver = Driver.load(folder, cache_dir=str(cache))
    hit = driver.run(PROMPT, 1)[0].cached_tokens
    driver.core.cache.lower.flush(10)
    return hit


@pytest.mark.parametrize("part", ["qweight", "qzeros", "scales", "g_idx"])
def test_every_part_of_a_matrix_is_in_the_disk_caches_identity(tmp_path, part):
    folder, name = copy_sample("gptq-act-order", tmp_path), f"model.layers.0.mlp.down_proj.{part}"
    assert [cached_tokens(each, tmp_path / "cache") for each in (SAMPLES / folder.name, folder)] == [0, 64]
    edit_tensors(folder, lambda tensors: tensors.update({name: tensors[name].flip(0)}))
    assert cached_tokens(folder, tmp_path / "cache") == 0


def test_the_same_values_in_floats_have_a_cache_of_their_own(tmp_path):
    unpacked = write_unpacked(SAMPLES / "awq", tmp_path / "unpacked")
    assert [cached_tokens(each, tmp_path / "cache") for each in (SAMPLES / "awq", unpacked)] == [0, 0]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """6 MiB of MLPs in float32, and the same model in about 5 bits."""
    folder = tmp_path_factory.mktemp("wide")
    floats = write_model(folder / "floats", intermediate_size=4096)
    return floats, write_gptq(floats, folder / "gptq")


def limit_memory(monkeypatch, free):
    monkeypatch.setattr(CPUBackend, "memory_budget", lambda _: MemoryBudget(free, reserved=0, kv_fraction=1))


def test_kv_gets_the_memory_that_the_quantized_file_leaves(wide, monkeypatch):
    limit_memory(monkeypatch, free := 4 * 2**20)
    floats, gptq = wide
    with pytest.raises(StartupError, match="The model needs"):
        Driver.load(floats)
    info = Driver.load(gptq).core.info
    left = free - (gptq / "model.safetensors").stat().st_size
    assert abs(info.pages * info.page_bytes - left) < info.page_bytes


def test_int4_fits_where_int8_does_not(wide, monkeypatch):
    limit_memory(monkeypatch, 3 * 2**19)
    with pytest.raises(StartupError, match="The model needs"):
        Driver.load(wide[0], quantize="int8", max_context=64)
    assert Driver.load(wide[0], quantize="int4", max_context=64).run(PROMPT[:9], 1)


def test_act_order_experts_are_widened_with_a_warning(tmp_path, caplog):
    Driver.load(write_gptq(write_model(tmp_path / "floats", family="qwen3_moe"), tmp_path / "gptq", True))
    assert "Widening 15 matrices" in caplog.text
