"""A PEFT LoRA adapter, merged into each weight as that is read."""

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
from longreach_engine.model.checkpoint.weights import served_name
from longreach_engine.model.config import ModelConfig
from longreach_engine.model.weights import Weights
from longreach_engine.positions.extension import RECORD, ContextExtension
from longreach_engine.system.jsonfile import read_json

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_LONGLORA = "trainable_params.bin"  # its releases keep their embeddings and norms here
_PEFT_AFFIXES = re.compile(r"^base_model\.model\.|(?<=\.)base_layer\.")
# Options that are applied below, or that only say how the tensors came to be.
_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "modules_to_save"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config"),
}
# Any other option must be off, or have one of these values. Other ways to initialize change the base model.
_ALLOWED = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


@dataclass(frozen=True)
class Adapter:
    options: dict[str, Any]
    tensors: dict[str, Tensor]
    extension: ContextExtension | None

    def changes(self, weight: str) -> bool:
        return any(name.startswith(weight.removesuffix("weight")) for name in self.tensors)

    def adapt(self, model: ModelConfig) -> ModelConfig:
        """An embedding that is also the head becomes two tensors when the adapter changes either."""
        tied = model.shape.tied and not (self.changes(_EMBEDDING) or self.changes(_HEAD))
        main, *others = model.rope_configs
        main = self.extension.apply(main) if self.extension else main
        return replace(model, shape=replace(model.shape, tied=tied), rope_configs=[main, *others])

    def setting(self, option: str, patterns: str, module: str) -> float:
        try:
            given = (self.options.get(patterns) or {}).items()
            own = [value for key, value in given if re.fullmatch(rf"(.*\.)?({key})", module)]
        except (AttributeError, re.error):
            raise StartupError(f"The adapter's {patterns} must map regular expressions to numbers.") from None
        value = own[0] if own else self.options.get(option)
        if not (isinstance(value, int | float) and math.isfinite(value)):
            raise StartupError(f"The adapter's {option} is {value!r}; it must be a number.")
        return value


def read_adapter(config: EngineConfig, vocabulary: int) -> Adapter:
    folder = Path(config.adapter or "").expanduser()
    if not (folder / "adapter_config.json").is_file():
        raise StartupError(f"--adapter is {folder}, which is not a folder with an adapter_config.json.")
    options = read_json(folder / "adapter_config.json")
    for name, value in options.items():
        if value and name not in _UNDERSTOOD and value not in _ALLOWED.get(name, ()):
            raise StartupError(f"The adapter has {name} = {value!r}, which is not supported.")
    files = [folder / "adapter_model.safetensors", folder / "adapter_model.bin"]
    tensors = _read_tensors(next(filter(Path.exists, files), files[0]))
    extension = ContextExtension.recorded(read_json(folder / RECORD)) if (folder / RECORD).exists() else None
    if (folder / _LONGLORA).exists():
        tensors |= _read_tensors(folder / _LONGLORA)
        for name in {_EMBEDDING, _HEAD} & set(tensors):
            if len(tensors[name]) == vocabulary + 1:  # a padding token, which the tokenizer does not have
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
        return {served_name(_PEFT_AFFIXES.sub("", name)): each.detach() for name, each in stored.items()}
    except Exception as error:  # unpickling can raise anything
        raise StartupError(
            f"Cannot read tensors from {path}: {str(error).partition(chr(10))[0][:200]}"
        ) from None


class AdaptedWeights:
    def __init__(self, base: Weights, adapter: Adapter, tied: bool) -> None:
        """`tied` describes the base model."""
        self._base, self._adapter, self._unused = base, adapter, dict(adapter.tensors)
        self._head_is_embedding = tied and _HEAD not in base
        self._embedding: Tensor | None = None
        self._digest = xxhash.xxh3_128(
            repr(adapter.extension).replace("ContextExtension", "Stretch").encode()
        )

    def __contains__(self, name: str) -> bool:
        return name in self._base

    def take(self, name: str, *shape: int) -> Tensor:
        weight = (
            self._embedding if name == _HEAD and self._head_is_embedding else self._base.take(name, *shape)
        )
        assert weight is not None, "the embedding is read before the head"
        if name == _EMBEDDING:
            self._embedding = weight
        if name in self._unused:
            weight = self._own(name, *shape)
        module = name.removesuffix(".weight")
        if f"{module}.lora_A.weight" in self._unused:
            return self._merged(module, weight, "lora_A.weight", "lora_B.weight")
        if f"{module}.lora_embedding_A" in self._unused:
            return self._merged(module, weight.T, "lora_embedding_A", "lora_embedding_B").T.contiguous()
        return weight

    def check_all_taken(self) -> None:
        self._base.check_all_taken()
        if self._unused:
            raise StartupError(
                f"The adapter has the tensor {min(self._unused)}, which this model cannot use."
            )

    def digest(self) -> str:
        return f"{self._base.digest()} {self._digest.hexdigest()}"

    def _merged(self, module: str, weight: Tensor, down: str, up: str) -> Tensor:
        options, (outputs, inputs) = self._adapter.options, weight.shape
        rank = int(self._adapter.setting("r", "rank_pattern", module))
        change = self._own(f"{module}.{up}", outputs, rank) @ self._own(f"{module}.{down}", rank, inputs)
        alpha = self._adapter.setting("lora_alpha", "alpha_pattern", module)
        scale = alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)
        self._digest.update(repr(scale).encode())
        merged = weight.float().add(change, alpha=scale)
        if options.get("use_dora"):
            merged *= (self._own(f"{module}.lora_magnitude_vector", outputs) / merged.norm(dim=1))[:, None]
        return merged

    def _own(self, name: str, *shape: int) -> Tensor:
        tensor = self._unused.pop(name, None)
        if tensor is None or tensor.shape != shape:
            found = "is missing" if tensor is None else f"has the shape {tuple(tensor.shape)}"
            raise StartupError(f"The adapter's {name} {found}; this model needs {shape}. Is it for another?")
        tensor = tensor.float().contiguous()
        self._digest.update(name.encode())
        self._digest.update(tensor.numpy().data)
        return tensor
