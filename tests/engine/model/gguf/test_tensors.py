"""Weights keep their values and their types."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as TensorType
from transformers import AutoModelForCausalLM

from longreach_engine.config import RecurrentShape
from longreach_engine.kernels.quantized_weight import QuantizedWeight
from longreach_engine.model.checkpoint.config import read_model_config
from longreach_engine.model.checkpoint.gguf.blocks import unpack
from longreach_engine.model.checkpoint.gguf.conversions import restore
from longreach_engine.model.checkpoint.source import open_checkpoint
from support.adapters import assert_matches, write_adapter
from support.driving import Driver
from support.gguf_files import assert_runs_as_the_original, rewrite, sample
from support.models import token_ids


def random_blocks(tensor_type, *shape):
    """No byte is large, so every scale is finite."""
    size = gguf.quant_shape_to_byte_shape(shape, tensor_type)
    return np.random.default_rng(0).integers(0, 60, size, np.uint8)


def read(path, name):
    checkpoint = open_checkpoint(str(path))
    return checkpoint.list_tensors(read_model_config(checkpoint.folder))[name].read()


@pytest.mark.parametrize("tensor_type", [TensorType.F32, TensorType.F16, TensorType.BF16])
def test_floats_are_read_as_they_are(tmp_path, tensor_type):
    stored = gguf.quantize(np.random.default_rng(0).normal(size=(96, 64)).astype(np.float32), tensor_type)
    tensors = {"blk.0.ffn_up.weight": (stored, tensor_type)}
    path = rewrite(sample("llama", tmp_path), tmp_path / "floats.gguf", tensors=tensors)
    found = read(path, "model.layers.0.mlp.up_proj.weight")
    assert found.nbytes == stored.nbytes
    np.testing.assert_array_equal(found.float(), gguf.dequantize(stored, tensor_type))


def test_a_rare_type_is_widened_with_a_warning(tmp_path, caplog):
    stored = random_blocks(TensorType.IQ2_XS, 64, 256)
    tensors = {"blk.0.ffn_down.weight": (stored, TensorType.IQ2_XS)}
    path = rewrite(sample("llama", tmp_path), tmp_path / "rare.gguf", tensors=tensors)
    found = read(path, "model.layers.0.mlp.down_proj.weight")
    np.testing.assert_array_equal(found, gguf.dequantize(stored, TensorType.IQ2_XS))
    assert "Widening 1 tensors of the type IQ2_XS" in caplog.text


def test_each_nvfp4_expert_has_its_own_second_scale(tmp_path):
    stored, scales = random_blocks(TensorType.NVFP4, 5, 32, 64), np.arange(1, 6, dtype=np.float32) / 8
    tensors = {
        "blk.0.ffn_up_exps.weight": (stored, TensorType.NVFP4),
        "blk.0.ffn_up_exps.scale": (scales, TensorType.F32),
        "blk.0.ffn_up_exps.input_scale": (scales, TensorType.F32),
    }
    path = rewrite(sample("qwen3_moe", tmp_path), tmp_path / "nvfp4.gguf", tensors=tensors)
    found = read(path, "model.layers.0.mlp.experts.2.up_proj.weight")
    np.testing.assert_array_equal(found.dequantize(), gguf.dequantize(stored[2], TensorType.NVFP4) * 3 / 8)
    assert Driver.load(path).run(token_ids(5))


def test_inputs_are_reordered_exactly_even_within_a_block(tmp_path):
    model = read_model_config(open_checkpoint(str(sample("qwen3_5", tmp_path))).folder)
    model = model.with_shape(recurrent=RecurrentShape(6, 2, 128, 128, 4, delta_rule=True))
    stored = unpack(random_blocks(TensorType.Q4_K, 8, 768), TensorType.Q4_K)
    found = restore("model.layers.0.linear_attn.out_proj.weight", stored, model, interleaved_rope=False)
    assert isinstance(found, QuantizedWeight)
    expected = stored.dequantize().view(8, 6, 128)[:, [0, 2, 4, 1, 3, 5]]
    assert torch.equal(found.dequantize(), expected.flatten(1))


@pytest.mark.slow
def test_the_cpu_kernels_run_a_file(tmp_path):
    assert_runs_as_the_original(sample("llama", tmp_path), "llama", tolerance=0.2, dtype="bfloat16")


@pytest.mark.slow
def test_an_adapter_gives_what_peft_does_on_transformers_reading_of_the_file(tmp_path):
    path = sample("llama", tmp_path)
    read = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype=torch.float32)
    del read.config.quantization_config
    floats = AutoModelForCausalLM.from_config(read.config)
    floats.load_state_dict(read.state_dict())
    floats.save_pretrained(tmp_path / "floats")
    adapted = write_adapter(tmp_path / "floats", tmp_path / "adapter")
    assert_matches(adapted, Driver.load(path, adapter=str(tmp_path / "adapter")))


def test_the_disk_cache_goes_by_the_weights_and_not_by_the_files_name(tmp_path):
    path = sample("llama", tmp_path)
    other = {"blk.0.ffn_up.weight": (random_blocks(TensorType.Q4_0, 96, 64), TensorType.Q4_0)}
    hits = []
    for each in (
        path,
        rewrite(path, tmp_path / "same.gguf"),
        rewrite(path, tmp_path / "new.gguf", tensors=other),
    ):
        driver = Driver.load(each, cache_dir=str(tmp_path / "kv"))
        hits.append(driver.run(token_ids(70))[0].cached_tokens)
        driver.core.cache.lower.flush(10)
    assert hits == [0, 64, 0]
