"""A checkpoint's small files, held in memory. GGUF has their contents in its metadata."""

import errno
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path


@dataclass(frozen=True)
class MemoryPath:
    """A folder or one of its files, which is read as a `Path` is. Messages name it by its origin."""

    origin: Path
    files: Mapping[str, bytes] = field(repr=False, compare=False)
    name: str = ""

    def __str__(self) -> str:
        return str(self.origin)

    def __truediv__(self, name: str) -> "MemoryPath":
        return replace(self, name=name)

    def exists(self) -> bool:
        return not self.name or self.name in self.files

    def read_bytes(self) -> bytes:
        if self.name not in self.files:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.name)
        return self.files[self.name]

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)


AnyPath = Path | MemoryPath
