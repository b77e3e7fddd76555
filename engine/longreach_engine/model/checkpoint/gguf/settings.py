"""The hyperparameters in a GGUF file's metadata, and those that only its tensors show."""

from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from longreach_engine.errors import StartupError
from longreach_engine.model.checkpoint.gguf.file import GGUFFile

_REQUIRED = object()


class Settings:
    """Keys are given without the architecture's prefix. It notes which of them were read."""

    def __init__(self, file: GGUFFile) -> None:
        self.file, self._prefix = file, f"{file.metadata[gguf.Keys.General.ARCHITECTURE]}."
        self.unread = {key for key in file.metadata if key.startswith(self._prefix)}
        # Layers that predict further tokens come last. They give no logits.
        self.layers: int = self["block_count"] - self.get("nextn_predict_layers", 0)
        if not 0 < self.layers <= len(file.tensors):
            raise ValueError(f"it has {len(file.tensors)} tensors for {self.layers} layers")

    def __getitem__(self, key: str) -> Any:
        return self.get(key, _REQUIRED)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(self._prefix + key)
        value = self.file.metadata.get(self._prefix + key, default)
        if value is _REQUIRED:
            raise ValueError(f"it lacks {self._prefix}{key}")
        return value

    def is_unread(self, key: str) -> bool:
        return self._prefix + key in self.unread

    def present(self, **keys: str) -> dict[str, Any]:
        """The values that the file has for these keys, under the names of the arguments."""
        return {name: value for name, key in keys.items() if (value := self.get(key)) is not None}

    def by_layer(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        """A key can have one value, or one for each layer."""
        value = self.get(key, default)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def has(self, tensor: str) -> bool:
        return tensor in self.file.tensors

    def floats(self, tensor: str) -> NDArray[np.float64]:
        info = self.file.tensors[tensor]
        return np.array(gguf.dequantize(info.read(), info.type), np.float64).ravel()

    def unsupported(self, key: str) -> StartupError:
        setting = f"{self._prefix}{key} = {self.get(key)!r}"
        return StartupError(f"{self.file.path} has {setting}, which is not supported.")
