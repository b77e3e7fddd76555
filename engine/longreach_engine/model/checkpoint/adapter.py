"""Reading a PEFT LoRA adapter's folder, and refusing options that are not implemented."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from longreach_engine.config import EngineConfig
from longreach_engine.errors import StartupError
from longreach_engine.model.checkpoint.added_tokens import Vocabulary, read_vocabulary
from longreach_engine.model.checkpoint.config import read_eos_tokens
from longreach_engine.model.checkpoint.download import ADAPTER_WEIGHTS, LONGLORA_WEIGHTS, download_adapter
from longreach_engine.model.checkpoint.integrity import check_tensor
from longreach_engine.model.checkpoint.tensor_files import read_tensors
from longreach_engine.model.checkpoint.weights import text_model_name
from longreach_engine.model.config import ModelConfig
from longreach_engine.model.weights import EMBEDDING, HEAD
from longreach_engine.positions.extension import RECORD, ContextExtension
from longreach_engine.system.jsonfile import read_json

_PEFT_PREFIX = "base_model.model."
_PEFT_WRAPPERS = re.compile(r"(?<=\.)(base_layer|token_adapter|modules_to_save(\.default)?)\.")
# Options that are applied, or that only describe how the adapter was trained.
_KNOWN_OPTIONS = {
    *("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "modules_to_save"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "trainable_token_indices"),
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
    folder: Path
    options: dict[str, Any]  # adapter_config.json
    tensors: dict[str, Tensor]
    vocabulary: Vocabulary
    extension: ContextExtension | None

    def adapt(self, model: ModelConfig) -> ModelConfig:
        """A tied embedding and LM head become two tensors if the adapter changes either."""
        tied = model.shape.tied and not (self.changes(EMBEDDING) or self.changes(HEAD))
        main, *others = model.rope_configs
        return replace(
            model,
            shape=replace(model.shape, tied=tied, vocab_size=self.vocabulary.size),
            rope_configs=[self.extension.apply(main) if self.extension else main, *others],
            eos_tokens=model.eos_tokens | read_eos_tokens(self.folder),
        )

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

    def changes(self, weight: str) -> bool:
        return any(name.startswith(weight.removesuffix("weight")) for name in self.tensors)


def read_adapter(config: EngineConfig, base: ModelConfig) -> Adapter:
    folder = download_adapter(config.adapter or "")
    options = read_json(folder / "adapter_config.json")
    for name, value in options.items():
        if value and name not in _KNOWN_OPTIONS and value not in _ALLOWED_VALUES.get(name, ()):
            raise StartupError(f"The adapter has {name} = {value!r}, which is not supported.")
    files = [folder / name for name in ADAPTER_WEIGHTS]
    tensors = _read_tensors(next(filter(Path.exists, files), files[0]))
    extension = (
        ContextExtension.from_record(read_json(folder / RECORD)) if (folder / RECORD).exists() else None
    )
    if (folder / LONGLORA_WEIGHTS).exists():
        tensors |= _read_tensors(folder / LONGLORA_WEIGHTS)
        for name in {EMBEDDING, HEAD} & set(tensors):
            if len(tensors[name]) == base.shape.vocab_size + 1:  # a padding token, which its tokenizer lacks
                tensors[name] = tensors[name][:-1]
        if not (extension or config.rope == "none" or (config.rope == "linear" and config.rope_factor)):
            raise StartupError(
                "A LongLoRA adapter does not record its factor. Add --rope linear --rope-factor F, "
                "where F is its context over the model's window, or --rope none."
            )
    vocabulary, tensors = read_vocabulary(options, tensors, base.shape)
    return Adapter(folder, options, tensors, vocabulary, extension)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    tensors = {}
    for stored_name, tensor in read_tensors(path).items():
        if ".original_module." not in stored_name:  # the frozen copy of one of `modules_to_save`
            name = text_model_name(_PEFT_WRAPPERS.sub("", stored_name.removeprefix(_PEFT_PREFIX)))
            check_tensor(name, tensor, path)
            tensors[name] = tensor
    return tensors
