"""The checkpoint that a model's name stands for: a GGUF file, or a folder in transformers' layout."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from longreach_engine.memory_path import AnyPath
from longreach_engine.model.checkpoint.config import read_model_config
from longreach_engine.model.checkpoint.download import download_config_files, download_weights
from longreach_engine.model.checkpoint.gguf.download import download_gguf, is_gguf
from longreach_engine.model.checkpoint.gguf.file import GGUFFile, read_gguf
from longreach_engine.model.checkpoint.gguf.folder import as_folder
from longreach_engine.model.checkpoint.gguf.tensors import list_gguf_tensors, loaded_size
from longreach_engine.model.checkpoint.tensor_files import StoredTensor
from longreach_engine.model.checkpoint.weights import list_checkpoint_tensors
from longreach_engine.model.config import ModelConfig, QuantizationScheme


@dataclass(frozen=True)
class Checkpoint:
    folder: AnyPath  # its config, tokenizer and template
    list_tensors: Callable[[ModelConfig], dict[str, StoredTensor]]  # may start a long download
    scheme: QuantizationScheme | None = None  # if its config does not say

    def read_config(self, rope_base: float | None) -> ModelConfig:
        model = read_model_config(self.folder, rope_base)
        return replace(model, quantization=self.scheme or model.quantization)


def _gguf_scheme(file: GGUFFile) -> QuantizationScheme:
    tensors = file.tensors.values()
    size, params = sum(map(loaded_size, tensors)), sum(math.prod(each.shape) for each in tensors)
    return QuantizationScheme("gguf", frozenset([8 * size / max(params, 1)]))


def open_checkpoint(model: str) -> Checkpoint:
    if is_gguf(model):
        file = read_gguf(download_gguf(model))
        return Checkpoint(as_folder(file), partial(list_gguf_tensors, file), _gguf_scheme(file))
    folder = download_config_files(model)
    return Checkpoint(
        folder, lambda base: list_checkpoint_tensors(download_weights(model, folder), base.quantization)
    )
