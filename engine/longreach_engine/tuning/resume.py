"""`resume.pt`: the training checkpoint from which an interrupted run resumes."""

import os
from array import array
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash

from longreach_engine.errors import StartupError
from longreach_engine.tuning.recipe import Recipe

_FILE_NAME = "resume.pt"
_PARTIAL_FILE_NAME = "resume.pt.part"
_FORMAT = 1


class TrainingState(NamedTuple):
    """The fields' names are keys of the stored format."""

    step: int
    trained: dict[str, torch.Tensor]  # the trainable parameters
    optimizer: dict[str, Any]


class ResumeFile:
    def __init__(self, folder: Path, recipe: Recipe, tokens: "array[int]") -> None:
        self._folder, self._path = folder, folder / _FILE_NAME
        self._origin = asdict(recipe) | {"data": xxhash.xxh3_128_hexdigest(tokens.tobytes())}

    def load(self) -> TrainingState | None:
        """The saved state, if there is one. A state from another recipe or other data is an error."""
        if not self._path.exists():
            return None
        try:
            saved = torch.load(self._path, "cpu", weights_only=True)
            saved_origin = saved["origin"] | {"format": saved["format"]}
        except Exception:  # unpickling can raise anything
            raise StartupError(f"{self._path} is damaged. Delete it to start again.") from None
        for name, value in ({"format": _FORMAT} | self._origin).items():
            if saved_origin.get(name) != value:
                raise StartupError(
                    f"{self._folder} holds an unfinished run whose {name.replace('_', ' ')} is "
                    f"{saved_origin.get(name)}, not {value}. Repeat its command, or choose another --out."
                )
        return TrainingState(*(saved[name] for name in TrainingState._fields))

    def save(self, state: TrainingState) -> None:
        """Replace the file atomically."""
        partial = self._folder / _PARTIAL_FILE_NAME
        with partial.open("wb") as file:
            torch.save({"format": _FORMAT, "origin": self._origin, **state._asdict()}, file)
        _fsync(partial)
        partial.replace(self._path)

    def mark_finished(self) -> None:
        """Delete the file, but only when the adapter beside it is safely on the disk."""
        for path in filter(Path.is_file, self._folder.iterdir()):
            _fsync(path)
        self._path.unlink()


def is_empty_or_resumable(folder: Path) -> bool:
    return (folder / _FILE_NAME).exists() or all(path.name == _PARTIAL_FILE_NAME for path in folder.iterdir())


def _fsync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
