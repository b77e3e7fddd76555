"""Reading tensors from safetensors files, one at a time."""

import json
import re
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from longreach_engine.errors import StartupError
from longreach_engine.model.checkpoint.integrity import check_tensor

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# A multimodal checkpoint keeps its text model under a prefix, beside a vision tower that is not served.
_TEXT_PREFIX = re.compile(r"(?:^|(?<=^model\.))language_model\.")
_IGNORED = re.compile(r"^(model\.)?(vision_tower|multi_modal_projector)\.|rotary_emb\.inv_freq$")


def text_model_name(stored_name: str) -> str:
    """The name that a tensor would have in a text-only checkpoint."""
    return _TEXT_PREFIX.sub("", stored_name)


class FileWeights:
    def __init__(self, paths: list[Path], hashed: bool = False) -> None:
        """Hashing takes time, so `digest` covers the tensors only if `hashed` is set."""
        self._digests: dict[str, str] | None = {} if hashed else None
        self._unread: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name there
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    stored_names = file.keys()
            except (SafetensorError, OSError) as error:
                raise StartupError(f"Cannot read {path} ({error}). Download or copy it again.") from None
            self._unread.update({text_model_name(name): (path, name) for name in stored_names})

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._unread:
            raise StartupError(f"The checkpoint lacks the tensor {name}, which its config calls for.")
        # A mapped file stays resident in memory while it is open, so it is opened afresh for each tensor.
        path, stored_name = self._unread.pop(name)
        with safe_open(path, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(stored_name)
        if tensor.shape != shape or tensor.dtype not in _FLOATS:
            found = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
            raise StartupError(f"The tensor {name} is {found}; its config calls for floats of shape {shape}.")
        check_tensor(stored_name, tensor, path)
        if self._digests is not None:
            content = tensor.view(torch.uint8).numpy().data
            self._digests[name] = f"{tensor.dtype} {xxhash.xxh3_128_hexdigest(content)}"
        return tensor

    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(json.dumps(self._digests, sort_keys=True).encode())

    def check_all_taken(self) -> None:
        if unused := [name for name in self._unread if not _IGNORED.search(name)]:
            raise StartupError(
                f"The checkpoint has the tensor {min(unused)}, which its config does not explain."
            )
