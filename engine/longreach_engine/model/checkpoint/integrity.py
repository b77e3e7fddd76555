"""Refusing damaged tensors. safetensors has no checksum, so their values are the only evidence."""

import math
import re
from pathlib import Path

import torch
from torch import Tensor

from longreach_engine.errors import StartupError

# An interrupted copy into a preallocated file leaves zeros at its end. Zeros elsewhere may be meant: they
# come from pruning, padding and untrained blocks, and transformers loads them.
_SUSPECT_FRACTION = 1 / 3
_BLOCK_BYTES = 1 << 20
_STARTS_AS_ZEROS = re.compile(r"\.(lora_B\.weight|lora_embedding_A)$")  # one may be half of an adapter's file


def check_tensor(name: str, tensor: Tensor, path: Path) -> None:
    if not tensor.numel():
        return
    for extreme in _extremes(tensor):
        if not math.isfinite(extreme):
            raise StartupError(
                f"The tensor {name} in {path} holds {extreme}, and weights must be finite. "
                "Download or copy the file again, or use another checkpoint if it was saved that way."
            )
    if _ends_in_zeros(tensor) and not _STARTS_AS_ZEROS.search(name) and _file_ends_in_zeros(path):
        raise StartupError(
            f"The tensor {name} in {path} ends in zeros, and so does a third or more of that file. "
            "Download or copy the file again."
        )


def _extremes(tensor: Tensor) -> list[float]:
    """One pass with no copy, and a NaN propagates."""
    if not tensor.is_floating_point():
        return []
    if tensor.itemsize == 1:  # torch has no reductions over float8, whose special values have the top codes
        top_codes = [tensor.view(dtype).max().view(tensor.dtype) for dtype in (torch.uint8, torch.int8)]
        return [float(code.float()) for code in top_codes]
    return [float(extreme) for extreme in torch.aminmax(tensor)]


def _ends_in_zeros(tensor: Tensor) -> bool:
    """Vectors never count: biases and Gemma's norm weights can be zero."""
    if tensor.itemsize == 1:
        tensor = tensor.view(torch.uint8)
    if tensor.ndim != 2 or tensor[-1].any():
        return False
    return not tensor[-math.ceil(len(tensor) * _SUSPECT_FRACTION) :].any()


def _file_ends_in_zeros(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(int(path.stat().st_size * (1 - _SUSPECT_FRACTION)))
        while block := file.read(_BLOCK_BYTES):
            if block.count(0) < len(block):
                return False
    return True
