import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from longreach_engine import StartupError
from longreach_engine.kernels.interface import LinearWeights
from longreach_engine.model.quantization import quantize, quantize_head
from support.driving import BACKENDS, EACH_BACKEND, Driver
from support.models import FAMILIES, assert_matches_transformers, edit_config, token_ids, write_model
from support.quantized_checkpoints import edit_tensors


@pytest.mark.parametrize(
    ("backend", "family", "quantization"),
    [
        ("reference", "qwen3_moe", "int8"),
        pytest.param("numba", "qwen3_moe", "int8", marks=pytest.mark.slow),
        pytest.param("triton", "qwen3_moe", "int8", marks=pytest.mark.slow),
        pytest.param("numba", "phi3", "int8", marks=pytest.mark.slow),
        pytest.param("numba", "gemma3_text", "int8", marks=pytest.mark.slow),
        pytest.param("reference", "qwen3_5_moe_text", "int8", marks=pytest.mark.slow),
        pytest.param("reference", "nemotron_h", "int8", marks=pytest.mark.slow),
        pytest.param("numba", "qwen3_5_text", "int8", marks=pytest.mark.slow),
        pytest.param("triton", "qwen2", "fp8", marks=pytest.mark.slow),
    ],
)
def test_the_result_is_that_of_transformers_on_the_rounded_weights(tmp_path, backend, family, quantization):
    # A larger shared expert is cut into pieces of the routed ones' size, each with scales of its own.
    sizes = {name: 32 for name in FAMILIES[family] if name.endswith("shared_expert_intermediate_size")}
    model, (settings, tolerance) = write_model(tmp_path / "exact", family=family, **sizes), BACKENDS[backend]
    rounded, tensors = shutil.copytree(model, tmp_path / "rounded"), load_file(model / "model.safetensors")
    if "lm_head.weight" not in tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    for name, tensor in tensors.items():
        if name.endswith(("_proj.weight", "lm_head.weight")) or ".in_proj_" in name:
            scales = tensor.abs().amax(1, keepdim=True) / (127 if quantization == "int8" else 448)
            numbers = (
                (tensor / scales).round()
                if quantization == "int8"
                else (tensor / scales).to(torch.float8_e4m3fn)
            )
            tensors[name] = numbers.float() * scales
    save_file(tensors, rounded / "model.safetensors")
    edit_config(rounded, tie_word_embeddings=False)
    prompt = token_ids(20)
    outputs = Driver.load(model, quantize=quantization, **settings).run(prompt, 3)
    assert_matches_transformers(rounded, prompt, outputs, tolerance=tolerance)


@pytest.mark.parametrize("backend", EACH_BACKEND)
def test_int4_gives_the_result_of_transformers_on_its_rounded_weights(tmp_path, backend):
    model, (settings, tolerance) = write_model(tmp_path / "exact", family="qwen3_moe"), BACKENDS[backend]
    rounded = shutil.copytree(model, tmp_path / "rounded")

    def round_matrices(tensors):
        for name in [name for name in tensors if name.endswith(("_proj.weight", "lm_head.weight"))]:
            rounding = quantize_head if name == "lm_head.weight" else quantize
            tensors[name] = rounding(LinearWeights(tensors[name]), "int4").weight.dequantize()

    edit_tensors(rounded, round_matrices)
    outputs = Driver.load(model, quantize="int4", **settings).run(token_ids(20), 3)
    assert_matches_transformers(rounded, token_ids(20), outputs, tolerance=tolerance)


@pytest.mark.parametrize("tails", [3, 100])
def test_int4_has_the_size_of_q4_0_and_less_error(tails):
    torch.manual_seed(0)
    exact = torch.distributions.StudentT(tails, scale=0.02).sample((600, 256))
    ours = quantize(LinearWeights(exact), "int4").weight
    blocks = gguf.quantize(exact.numpy(), gguf.GGMLQuantizationType.Q4_0)
    theirs = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q4_0))
    assert exact.numel() * ours.code_type.bits // 8 + ours.scales.levels[0].nbytes == blocks.nbytes
    assert (ours.dequantize() - exact).norm() < (theirs - exact).norm()


def test_int4_keeps_8_bits_where_no_group_divides_the_inputs():
    assert quantize(LinearWeights(torch.randn(4, 40)), "int4").weight.code_type.bits == 8


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_an_output_of_zeros_stays_zero(quantization):
    linear = quantize(LinearWeights(torch.zeros(2, 16)), quantization)
    assert not linear.weight.dequantize().any()


@pytest.mark.parametrize("settings", [("none", "int8", "int4", "none"), ("int4", "int8", "none", "int4")])
def test_quantized_weights_have_a_cache_of_their_own(tiny, tmp_path, settings):
    hits = []
    for quantization in settings:
        driver = Driver.load(tiny, quantize=quantization, cache_dir=str(tmp_path))
        hits.append(driver.run(token_ids(70))[0].cached_tokens)
        driver.core.cache.lower.flush(10)
    assert hits == [0, 0, 0, 64]


def test_fp8_is_refused_on_a_cpu(tiny):
    with pytest.raises(StartupError, match="Use --quantize int8"):
        Driver.load(tiny, quantize="fp8")
