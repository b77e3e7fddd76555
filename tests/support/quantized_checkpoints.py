"""Quantized checkpoints: the samples that each format's tool wrote, and any tiny model in a few formats."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from longreach_engine.kernels.quantized_weight import as_floats
from longreach_engine.model.checkpoint.source import open_checkpoint
from support.models import edit_config

SAMPLES = Path(__file__).parents[1] / "engine/model/quantized/samples"


def stored_tensors(folder):
    checkpoint = open_checkpoint(str(folder))
    return checkpoint.list_tensors(checkpoint.read_config(None))


def copy_sample(name, folder):
    return Path(shutil.copytree(SAMPLES / name, folder / name))


def edit_tensors(folder, edit):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")


def edit_quantization(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=settings | changes)


def write_unpacked(quantized, folder):
    """The same model in float32, as Longreach reads it."""
    folder.mkdir()
    config = json.loads((quantized / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {
        name: as_floats(each.read()).float().contiguous() for name, each in stored_tensors(quantized).items()
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


def pack_nibbles(values):
    """Eight to an int32, along the last axis."""
    pairs = (values[:, ::2] | values[:, 1::2] << 4).to(torch.uint8)
    return pairs.flatten().view(torch.int32).view(len(values), -1)


def write_gptq(model, folder, act_order=False, skip="\0"):
    """Rounds `model`'s projections in place, and writes them to `folder` in groups of 16, as GPTQ would."""
    shutil.copytree(model, folder)
    packed = {}

    def round_projections(tensors):
        for name, weight in tensors.items():
            if weight.ndim != 2 or "_proj" not in name or skip in name or len(weight) % 8:
                packed[name] = weight
                continue
            module, (outputs, inputs) = name.removesuffix(".weight"), weight.shape
            seeded = torch.Generator().manual_seed(inputs)
            groups = (torch.randperm(inputs, generator=seeded) if act_order else torch.arange(inputs)) // 16
            scales = (weight.std() / 3 * (1 + torch.rand(outputs, inputs // 16, generator=seeded))).half()
            zeros = torch.randint(5, 11, scales.shape, generator=seeded)
            codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 15).long()
            tensors[name] = (codes - zeros[:, groups]) * scales[:, groups].float()
            packed[f"{module}.qweight"], packed[f"{module}.scales"] = pack_nibbles(codes).T, scales.T
            packed[f"{module}.qzeros"], packed[f"{module}.g_idx"] = pack_nibbles(zeros.T - 1), groups.int()

    edit_tensors(model, round_projections)
    save_file({name: each.contiguous() for name, each in packed.items()}, folder / "model.safetensors")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 16, "sym": False, "desc_act": act_order}
    edit_config(folder, quantization_config=settings)
    return folder
