"""Damaged weights are refused by name, and weights that are meant to be zero are not."""

import json
import math
import re
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from longreach_engine import StartupError
from support.driving import Driver
from support.models import EACH_FAMILY, assert_matches_transformers, token_ids, write_model

SINGLE, ADAPTER = "model.safetensors", "adapter_model.safetensors"


def fill(path: Path, pattern: str, value: float, part: slice = slice(None)) -> None:
    """Set those rows of each tensor whose name matches."""
    tensors = load_file(path)
    names = [name for name in tensors if re.search(pattern, name)]
    assert names
    for name in names:
        tensors[name][part] = value
    save_file(tensors, path, {"format": "pt"})


def zero_second_half(path: Path) -> None:
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def refusal(model: Path, **settings: str) -> str:
    with pytest.raises(StartupError) as caught:
        Driver.load(model, **settings)
    return str(caught.value)


def write_untrained_adapter(model: Path, folder: Path) -> Path:
    config = peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj", "embed_tokens"])
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return folder / ADAPTER


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    "name", ["model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight", "model.norm.weight"]
)
def test_one_weight_that_is_not_finite_is_refused(
    tiny: Path, tmp_path: Path, name: str, value: float, dtype: torch.dtype
) -> None:
    (tmp_path / "config.json").write_bytes((tiny / "config.json").read_bytes())
    tensors = {key: tensor.to(dtype) for key, tensor in load_file(tiny / SINGLE).items()}
    tensors[name].view(-1)[37] = value
    save_file(tensors, tmp_path / SINGLE)
    assert f"{name} in {tmp_path / SINGLE} holds {value}" in refusal(tmp_path)


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_a_file_whose_second_half_is_zeros_is_refused(tmp_path: Path, family: str) -> None:
    zero_second_half(write_model(tmp_path, family=family) / SINGLE)
    assert re.search(r"tensor model\.\S+ .*zeros", refusal(tmp_path))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_any_shard_whose_second_half_is_zeros_is_refused(tmp_path: Path, family: str) -> None:
    write_model(tmp_path, max_shard_size="70KB", family=family)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    for name in set(index["weight_map"].values()):
        intact = (tmp_path / name).read_bytes()
        zero_second_half(tmp_path / name)
        assert "zeros" in refusal(tmp_path), name
        (tmp_path / name).write_bytes(intact)


def test_a_final_norm_of_zeros_is_refused(tmp_path: Path) -> None:
    fill(write_model(tmp_path) / SINGLE, r"model\.norm", 0)
    assert "model.norm.weight" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("family", "pattern", "rows"),
    [
        pytest.param("qwen2", r"bias$", slice(None), id="biases"),
        pytest.param("gemma3_text", r"norm\.weight$", slice(None), id="Gemma's norms"),
        pytest.param("llama", r"layers\.1\..*(o|down)_proj", slice(None), id="an added identity block"),
        pytest.param("llama", r"embed_tokens|lm_head", slice(-64, None), id="a padded vocabulary"),
        pytest.param("qwen3_moe", r"experts\.4\.", slice(None), id="a pruned expert"),
        pytest.param("llama", r"_proj", slice(None), id="a model with only its embeddings"),
    ],
)
def test_weights_that_are_meant_to_be_zero_load(
    tmp_path: Path, family: str, pattern: str, rows: slice
) -> None:
    fill(write_model(tmp_path, family=family) / SINGLE, pattern, 0, rows)
    assert_matches_transformers(tmp_path, token_ids(20), Driver.load(tmp_path).run(token_ids(20)))


def test_an_untrained_adapter_loads(tiny: Path, tmp_path: Path) -> None:
    write_untrained_adapter(tiny, tmp_path)
    outputs = Driver.load(tiny, adapter=str(tmp_path)).run(token_ids(20))
    assert_matches_transformers(tiny, token_ids(20), outputs)


def test_a_nan_in_an_adapter_is_refused(tiny: Path, tmp_path: Path) -> None:
    fill(write_untrained_adapter(tiny, tmp_path), r"1\.self_attn\.v_proj\.lora_B", math.nan, slice(1))
    assert "layers.1.self_attn.v_proj.lora_B" in refusal(tiny, adapter=str(tmp_path))


def test_an_adapter_whose_second_half_is_zeros_is_refused(tiny: Path, tmp_path: Path) -> None:
    zero_second_half(write_untrained_adapter(tiny, tmp_path))
    assert re.search(r"lora_A.*zeros", refusal(tiny, adapter=str(tmp_path)))
