"""Reading tensors from safetensors files, one at a time."""

import json
import re
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from longreach_engine.errors import StartupError

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# A Gemma 3 checkpoint that also sees keeps its text model under a prefix, beside parts that are not served.
_TEXT_PREFIX = re.compile(r"(?:^|(?<=^model\.))language_model\.")
_UNSERVED = re.compile(r"^(model\.)?(vision_tower|multi_modal_projector)\.|rotary_emb\.inv_freq$")


def served_name(stored: str) -> str:
    return _TEXT_PREFIX.sub("", stored)


class FileWeights:
    def __init__(self, paths: list[Path], hashed: bool = False) -> None:
        """Hashing takes time, and only a cache that outlives the process needs it."""
        self._digests: dict[str, str] | None = {} if hashed else None
        self._unread: dict[str, tuple[Path, str]] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    self._unread.update({served_name(name): (path, name) for name in file.keys()})  # noqa: SIM118
            except (SafetensorError, OSError) as error:
                raise StartupError(f"Cannot read {path} ({error}). Download or copy it again.") from None

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._unread:
            raise StartupError(f"The checkpoint lacks the tensor {name}, which its config calls for.")
        # Mapped pages count as resident while a file is open, so it is opened for each tensor.
        path, stored = self._unread.pop(name)
        with safe_open(path, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(stored)
        if tensor.shape != shape or tensor.dtype not in _FLOATS:
            found = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
            raise StartupError(f"The tensor {name} is {found}; its config calls for floats of shape {shape}.")
        if self._digests is not None:
            self._digests[name] = (
                f"{tensor.dtype} {xxhash.xxh3_128_hexdigest(tensor.view(torch.uint8).numpy().data)}"
            )
        return tensor

    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(json.dumps(self._digests, sort_keys=True).encode())

    def check_all_taken(self) -> None:
        """A tensor that nothing reads means a model other than the one that would be served."""
        if unused := [name for name in self._unread if not _UNSERVED.search(name)]:
            raise StartupError(
                f"The checkpoint has the tensor {min(unused)}, which its config does not explain."
            )
