import shutil

import pytest
import torch

from longreach_engine import StartupError
from longreach_engine.model.checkpoint.config import read_model_config
from longreach_engine.tuning.lora_model import check_trainable
from support.driving import Driver
from support.hub import serving_hub
from support.models import edit_config, write_model
from support.quantized_checkpoints import SAMPLES, copy_sample, edit_quantization, edit_tensors, write_gptq

DOWN = "model.layers.0.mlp.down_proj"


def refusal(model):
    with pytest.raises(StartupError) as caught:
        Driver.load(model)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def compressed(form="pack-quantized", **weights):
    groups = {"group_0": {"weights": {"num_bits": 4} | weights}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "for bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "no quant_method"),  # MLX
        ("gptq", "no quant_method"),
        ({"quant_method": "gptq", "bits": 5}, "bits = 5"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "group_size": "wide"}, "group_size = 'wide'"),
        ({"quant_method": "gptq", "dynamic": {"+:.*": {"bits": 7}}}, "bits = 7"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "mx_fp"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed(type="float", num_bits=6), "num_bits = 6"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (
            compressed() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
            "transform_config",
        ),
        (compressed() | {"config_groups": ["W4A16"]}, "config_groups"),
    ],
)
def test_an_unknown_format_is_refused_by_name_before_the_weights_download(
    tmp_path, monkeypatch, settings, named
):
    with serving_hub(tmp_path, monkeypatch) as hub:
        shutil.copytree(SAMPLES / "awq", hub.repository)
        edit_config(hub.repository, quantization_config=settings)
        assert named in refusal("owner/model")
        assert hub.fetched_weights() == []


def fill(value):
    return lambda tensor: torch.full(tensor.shape, value).to(tensor.dtype)


@pytest.mark.parametrize(
    ("sample", "part", "damage", "named"),
    [
        ("gptq-4bit", "qweight", lambda tensor: tensor[:-1], "does not fit"),
        ("gptq-4bit", "qweight", torch.Tensor.long, "does not fit"),
        ("gptq-4bit", "qzeros", lambda tensor: tensor[:, :-1], "does not fit"),
        ("gptq-4bit", "qzeros", None, "lacks the qzeros"),
        ("gptq-4bit", "scales", fill(torch.nan), "holds nan"),
        ("gptq-4bit", "g_idx", fill(3), "does not fit"),
        ("gptq-4bit", "g_idx", lambda tensor: tensor.flip(0), "does not fit"),
        ("gptq-4bit", "g_idx", lambda tensor: tensor.clamp(min=1), "does not fit"),
        ("gptq-act-order", "g_idx", fill(0), "does not fit"),
        ("awq", "qweight", None, "lacks the qweight"),
        ("awq", "scales", torch.Tensor.flatten, "does not fit"),
        ("compressed-w4a16", "weight_scale", lambda tensor: tensor[:, :2], "does not fit"),
        ("compressed-w4a16", "weight_shape", fill(5), "does not fit"),
        ("compressed-w4a16", "weight_packed", None, "lacks the weight"),
        ("compressed-w8a8", "weight", torch.Tensor.float, "does not fit"),
        ("compressed-fp8-block", "weight", fill(torch.nan), "holds nan"),
        ("compressed-fp8-block", "weight_scale", None, "float8_e4m3fn"),
        ("compressed-mxfp4", "weight_scale", fill(255), "holds nan"),
        ("compressed-nvfp4", "weight_global_scale", fill(0), "holds inf"),
        ("compressed-nvfp4", "weight_global_scale", None, "lacks the global_scale"),
    ],
)
def test_a_damaged_part_gets_one_line_that_names_its_matrix(tmp_path, sample, part, damage, named):
    def edit(tensors):
        tensor = tensors.pop(f"{DOWN}.{part}")
        tensors |= {f"{DOWN}.{part}": damage(tensor)} if damage else {}

    edit_tensors(folder := copy_sample(sample, tmp_path), edit)
    assert named in (line := refusal(folder)) and DOWN in line


@pytest.mark.parametrize("sample", ["gptq-4bit", "compressed-fp8-block", "compressed-nvfp4"])
@pytest.mark.parametrize("preallocated", [False, True])
def test_a_file_whose_copy_was_cut_short_gets_one_line(tmp_path, sample, preallocated):
    path = copy_sample(sample, tmp_path) / "model.safetensors"
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content) * preallocated, b"\0"))
    assert str(path) in (line := refusal(path.parent)) and "again" in line


def test_an_asymmetric_checkpoint_with_no_zero_points_is_refused(tmp_path):
    settings = compressed(symmetric=False, group_size=32)
    edit_config(folder := copy_sample("compressed-w8a8", tmp_path), quantization_config=settings)
    assert "lacks the zero_point" in refusal(folder)


def test_a_g_idx_of_zeros_stands_for_groups_in_order(tmp_path):
    folder = copy_sample("gptq-4bit", tmp_path)
    edit_tensors(folder, lambda tensors: tensors[f"{DOWN}.g_idx"].zero_())
    ours, expected = (Driver.load(each).run([5, 6, 7], 2) for each in (folder, SAMPLES / "gptq-4bit"))
    assert ours == expected


def test_a_config_with_another_group_size_than_the_files_is_refused(tmp_path):
    edit_quantization(folder := copy_sample("awq", tmp_path), group_size=16)
    assert "does not fit" in refusal(folder)


def test_experts_of_one_layer_in_several_formats_are_refused(tmp_path):
    model = write_model(tmp_path / "floats", family="qwen3_moe")
    assert "experts.3 is not quantized as" in refusal(write_gptq(model, tmp_path / "gptq", skip="experts.3"))


def test_fine_tuning_refuses_a_quantized_checkpoint():
    with pytest.raises(StartupError, match="this one is in awq"):
        check_trainable(read_model_config(SAMPLES / "awq"))
