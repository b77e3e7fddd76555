"""Writes `samples/`: one tiny model, as each format's own tool quantizes and saves it.

Beside each is `expected.safetensors`: the logprobs that transformers gives on the weights as that tool
unpacks them, and a few rows of those. Nothing of Longreach's runs here. Each tool needs its own packages:

    PYTHONPATH=tests python tests/engine/model/quantized/write_samples.py llm_compressor gptqmodel ...
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from support.models import write_model

SAMPLES = Path(__file__).parent / "samples"
SIZES = {"vocab_size": 48, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
ROWS_OF = "model.layers.0.mlp.down_proj.weight"
CALIBRATION = torch.randint(3, 48, (16, 64), generator=torch.Generator().manual_seed(0))


def original(dtype):
    folder = Path(tempfile.mkdtemp())
    write_model(folder, num_hidden_layers=1, tie_word_embeddings=False, **SIZES)
    AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).save_pretrained(folder)
    return folder


@torch.no_grad()
def keep(name, saved, unpacked):
    """`unpacked` has the quantized matrices, in float32."""
    target = SAMPLES / name
    target.mkdir(parents=True)
    for pattern in ("config.json", "hf_quant_config.json", "model*.safetensors*"):
        for path in Path(saved).glob(pattern):
            shutil.copy(path, target)
    stored = {key: each for path in target.glob("*.safetensors") for key, each in load_file(path).items()}
    config = json.loads((target / "config.json").read_text())
    config.pop("quantization_config")
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.float32)
    model.load_state_dict({key: (stored | unpacked)[key] for key in model.state_dict()})
    tokens = CALIBRATION[0, :12].clone()
    logprobs = model(tokens[None]).logits[0].log_softmax(-1)
    expected = {"tokens": tokens, "logprobs": logprobs, ROWS_OF: unpacked[ROWS_OF][:4].contiguous()}
    save_file(expected, target / "expected.safetensors")


def llm_compressor():
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize, preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    def scheme(preset, target="Linear", **changes):
        chosen = preset_name_to_scheme(preset, [target])
        chosen.weights = chosen.weights.model_copy(update=changes)
        return chosen

    def unpack(parts, own):
        if "weight_global_scale" not in parts:
            return BaseCompressor.get_value_from_registry(own.format).decompress(parts, own)["weight"]
        packed = parts["weight_packed"]  # NVFP4, which `decompress` would round to bfloat16
        values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1]).float()
        return dequantize(
            values, parts["weight_scale"], args=own.weights, global_scale=parts["weight_global_scale"]
        )

    recipes = {
        "w4a16": [scheme("W4A16", group_size=32)],
        "w8a8": [scheme("W8A8")],
        "fp8-tensor": [scheme("FP8")],
        "fp8-block": [scheme("FP8_BLOCK", block_structure=[64, 64])],
        "nvfp4": [scheme("NVFP4")],
        "mxfp4": [scheme("MXFP4A16")],
        "mixed": [
            scheme("W4A16_ASYM", "re:.*down_proj", group_size=32),
            scheme("W3A16", "re:.*gate_proj", group_size=32),
            scheme("W6A16", "re:.*up_proj", group_size=16),
            scheme("FP8_DYNAMIC", "re:.*[qk]_proj"),
            scheme("MXFP8A16", "re:.*o_proj"),
            scheme("W8A16", "re:.*lm_head", group_size=32),
        ],
    }
    for name, schemes in recipes.items():
        source, out = original(torch.bfloat16), tempfile.mkdtemp()
        model = AutoModelForCausalLM.from_pretrained(source)
        groups = {f"group_{index}": each for index, each in enumerate(schemes)}
        recipe = QuantizationModifier(config_groups=groups, ignore=[] if name == "mixed" else ["lm_head"])
        batches = torch.utils.data.DataLoader([{"input_ids": row} for row in CALIBRATION])
        oneshot(model=model, recipe=recipe, dataset=batches, processor=AutoTokenizer.from_pretrained(source))
        model.save_pretrained(out, save_compressed=True)
        stored, unpacked = load_file(Path(out, "model.safetensors")), {}
        for key, layer in model.named_modules():
            if own := getattr(layer, "quantization_scheme", None):
                parts = {
                    part.removeprefix(f"{key}."): each.float() if each.is_floating_point() else each
                    for part, each in stored.items()
                    if part.startswith(f"{key}.")
                }
                unpacked[f"{key}.weight"] = unpack(parts, own).float()
        keep(f"compressed-{name}", out, unpacked)


def gptqmodel():
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    recipes = {
        "4bit": {"bits": 4, "group_size": 32},
        "act-order": {"bits": 4, "group_size": 32, "sym": False, "desc_act": True, "act_group_aware": False},
        "3bit": {"bits": 3, "group_size": 32, "sym": False},
        "8bit-short-group": {"bits": 8, "group_size": 64, "sym": False},
        "2bit-v2": {"bits": 2, "group_size": -1, "sym": False, "format": "gptq_v2", "act_group_aware": False},
    }
    for name, settings in recipes.items():
        source, out = original(torch.float16), tempfile.mkdtemp()
        model = GPTQModel.load(
            str(source), QuantizeConfig(**settings, offload_to_disk=False), dtype=torch.float16
        )
        model.quantize([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in CALIBRATION])
        model.save(out)
        unpacked = {}
        loaded = GPTQModel.load(out, backend=BACKEND.TORCH, device="cpu", dtype=torch.float16)
        for key, layer in loaded.model.named_modules():
            if hasattr(layer, "qweight"):
                layer.scales = layer.scales.float()
                unpacked[f"{key}.weight"] = layer.dequantize_weight().T.float()
        keep(f"gptq-{name}", out, unpacked)


def auto_awq():
    """Its rounding and its packed layer, without the search for scales, which only changes the floats."""
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, out = AutoModelForCausalLM.from_pretrained(original(torch.float16)), tempfile.mkdtemp()
    quantizer, unpacked = object.__new__(AwqQuantizer), {}
    quantizer.w_bit, quantizer.group_size, quantizer.zero_point = 4, 32, True
    for key, layer in [each for each in model.named_modules() if each[0].endswith("_proj")]:
        layer.weight.data, scales, zeros = quantizer.pseudo_quantize_tensor(layer.weight.data)
        packed = WQLinear_GEMM.from_linear(layer, 4, 32, False, scales.T.contiguous(), zeros.T.contiguous())
        model.set_submodule(key, packed)
        unpacked[f"{key}.weight"] = dequantize_gemm(
            packed.qweight, packed.qzeros, packed.scales.float(), 4, 32
        ).T
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
    model.config.quantization_config = settings
    model.save_pretrained(out)
    keep("awq", out, unpacked)


def auto_round():
    from auto_round import AutoRound
    from transformers import AutoRoundConfig

    for name, symmetric in {"symmetric": True, "asymmetric": False}.items():
        source, out = original(torch.float16), tempfile.mkdtemp()
        tool = AutoRound(str(source), bits=4, group_size=32, sym=symmetric, iters=0, disable_opt_rtn=True)
        tool.quantize_and_save(out, format="auto_round")
        saved = next(Path(out).rglob("config.json")).parent
        loaded = AutoModelForCausalLM.from_pretrained(
            saved, quantization_config=AutoRoundConfig(backend="torch")
        )
        unpacked = {}
        for key, layer in loaded.named_modules():
            if hasattr(layer, "qweight"):
                layer.scales = layer.scales.float()
                unpacked[f"{key}.weight"] = layer(torch.eye(96 if "down_proj" in key else 64)).T.float()
        keep(f"auto-round-{name}", saved, unpacked)


def modelopt():
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    for name, recipe in {
        "fp8": quantization.FP8_DEFAULT_CFG,
        "nvfp4": quantization.NVFP4_DEFAULT_CFG,
    }.items():
        model, out = AutoModelForCausalLM.from_pretrained(original(torch.bfloat16)), tempfile.mkdtemp()
        quantization.quantize(model, recipe, lambda model: model(CALIBRATION))
        export_hf_checkpoint(model, export_dir=out)
        stored, unpacked = load_file(Path(out, "model.safetensors")), {}
        for key in [key for key in stored if f"{key}_scale" in stored]:
            codes, scale = stored[key], stored[f"{key}_scale"]
            if name == "fp8":
                unpacked[key] = codes.float() * scale
                continue
            tensor = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
            unpacked[key] = tensor.dequantize(
                scale=scale, double_scale=stored[f"{key}_scale_2"], block_sizes={-1: 16}
            )
        keep(f"modelopt-{name}", out, unpacked)


if __name__ == "__main__":
    for tool in sys.argv[1:]:
        globals()[tool]()
