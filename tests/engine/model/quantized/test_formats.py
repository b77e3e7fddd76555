import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from longreach_engine.kernels.quantized_weight import QuantizedWeight
from support.driving import BACKENDS, EACH_BACKEND, Driver
from support.models import EACH_FAMILY, assert_matches_transformers, edit_config, token_ids, write_model
from support.quantized_checkpoints import (
    SAMPLES,
    copy_sample,
    edit_tensors,
    stored_tensors,
    write_gptq,
)
from support.threaded_ranks import threaded_ranks

ALL_SAMPLES = sorted(folder.name for folder in SAMPLES.iterdir())
DOWN = "model.layers.0.mlp.down_proj.weight"
PROMPT = token_ids(20)


def assert_matches_its_tool(driver, folder, tolerance=1e-3):
    expected = load_file(folder / "expected.safetensors")
    (output,) = driver.run(expected["tokens"].tolist(), 1, prompt_logprobs=5)
    for ours, theirs in zip([*output.prompt_logprobs, output.logprobs], expected["logprobs"], strict=True):
        assert max(abs(logprob - theirs[token]) for token, logprob in ours.top) < tolerance


@pytest.mark.parametrize("sample", ALL_SAMPLES)
def test_a_matrix_stays_quantized_and_has_the_values_that_its_tool_unpacks(sample):
    weight = stored_tensors(SAMPLES / sample)[DOWN].read()
    expected = load_file(SAMPLES / sample / "expected.safetensors")[DOWN]
    assert isinstance(weight, QuantizedWeight)
    # NVFP4 is a product of three factors, and the last bit of float32 depends on their order.
    torch.testing.assert_close(weight.dequantize()[:4], expected, rtol=2**-22 * ("nvfp4" in sample), atol=0)


@pytest.mark.parametrize("sample", ALL_SAMPLES)
def test_each_sample_matches_transformers_on_the_weights_that_its_tool_unpacks(sample):
    assert_matches_its_tool(Driver.load(SAMPLES / sample), SAMPLES / sample)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numba", "triton"])
@pytest.mark.parametrize("sample", ["compressed-mixed", "compressed-nvfp4", "gptq-act-order"])
def test_the_fast_backends_match_too(sample, backend):
    settings, tolerance = BACKENDS[backend]
    assert_matches_its_tool(Driver.load(SAMPLES / sample, **settings), SAMPLES / sample, tolerance)


@pytest.mark.parametrize("sample", ALL_SAMPLES)
def test_two_tensor_ranks_match_even_where_a_shard_cuts_a_group(sample):
    with threaded_ranks(SAMPLES / sample, 1, 2) as driver:
        assert_matches_its_tool(driver, SAMPLES / sample)


@pytest.mark.parametrize("act_order", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", EACH_FAMILY)
def test_every_family_takes_quantized_projections(tmp_path, family, act_order):
    rounded = write_model(tmp_path / "rounded", family=family)
    outputs = Driver.load(write_gptq(rounded, tmp_path / "gptq", act_order)).run(PROMPT, 2)
    assert_matches_transformers(rounded, PROMPT, outputs)


def test_a_shared_expert_can_stay_in_floats_beside_quantized_ones(tmp_path):
    rounded = write_model(tmp_path / "rounded", family="nemotron_h")
    outputs = Driver.load(write_gptq(rounded, tmp_path / "gptq", skip="shared_experts")).run(PROMPT, 2)
    assert_matches_transformers(rounded, PROMPT, outputs)


def write_mxfp4(folder):
    """gpt-oss as it is published, and as transformers unpacks it."""
    unpacked, packed = (write_model(folder / name, family="gpt_oss", intermediate_size=64) for name in "ab")
    parts = {}

    def unpack(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors[name].shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
            tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            parts[name] = {f"{name}_blocks": blocks, f"{name}_scales": scales}

    def pack(tensors):
        for name, own in parts.items():
            del tensors[name]
            tensors |= own

    edit_tensors(unpacked, unpack)
    edit_tensors(packed, pack)
    edit_config(packed, quantization_config=transformers.Mxfp4Config().to_dict())
    return packed, unpacked


@pytest.mark.parametrize("backend", EACH_BACKEND)
def test_gpt_oss_is_read_as_it_is_published(tmp_path, backend):
    (packed, unpacked), (settings, tolerance) = write_mxfp4(tmp_path), BACKENDS[backend]
    assert stored_tensors(packed)["model.layers.1.mlp.experts.4.up_proj.weight"].read().code_type.bits == 4
    assert_matches_transformers(
        unpacked, PROMPT, Driver.load(packed, **settings).run(PROMPT, 2), tolerance=tolerance
    )


def test_gpt_oss_is_read_on_two_tensor_ranks(tmp_path):
    packed, unpacked = write_mxfp4(tmp_path)
    with threaded_ranks(packed, 1, 2) as driver:
        assert_matches_transformers(unpacked, PROMPT, driver.run(PROMPT, 2))


@pytest.mark.parametrize(
    ("block", "scale_format", "stacked"),
    [((16, 16), "float", False), ((16, 16), "ue8m0", True), (None, "float", True)],
)
def test_fp8_matches_transformers_own_rounding(tmp_path, block, scale_format, stacked):
    """Experts are saved one by one, or with a layer's all in one tensor."""
    folder = write_model(tmp_path, family="qwen3_moe")
    if stacked:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        edit_tensors(folder, lambda tensors: (tensors.clear(), tensors.update(model.state_dict())))
    settings = transformers.FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_format)
    rounding = Fp8Quantize(SimpleNamespace(quantization_config=settings))
    unrounding = rounding.reverse_op
    packed = {}

    def round_projections(tensors):
        for name in [name for name in tensors if "_proj" in name]:
            packed.update(parts := rounding.convert({name: tensors[name]}))
            tensors[name] = unrounding.convert({key: [each.float()] for key, each in parts.items()})[name][0]

    edit_tensors(folder, round_projections)
    expected = Driver.load(folder).run(PROMPT, 2)
    assert_matches_transformers(folder, PROMPT, expected)
    edit_tensors(folder, lambda tensors: tensors.update(packed))
    edit_config(folder, quantization_config=settings.to_dict())
    assert [each.logprobs for each in Driver.load(folder).run(PROMPT, 2)] == [
        each.logprobs for each in expected
    ]


def test_the_zero_biases_that_autogptq_adds_are_left_out(tmp_path):
    folder = copy_sample("gptq-4bit", tmp_path)
    edit_tensors(folder, lambda tensors: tensors.update({DOWN.replace("weight", "bias"): torch.zeros(64)}))
    assert_matches_its_tool(Driver.load(folder), folder)


def test_earlier_compressed_tensors_have_act_order_and_unpacked_zero_points(tmp_path):
    folder, order = copy_sample("compressed-w4a16", tmp_path), torch.randperm(96)
    before = stored_tensors(folder)[DOWN].read()
    scales, zeros = before.scales.values(), torch.randint(-8, 8, (64, 3), dtype=torch.int8)
    expected = (before.codes.float() - 8 - zeros[:, order // 32]) * scales[:, order // 32]
    edit_tensors(
        folder, lambda tensors: tensors.update({f"{DOWN}_g_idx": order // 32, f"{DOWN}_zero_point": zeros})
    )
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    edit_config(folder, **config)
    assert torch.equal(stored_tensors(folder)[DOWN].read().dequantize(), expected)


def test_modelopts_own_settings_file_is_enough(tmp_path):
    folder = copy_sample("modelopt-nvfp4", tmp_path)
    edit_config(folder, quantization_config=None)
    assert_matches_its_tool(Driver.load(folder), folder)
