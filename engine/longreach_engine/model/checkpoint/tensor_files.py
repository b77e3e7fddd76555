"""Reading one file of tensors: safetensors, or torch's own format with no code run."""

import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from longreach_engine.errors import StartupError
from longreach_engine.kernels.quantized_weight import Matrix


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    shape: tuple[int, ...]
    read: Callable[[], Matrix]


def list_tensors(path: Path) -> list[StoredTensor]:
    """For a file that may be larger than memory."""
    if path.suffix != ".safetensors":
        stored = read_tensors(path)
        return [StoredTensor(name, path, tuple(each.shape), each.detach) for name, each in stored.items()]
    with _explain_errors(path), safe_open(path, "pt") as file:
        names = file.keys()
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
    return [StoredTensor(name, path, shapes[name], partial(_read_safetensor, path, name)) for name in names]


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


def _read_safetensor(path: Path, name: str) -> Tensor:
    """A mapped file stays resident in memory while it is open, so it is opened afresh for each tensor."""
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor
