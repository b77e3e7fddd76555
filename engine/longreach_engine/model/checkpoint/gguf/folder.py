"""A GGUF file's metadata, as the small files of a transformers checkpoint."""

import json

from longreach_engine.memory_path import MemoryPath
from longreach_engine.model.checkpoint.gguf.architectures import config_json
from longreach_engine.model.checkpoint.gguf.file import GGUFFile, explain_errors
from longreach_engine.model.checkpoint.gguf.tokenizer import (
    generation_config,
    tokenizer_config,
    tokenizer_json,
)

_FILES = {
    "config.json": config_json,
    "tokenizer.json": tokenizer_json,
    "tokenizer_config.json": tokenizer_config,
    "generation_config.json": generation_config,
}


def as_folder(file: GGUFFile) -> MemoryPath:
    with explain_errors(file.path):
        files = {name: json.dumps(build(file), ensure_ascii=False).encode() for name, build in _FILES.items()}
    return MemoryPath(file.path, files)
