"""The ways in which checkpoints are saved, each against transformers reading the same folder."""

import json
import os
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from transformers import AutoModel, AutoModelForCausalLM

from longreach_engine import StartupError
from support.driving import Driver
from support.models import (
    FAMILIES,
    UNEVEN_FAMILIES,
    assert_matches_transformers,
    edit_config,
    token_ids,
    write_model,
)

SINGLE, PICKLED = "model.safetensors", "pytorch_model.bin"


def take_state(folder):
    tensors = AutoModelForCausalLM.from_pretrained(folder).state_dict(keep_vars=True)
    (folder / SINGLE).unlink()
    return tensors


def pickled(folder):
    torch.save(take_state(folder), folder / PICKLED)


def pickled_in_shards(folder):
    tensors = take_state(folder)
    files = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / f"{PICKLED}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def pickled_transposed_in_memory(folder):
    tensors = {
        name: each.mT.contiguous().mT if each.ndim > 1 else each for name, each in take_state(folder).items()
    }
    torch.save(tensors, folder / PICKLED)


def beside_a_stale_pickle(folder):
    (folder / PICKLED).write_text("stale")


def base_model_alone(folder):
    AutoModel.from_pretrained(folder).save_pretrained(folder)


def one_name_for_each_shared_tensor(folder):
    save_model(AutoModelForCausalLM.from_pretrained(folder), folder / "next", {"format": "pt"})
    (folder / "next").replace(folder / SINGLE)


def with_tensors(folder, more):
    save_file(load_file(folder / SINGLE) | more, folder / "next", {"format": "pt"})
    (folder / "next").replace(folder / SINGLE)


def with_a_head_that_differs(folder):
    with_tensors(folder, {"lm_head.weight": 0.1 * torch.randn(400, 64)})


def with_leftovers(folder):
    buffers = ("layers.0.self_attn.rotary_emb.inv_freq", "layers.1.self_attn.rotary_emb.cos_cached")
    names = (*(f"model.{name}" for name in buffers), "model.rotary_emb.inv_freq", "v_head.summary.weight")
    with_tensors(folder, {name: torch.ones(4) for name in names})


def in_float16(folder):
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16).save_pretrained(folder)


def as_held_in_memory(folder):
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(folder, save_original_format=False)


def under_fsdp(folder):
    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    edit_config(folder, architectures=[f"FSDP{name}"])


def as_symlinks(folder):
    for index, path in enumerate(list(folder.iterdir())):
        path.symlink_to(path.rename(folder / f"blob{index}").name)


def without_defaults(folder):
    kept = {"model_type", "hidden_size", "intermediate_size", "vocab_size", "head_dim", "pad_token_id"}
    kept |= {"attention_bias", "max_position_embeddings", "moe_intermediate_size", "mlp_only_layers"}
    kept |= {"tie_word_embeddings", "partial_rotary_factor"}
    saved = json.loads((folder / "config.json").read_text())
    if saved["model_type"] in UNEVEN_FAMILIES:  # the shapes of their tensors depend on these
        kept |= {*FAMILIES[saved["model_type"]], "layers_block_type", "per_layer_config"}
        kept.add("vocab_size_per_layer_input")
    saved = {name: value for name, value in saved.items() if name in kept or name.startswith("num_")}
    (folder / "config.json").write_text(json.dumps(saved))


# These change the names of tensors or settings, or their strides.
WAYS_BY_FAMILY = [
    *(base_model_alone, one_name_for_each_shared_tensor, with_a_head_that_differs, as_held_in_memory),
    *(pickled_transposed_in_memory, under_fsdp, without_defaults),
]
OTHER_WAYS = [
    *(pickled, pickled_in_shards, beside_a_stale_pickle),
    *(with_leftovers, in_float16, as_symlinks),
]
CASES = [
    *product(FAMILIES, WAYS_BY_FAMILY),
    *product(["llama", "qwen3_moe", "phi3", "gemma3_text"], OTHER_WAYS),
]
CASES.remove(("nemotron_h", base_model_alone))  # it never ties its head


@pytest.mark.slow
@pytest.mark.parametrize(("family", "save"), CASES)
def test_a_folder_that_transformers_loads_gives_the_same_logits(tmp_path, family, save):
    save(write_model(tmp_path, family=family, tie_word_embeddings=True))
    outputs = Driver.load(tmp_path, cache_dir=str(tmp_path / "kv")).run(token_ids(80), 2)
    assert_matches_transformers(tmp_path, token_ids(80), outputs)


def test_a_base_model_with_no_head_to_tie_is_refused(tmp_path):
    base_model_alone(write_model(tmp_path))
    with pytest.raises(StartupError, match=r"lacks the tensor lm_head\.weight"):
        Driver.load(tmp_path)


def test_a_pickle_that_is_not_an_archive_is_refused_with_a_remedy(tmp_path):
    torch.save(take_state(write_model(tmp_path)), tmp_path / PICKLED, _use_new_zipfile_serialization=False)
    with pytest.raises(StartupError, match=r"before torch 1\.6.*save it as safetensors"):
        Driver.load(tmp_path)


def test_a_pickle_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(take_state(write_model(tmp_path)) | {"extra": MakesFolder()}, tmp_path / PICKLED)
    with pytest.raises(StartupError, match="objects other than tensors"):
        Driver.load(tmp_path)
    assert not (tmp_path / "ran").exists()
