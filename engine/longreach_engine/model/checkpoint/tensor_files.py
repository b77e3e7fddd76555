"""Reading one file of tensors: safetensors, or torch's own format with no code run."""

import json
import math
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from longreach_engine.errors import StartupError
from longreach_engine.kernels.quantized_weight import Matrix

_DTYPES = {  # by safetensors' names
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    shape: tuple[int, ...]
    read: Callable[[], Matrix]
    _: KW_ONLY
    quantized_bytes: int = 0  # its size in the file, if `read` gives a quantized matrix
    optional: bool = False  # whether the model may leave it unread


@dataclass(frozen=True)
class FileTensor(StoredTensor):
    """One tensor, just as its file has it."""

    read: Callable[[], Tensor]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def part(self, index: tuple[int | slice, ...], shape: tuple[int, ...]) -> "FileTensor":
        return replace(self, shape=shape, read=lambda: self.read()[index])


def list_tensors(path: Path) -> list[FileTensor]:
    """For a file that may be larger than memory."""
    if path.suffix != ".safetensors":
        stored = read_tensors(path).items()
        return [FileTensor(name, path, tuple(each.shape), each.detach, each.dtype) for name, each in stored]
    # `safe_open` checks the header against the file. It is too slow to call again for each of 50,000 tensors.
    with _explain_errors(path), safe_open(path, "pt"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise StartupError(
                f"The tensor {name} in {path} has the type {entry['dtype']}, which is not supported."
            )
        dtype, shape, (start, stop) = _DTYPES[entry["dtype"]], tuple(entry["shape"]), entry["data_offsets"]
        read = partial(_map_tensor, path, data_start + start, stop - start, dtype, shape)
        tensors.append(FileTensor(name, path, shape, read, dtype))
    return tensors


def read_tensors(path: Path) -> dict[str, Tensor]:
    with _explain_errors(path):
        if path.suffix == ".safetensors":
            return load_file(path)
        if not zipfile.is_zipfile(path):
            raise StartupError(
                f"Cannot read tensors from {path}: it is damaged, or in the format from before torch 1.6, "
                "which torch cannot read safely. Download or copy it again, or save it as safetensors."
            )
        stored = torch.load(path, "cpu", weights_only=True, mmap=True)
        return {name: each.detach() for name, each in stored.items() if isinstance(each, Tensor)}


@contextmanager
def _explain_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except pickle.UnpicklingError:  # torch's own message advises running the file's code
        raise StartupError(
            f"Cannot read tensors from {path}: it is damaged, or holds objects other than tensors. "
            "Download or copy it again, or save it as safetensors."
        ) from None
    except Exception as error:  # unpickling can raise anything
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise StartupError(f"Cannot read tensors from {path} ({cause}). Download or copy it again.") from None


def _map_tensor(path: Path, offset: int, size: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """What has been read of a mapping stays resident while it is open, so each tensor has its own."""
    if not size:
        return torch.empty(shape, dtype=dtype)
    with _explain_errors(path):
        data = torch.from_numpy(np.memmap(path, np.uint8, "c", offset, size))
    return (data.clone() if offset % dtype.itemsize else data).view(dtype).view(shape)
