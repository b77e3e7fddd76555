"""A PEFT LoRA adapter, merged into each weight as that weight is loaded."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors.torch import load_file
from torch import Tensor

from longreach_engine.config import EngineConfig
from longreach_engine.errors import StartupError
from longreach_engine.model.checkpoint.integrity import check_tensor
from longreach_engine.model.checkpoint.weights import text_model_name
from longreach_engine.model.config import ModelConfig
from longreach_engine.model.weights import Weights
from longreach_engine.positions.extension import RECORD, ContextExtension
from longreach_engine.system.jsonfile import read_json

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_LONGLORA_FILE = "trainable_params.bin"  # LongLoRA's releases keep their embeddings and norms here
_PEFT_AFFIXES = re.compile(r"^base_model\.model\.|(?<=\.)base_layer\.")
# Options that are applied below, or that only describe how the adapter was trained.
_KNOWN_OPTIONS = {
    *("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "modules_to_save"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config"),
}
# Any other option must be off, or have one of these values.
_ALLOWED_VALUES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # the other ways change the base model
}


@dataclass(frozen=True)
class Adapter:
    options: dict[str, Any]  # adapter_config.json
    tensors: dict[str, Tensor]
    extension: ContextExtension | None

    def adapt(self, model: ModelConfig) -> ModelConfig:
        """A tied embedding and LM head become two tensors if the adapter changes either."""
        tied = model.shape.tied and not (self._changes(_EMBEDDING) or self._changes(_HEAD))
        main, *others = model.rope_configs
        main = self.extension.apply(main) if self.extension else main
        return replace(model, shape=replace(model.shape, tied=tied), rope_configs=[main, *others])

    def module_option(self, module: str, option: str, overrides: str) -> float:
        """The value of `option`, unless a pattern in the option `overrides` matches the module."""
        try:
            patterns = (self.options.get(overrides) or {}).items()
            matches = [value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module)]
        except (AttributeError, re.error):
            raise StartupError(
                f"The adapter's {overrides} must map regular expressions to numbers."
            ) from None
        value = matches[0] if matches else self.options.get(option)
        if not (isinstance(value, int | float) and math.isfinite(value)):
            raise StartupError(f"The adapter's {option} is {value!r}; it must be a number.")
        return value

    def _changes(self, weight: str) -> bool:
        return any(name.startswith(weight.removesuffix("weight")) for name in self.tensors)


def read_adapter(config: EngineConfig, vocab_size: int) -> Adapter:
    folder = Path(config.adapter or "").expanduser()
    if not (folder / "adapter_config.json").is_file():
        raise StartupError(f"--adapter is {folder}, which is not a folder with an adapter_config.json.")
    options = read_json(folder / "adapter_config.json")
    for name, value in options.items():
        if value and name not in _KNOWN_OPTIONS and value not in _ALLOWED_VALUES.get(name, ()):
            raise StartupError(f"The adapter has {name} = {value!r}, which is not supported.")
    files = [folder / "adapter_model.safetensors", folder / "adapter_model.bin"]
    tensors = _read_tensors(next(filter(Path.exists, files), files[0]))
    extension = (
        ContextExtension.from_record(read_json(folder / RECORD)) if (folder / RECORD).exists() else None
    )
    if (folder / _LONGLORA_FILE).exists():
        tensors |= _read_tensors(folder / _LONGLORA_FILE)
        for name in {_EMBEDDING, _HEAD} & set(tensors):
            if len(tensors[name]) == vocab_size + 1:  # a padding token, which the tokenizer does not have
                tensors[name] = tensors[name][:-1]
        if not (extension or config.rope == "none" or (config.rope == "linear" and config.rope_factor)):
            raise StartupError(
                "A LongLoRA adapter does not record its factor. Add --rope linear --rope-factor F, "
                "where F is its context over the model's window, or --rope none."
            )
    return Adapter(options, tensors, extension)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        stored = (
            load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        )
        tensors = {
            text_model_name(_PEFT_AFFIXES.sub("", name)): each.detach() for name, each in stored.items()
        }
    except Exception as error:  # unpickling can raise anything
        cause = str(error).partition("\n")[0][:200]
        raise StartupError(f"Cannot read tensors from {path}: {cause}") from None
    for name, tensor in tensors.items():
        check_tensor(name, tensor, path)
    return tensors


class AdaptedWeights:
    """A base model's `Weights`, with the adapter merged in.

    The digest hashes the adapter's tensors in the order that the model's parts take them. It names entries
    in the disk cache, so a part that changed that order would lose users' entries. A test pins it.
    """

    def __init__(self, base: Weights, adapter: Adapter, base_is_tied: bool) -> None:
        self._base, self._adapter, self._unused = base, adapter, dict(adapter.tensors)
        self._head_is_embedding = base_is_tied and _HEAD not in base
        self._base_embedding: Tensor | None = None
        self._digest = xxhash.xxh3_128(
            (adapter.extension.cache_key if adapter.extension else "None").encode()
        )

    def __contains__(self, name: str) -> bool:
        return name in self._base

    def take(self, name: str, *shape: int) -> Tensor:
        weight = self._take_from_base(name, *shape)
        if name in self._unused:  # the adapter replaces it whole
            weight = self._take_from_adapter(name, *shape)
        module = name.removesuffix(".weight")
        if f"{module}.lora_A.weight" in self._unused:
            return self._merge(module, weight, "lora_A.weight", "lora_B.weight")
        if f"{module}.lora_embedding_A" in self._unused:
            return self._merge(module, weight.T, "lora_embedding_A", "lora_embedding_B").T.contiguous()
        return weight

    def check_all_taken(self) -> None:
        self._base.check_all_taken()
        if self._unused:
            raise StartupError(
                f"The adapter has the tensor {min(self._unused)}, which this model cannot use."
            )

    def digest(self) -> str:
        return f"{self._base.digest()} {self._digest.hexdigest()}"

    def _merge(self, module: str, weight: Tensor, a_name: str, b_name: str) -> Tensor:
        options = self._adapter.options
        outputs, inputs = weight.shape
        rank = int(self._adapter.module_option(module, "r", "rank_pattern"))
        lora_b = self._take_from_adapter(f"{module}.{b_name}", outputs, rank)
        lora_a = self._take_from_adapter(f"{module}.{a_name}", rank, inputs)
        alpha = self._adapter.module_option(module, "lora_alpha", "alpha_pattern")
        scale = alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)
        self._digest.update(repr(scale).encode())
        merged = weight.float().add(lora_b @ lora_a, alpha=scale)
        if options.get("use_dora"):
            magnitudes = self._take_from_adapter(f"{module}.lora_magnitude_vector", outputs)
            merged *= (magnitudes / merged.norm(dim=1))[:, None]
        return merged

    def _take_from_base(self, name: str, *shape: int) -> Tensor:
        if name == _HEAD and self._head_is_embedding:
            assert self._base_embedding is not None, "the embedding is read before the head"
            return self._base_embedding
        weight = self._base.take(name, *shape)
        if name == _EMBEDDING:
            self._base_embedding = weight
        return weight

    def _take_from_adapter(self, name: str, *shape: int) -> Tensor:
        tensor = self._unused.pop(name, None)
        if tensor is None or tensor.shape != shape:
            found = "is missing" if tensor is None else f"has the shape {tuple(tensor.shape)}"
            raise StartupError(
                f"The adapter's {name} {found}; this model needs {shape}. "
                "Serve it with the model that it was trained on."
            )
        tensor = tensor.float().contiguous()
        self._digest.update(name.encode())
        self._digest.update(tensor.numpy().data)
        return tensor
