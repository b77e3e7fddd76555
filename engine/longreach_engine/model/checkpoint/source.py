"""The checkpoint that a model's name stands for: a GGUF file, or a folder in transformers' layout."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from longreach_engine.memory_path import AnyPath
from longreach_engine.model.checkpoint.download import download_config_files, download_weights
from longreach_engine.model.checkpoint.gguf.download import find_gguf
from longreach_engine.model.checkpoint.gguf.file import read_gguf
from longreach_engine.model.checkpoint.gguf.folder import as_folder
from longreach_engine.model.checkpoint.gguf.tensors import list_gguf_tensors
from longreach_engine.model.checkpoint.tensor_files import StoredTensor
from longreach_engine.model.checkpoint.weights import list_checkpoint_tensors
from longreach_engine.model.config import ModelConfig


@dataclass(frozen=True)
class Checkpoint:
    folder: AnyPath  # its config, tokenizer and template
    list_tensors: Callable[[ModelConfig], dict[str, StoredTensor]]  # may start a long download


def open_checkpoint(model: str) -> Checkpoint:
    if path := find_gguf(model):
        file = read_gguf(path)
        return Checkpoint(as_folder(file), partial(list_gguf_tensors, file))
    folder = download_config_files(model)
    return Checkpoint(folder, lambda _: list_checkpoint_tensors(download_weights(model, folder)))
